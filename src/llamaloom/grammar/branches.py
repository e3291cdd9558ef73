"""What can be told about subschemas that describe the same value."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from llamaloom.grammar import keywords
from llamaloom.grammar.document import Document, Schema, below, refuse
from llamaloom.grammar.limits import MAX_COMPARISONS

_MAX_CASES = 256
_MAX_STEPS = 10_000
_MAX_DEPTH = 32
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}

_Case = list[tuple[Schema, str]]
"""Subschemas, with their paths, that one value must fit together."""


class _TooManyCases(Exception):
    pass


def declared_names(document: Document, node: Schema, path: str) -> list[str]:
    """The properties that the parts of `node` declare, if it is safe to forbid all others."""
    try:
        parts = [part for case in _Cases(document).of(node, path) for part, _ in case]
    except _TooManyCases:
        return []
    needs_others = {"patternProperties", "minProperties", "propertyNames", "const", "enum"}
    if not any("properties" in part for part in parts) or any(
        needs_others & part.keys() or part.get("additionalProperties", False) is not False
        for part in parts
    ):
        return []
    names = (n for part in parts for n in (*part.get("properties", ()), *part.get("required", ())))
    return list(dict.fromkeys(names))


def check_exclusive(
    document: Document, node: Schema, path: str, *, narrow: bool, tag: str | None
) -> None:
    """Refuse a `oneOf` unless what is written for one branch can never fit another."""
    constants = [_key(b["const"]) for b in node["oneOf"] if isinstance(b, dict) and "const" in b]
    if len(set(constants)) == len(node["oneOf"]):
        return
    cases = _Cases(document)
    shared = [({"type": node["type"]}, path)] if "type" in node else []
    try:
        branches = [
            (index, _Facts.of(cases, case, shared, narrow=narrow))
            for index, branch in enumerate(node["oneOf"])
            for case in cases.of(branch, below(path, "oneOf", index))
        ]
        if len(branches) > _MAX_CASES:
            raise _TooManyCases
        # A pair takes a fraction of the time of a subschema.
        cases.spend(len(branches) ** 2 // 4)
    except _TooManyCases:
        refuse("oneOf", path, "its branches are too many or too deep to compare. Use anyOf.")
    for (index, written), (other_index, other) in permutations(branches, 2):
        if index != other_index and not written.excludes(other, tag):
            refuse(
                "oneOf",
                path,
                f"a value for branch {index} might also fit branch {other_index}. "
                "Use anyOf, or give each branch a required property with a const of its own.",
            )


class _Cases:
    """Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`, within a budget."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._document.comparisons += steps
        if self._document.comparisons > MAX_COMPARISONS:
            raise _TooManyCases

    def of(self, node: Any, path: str, depth: int = 0) -> list[_Case]:
        self._steps += 1
        self.spend(1)
        if depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            raise _TooManyCases
        if not isinstance(node, dict):
            return [] if node is False else [[]]
        keywords.check(node, path)

        def each(keyword: str) -> list[list[_Case]]:
            parts = enumerate(node.get(keyword, ()))
            return [self.of(part, below(path, keyword, index), depth + 1) for index, part in parts]

        factors = each("allOf")
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                factors.append([case for branch in each(keyword) for case in branch])
        if "$ref" in node:
            factors.append(self.of(*self._document.resolve(node["$ref"], path), depth + 1))
        cases = [[(node, path)]]
        for factor in factors:
            if len(cases) * len(factor) > _MAX_CASES:
                raise _TooManyCases
            cases = [case + more for case in cases for more in factor]
        return cases

    def values(self, node: Any, path: str) -> set[str] | None:
        """All the values that may fit, if they are listed."""
        listed = [_values(part for part, _ in case) for case in self.of(node, path)]
        return None if None in listed else {value for values in listed for value in values or ()}


@dataclass(frozen=True)
class _Facts:
    """What holds for the values that fit one case, and for those that are written for it."""

    types: set[str]
    written_types: set[str]
    values: set[str] | None
    required: set[str]
    property_values: dict[str, set[str]]
    names: set[str] | None
    written_names: set[str] | None

    @staticmethod
    def of(cases: _Cases, case: _Case, shared: _Case, *, narrow: bool) -> _Facts:
        parts = [part for part, _ in case + shared]
        types = set(keywords.TYPES)
        names = None
        for part in parts:
            types &= {kind.replace("integer", "number") for kind in keywords.types_of(part)}
            if listed := part.get("enum", [part["const"]] if "const" in part else None):
                types &= {_TYPE_OF.get(type(value), "number") for value in listed}
            if part.get("additionalProperties") is False and "patternProperties" not in part:
                names = set(part.get("properties", ()))
        required = {name for part in parts for name in part.get("required", ())}
        property_values = {
            name: values
            for part, path in case
            for name, value in part.get("properties", {}).items()
            if (values := cases.values(value, below(path, "properties", name))) is not None
        }
        written_types, written_names = types, names
        last = case[-1][0] if case else {}
        if narrow and all(map(_only_points, case[:-1])) and _is_plain_object(last):
            written_types = types if "type" in last else types & {"object"}
            if last.get("additionalProperties", False) is False:
                written_names = {*last["properties"], *required}
        return _Facts(
            types, written_types, _values(parts), required, property_values, names, written_names
        )

    def excludes(self, other: _Facts, tag: str | None) -> bool:
        """Whether nothing written for this case fits `other`."""
        shared_types = self.written_types & other.types
        if not shared_types:
            return True
        if self.values is not None and other.values is not None:
            return not self.values & other.values
        if shared_types != {"object"}:
            return False
        return (
            any(
                not values & other.property_values.get(name, values)
                for name, values in self.property_values.items()
                if name == tag or name in self.required or name in other.required
            )
            or (other.names is not None and not self.required <= other.names)
            or (self.written_names is not None and not other.required <= self.written_names)
        )


def _only_points(part: tuple[Schema, str]) -> bool:
    return len(part[0].keys() - {"title", "description", "discriminator", "default"}) == 1 and (
        len(part[0].get("allOf", [True])) == 1 and bool(part[0].keys() & {"$ref", "allOf", "oneOf"})
    )


def _is_plain_object(node: Schema) -> bool:
    """Whether the rewriter is sure to write only objects with the declared properties."""
    plain = {"type", "properties", "required", "additionalProperties", "title", "description"}
    return "properties" in node and node.keys() <= plain


def _values(parts: Iterable[Schema]) -> set[str] | None:
    for part in parts:
        if "const" in part or "enum" in part:
            return set(map(_key, part.get("enum", [part.get("const")])))
    return None


def _key(value: Any) -> str:
    """A text that equal JSON values share, as 1 and 1.0 must."""
    return json.dumps(
        json.loads(json.dumps(value), parse_int=_real, parse_float=_real), sort_keys=True
    )


def _real(text: str) -> float:
    # Adding zero turns -0.0 into 0.0.
    return float(text) + 0.0
