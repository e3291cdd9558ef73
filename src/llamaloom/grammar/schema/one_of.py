"""Makes the branches of a `oneOf` disjoint, so that llguidance can take it as an `anyOf`.

Most branches are disjoint as they stand, by type, tag or property names. Those are left alone,
because llguidance cannot intersect a recursive `$ref` with anything. The others are narrowed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import permutations
from typing import NoReturn

from llamaloom.grammar.schema import keyword_checks
from llamaloom.grammar.schema.alternatives import (
    MAX_CASES,
    Case,
    Cases,
    TooManyCases,
    kinds,
    listed_values,
    value_key,
)
from llamaloom.grammar.schema.document import Document, Schema, below, refuse
from llamaloom.grammar.schema.negation import ways_to_avoid

# The ways to avoid each other branch multiply. Past this many, a branch keeps one for each.
_MAX_WAYS = 32


def declared_names(document: Document, node: Schema, path: str) -> list[str]:
    """The properties that the parts of `node` declare, if it is safe to forbid all others."""
    try:
        parts = [part for case in Cases(document).of(node, path) for part, _ in case]
    except TooManyCases:
        return []
    needs_others = {"patternProperties", "minProperties", "propertyNames", "const", "enum"}
    if not any("properties" in part for part in parts) or any(
        needs_others & part.keys() or part.get("additionalProperties", False) is not False
        for part in parts
    ):
        return []
    names = (n for p in parts for n in (*p.get("properties", ()), *keyword_checks.needed_names(p)))
    return list(dict.fromkeys(names))


def exclusions(
    document: Document, node: Schema, path: str, *, narrow: bool, tag: str | None
) -> dict[int, list[Schema]]:
    """By branch, the further schemas that keep its values from fitting any other branch."""
    constants = [b["const"] for b in node["oneOf"] if isinstance(b, dict) and "const" in b]
    if len(set(map(value_key, constants))) == len(node["oneOf"]):
        return {}
    cases = Cases(document)
    shared = [({"type": node["type"]}, path)] if "type" in node else []
    found: dict[int, dict[int, list[Schema]]] = {}
    try:
        branches = [
            (index, case, _Summary.of(cases, case, shared, narrow=narrow))
            for index, branch in enumerate(node["oneOf"])
            for case in cases.of(branch, below(path, "oneOf", index))
        ]
        if len(branches) > MAX_CASES:
            raise TooManyCases
        # Comparing a pair costs about a quarter of expanding a subschema.
        cases.spend(len(branches) ** 2 // 4)
        for (index, mine, written), (other_index, theirs, other) in permutations(branches, 2):
            if index != other_index and not written.excludes(other, tag):
                ways = found.setdefault(index, {}).setdefault(id(theirs), [])
                new = ways_to_avoid(cases, [*mine, (node, path)], theirs)
                cases.spend(1 + len(new) * (1 + len(ways)))
                ways += (way for way in new if way not in ways)
    except TooManyCases:
        refuse("oneOf", path, "its branches are too many or too deep to compare. Use anyOf.")
    extra = {}
    for index, avoided in found.items():
        if not (count := math.prod(map(len, avoided.values()))):
            refuse_overlap(path, index)
        kept = None if count <= _MAX_WAYS else 1
        extra[index] = [{"anyOf": ways[:kept]} for ways in avoided.values()]
    return extra


def refuse_overlap(path: str, index: int) -> NoReturn:
    """Refuse the `oneOf` at `path`, for a branch that cannot be kept apart from the others."""
    refuse(
        "oneOf",
        path,
        f"a value for branch {index} might also fit another. "
        "Use anyOf, or give each branch a required property with a const of its own.",
    )


@dataclass(frozen=True)
class _Summary:
    """What is known of the values that fit one case. `written_*` cover only those we generate."""

    types: set[str]
    written_types: set[str]
    values: set[str] | None
    required: set[str]
    property_values: dict[str, set[str]]
    names: set[str] | None
    written_names: set[str] | None

    @staticmethod
    def of(cases: Cases, case: Case, shared: Case, *, narrow: bool) -> _Summary:
        parts = [part for part, _ in case + shared]
        types = kinds(parts)
        names = None
        for part in parts:
            if part.get("additionalProperties") is False and "patternProperties" not in part:
                names = set(part.get("properties", ()))
        required = {name for part in parts for name in part.get("required", ())}
        property_values = {
            name: known
            for part, path in case
            for name, value in part.get("properties", {}).items()
            if (known := cases.values(value, below(path, "properties", name))) is not None
        }
        written_types, written_names = types, names
        last = case[-1][0] if case else {}
        if narrow and all(map(_only_refers, case[:-1])) and _is_plain_object(last):
            written_types = types if "type" in last else types & {"object"}
            if last.get("additionalProperties", False) is False:
                written_names = {*last["properties"], *required}
        listed = listed_values(parts)
        values = None if listed is None else set(listed)
        return _Summary(
            types, written_types, values, required, property_values, names, written_names
        )

    def excludes(self, other: _Summary, tag: str | None) -> bool:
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


def _only_refers(part: tuple[Schema, str]) -> bool:
    """Whether a subschema only leads to another, and adds no constraint of its own."""
    return len(part[0].keys() - {"title", "description", "discriminator", "default"}) == 1 and (
        len(part[0].get("allOf", [True])) == 1 and bool(part[0].keys() & {"$ref", "allOf", "oneOf"})
    )


def _is_plain_object(node: Schema) -> bool:
    """Whether the rewriter is sure to write only objects with the declared properties."""
    plain = {"type", "properties", "required", "additionalProperties", "title", "description"}
    return "properties" in node and node.keys() <= plain
