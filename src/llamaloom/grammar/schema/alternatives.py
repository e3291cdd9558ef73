"""Expands a schema into its alternatives, called cases: its disjunctive normal form."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from llamaloom.grammar.limits import MAX_COMPARISONS
from llamaloom.grammar.schema import keyword_checks
from llamaloom.grammar.schema.document import Document, Schema, below

MAX_CASES = 256
_MAX_STEPS = 10_000
_MAX_DEPTH = 32
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}

Case = list[tuple[Schema, str]]
"""Subschemas, with their paths, that one value must fit together."""


class TooManyCases(Exception):
    """The budget for comparing branches is spent."""


class Cases:
    """Multiplies out `$ref`, `allOf`, `anyOf`, `oneOf` and dependent schemas, within a budget."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._steps = 0

    def spend(self, steps: int) -> None:
        """Count work against the document's budget."""
        self._document.comparisons += steps
        if self._document.comparisons > MAX_COMPARISONS:
            raise TooManyCases

    def of(self, node: Any, path: str, depth: int = 0) -> list[Case]:
        """The cases of `node`. Every value that fits it fits one of them."""
        self._steps += 1
        self.spend(1)
        if depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            raise TooManyCases
        if keyword_checks.fits_nothing(node):
            return []
        if not isinstance(node, dict):
            return [[]]
        keyword_checks.check(node, path)

        def each(keyword: str) -> list[list[Case]]:
            parts = enumerate(node.get(keyword, ()))
            return [self.of(part, below(path, keyword, index), depth + 1) for index, part in parts]

        factors = each("allOf")
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                factors.append([case for branch in each(keyword) for case in branch])
        if "$ref" in node:
            factors.append(self.of(*self._document.resolve(node["$ref"], path), depth + 1))
        for keyword, name, needs in keyword_checks.dependencies(node):
            if not isinstance(needs, list):
                factors.append([[], *self.of(needs, below(path, keyword, name), depth + 1)])
        cases = [[(node, path)]]
        for factor in factors:
            if len(cases) * len(factor) > MAX_CASES:
                raise TooManyCases
            cases = [case + more for case in cases for more in factor]
        return cases

    def values(self, node: Any, path: str) -> set[str] | None:
        """All the values that may fit, if they are listed."""
        listed = [listed_values(part for part, _ in case) for case in self.of(node, path)]
        return None if None in listed else {value for values in listed for value in values or ()}


def kind_of(value: Any) -> str:
    """The JSON type of `value`. An integer is a number."""
    return _TYPE_OF.get(type(value), "number")


def kinds(parts: Iterable[Schema]) -> set[str]:
    """The types of the values that may fit all of `parts`. An integer is a number."""
    found = set(keyword_checks.TYPES) - {"integer"}
    for part in parts:
        found &= {kind.replace("integer", "number") for kind in keyword_checks.types_of(part)}
        if listed := part.get("enum", [part["const"]] if "const" in part else None):
            found &= set(map(kind_of, listed))
    return found


def listed_values(parts: Iterable[Schema]) -> dict[str, Any] | None:
    """The values that the first `const` or `enum` among `parts` lists, by their `value_key`."""
    for part in parts:
        if "const" in part or "enum" in part:
            return {value_key(value): value for value in part.get("enum", [part.get("const")])}
    return None


def value_key(value: Any) -> str:
    """A text that equal JSON values share, as 1 and 1.0 must."""
    return json.dumps(
        json.loads(json.dumps(value), parse_int=_real, parse_float=_real), sort_keys=True
    )


def _real(text: str) -> float:
    # Adding zero turns -0.0 into 0.0.
    return float(text) + 0.0
