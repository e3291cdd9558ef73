"""Narrows one branch of a `oneOf` to values that another branch refuses.

A "way" is a schema of which no value fits the other branch. The ways need not cover all such
values: a missing one rules out some valid outputs, but never allows an invalid one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from llamaloom.grammar.faults import is_unsatisfiable
from llamaloom.grammar.schema import keyword_checks
from llamaloom.grammar.schema.alternatives import Case, Cases, kinds, listed_values
from llamaloom.grammar.schema.document import Schema, below

_MAX_DEPTH = 3
# What one question to llguidance costs, in steps of the budget.
_STEPS_TO_ASK = 200
# What is written for any other format is only a part of what a validator takes.
_EXACT_FORMATS = (None, "ipv4", "ipv6", "uuid")


def ways_to_avoid(cases: Cases, mine: Case, theirs: Case, depth: int = 0) -> list[Schema]:
    """Schemas that `theirs` refuses every value of, chosen to leave room for `mine`."""
    own, other = [part for part, _ in mine], [part for part, _ in theirs]
    shared, apart = kinds(own) & kinds(other), kinds(own) - kinds(other)
    values, taken = listed_values(own), listed_values(other)
    if values is not None and taken is not None:
        left = [value for key, value in values.items() if key not in taken]
        return [{"enum": left}] if left else []
    ways: list[Schema] = [{"type": sorted(apart)}] if apart else []
    for kind in sorted(shared & {"string", "number", "array"}):
        cases.spend(_STEPS_TO_ASK)
        bounds = [{"type": kind}, *(keyword_checks.simple_keywords(*part) for part in mine)]
        limits = [keyword_checks.simple_keywords(_exact(part), path) for part, path in theirs]
        if is_unsatisfiable({"allOf": bounds + limits}):
            ways.append({"allOf": bounds})
    if "object" in shared:
        ways += ({"type": "object", **way} for way in _objects(cases, mine, theirs, depth))
    if "array" in shared:
        ways += ({"type": "array", **way} for way in _arrays(cases, mine, theirs, depth))
    return ways


def _exact(part: Schema) -> Schema:
    """`part` without the keywords that are enforced more narrowly than they are defined."""
    narrowed = {
        "format": part.get("format") not in _EXACT_FORMATS,
        "pattern": re.search(r"\\[DW]", part.get("pattern", "")),
    }
    return {keyword: value for keyword, value in part.items() if not narrowed.get(keyword)}


def _objects(cases: Cases, mine: Case, theirs: Case, depth: int) -> Iterator[Schema]:
    required = {name for part, _ in mine for name in part.get("required", ())}
    for name in dict.fromkeys(name for part, _ in theirs for name in part.get("required", ())):
        if name not in required:
            yield {"properties": {name: False}}
    declared: dict[str, list[tuple[Any, str]]] = {}
    for part, path in mine:
        for name, value in part.get("properties", {}).items():
            declared.setdefault(name, []).append((value, below(path, "properties", name)))
    for name, own in declared.items():
        for part, path in theirs:
            if name in part.get("properties", {}):
                other = part["properties"][name], below(path, "properties", name)
            elif "additionalProperties" in part and "patternProperties" not in part:
                other = part["additionalProperties"], below(path, "additionalProperties")
            else:
                continue
            if way := _inner(cases, own, other, depth):
                yield {"required": [name], "properties": {name: way}}


def _arrays(cases: Cases, mine: Case, theirs: Case, depth: int) -> Iterator[Schema]:
    def items(case: Case) -> list[tuple[Any, str]]:
        return [
            (part["items"], below(path, "items"))
            for part, path in case
            if isinstance(part.get("items"), dict) and "prefixItems" not in part
        ]

    for other in items(theirs):
        if way := _inner(cases, items(mine), other, depth):
            yield {"minItems": 1, "items": way}


def _inner(
    cases: Cases, own: list[tuple[Any, str]], other: tuple[Any, str], depth: int
) -> Schema | bool:
    """A schema for a property or an item that does not fit `other`, or False if none is found."""
    if not (others := cases.of(*other)):
        return True
    if depth == _MAX_DEPTH or not own:
        return False
    found = []
    for case in cases.of(*own[0]):
        cases.spend(len(others))
        each = [ways_to_avoid(cases, case, theirs, depth + 1) for theirs in others]
        if all(each):
            found.append({"allOf": [{"anyOf": ways} for ways in each]})
    return bool(found) and {"anyOf": found}
