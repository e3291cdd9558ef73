"""Finding the definitions of a rewritten schema that have no finite value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from llamaloom.grammar.schema import keyword_checks
from llamaloom.grammar.schema.document import Schema

DEFINITION = "#/$defs/"


def first_infinite(definitions: Schema) -> str | None:
    """The name of a definition whose every value must hold another, if there is one."""
    finite: set[str] = set()
    blocked: defaultdict[str, set[str]] = defaultdict(set)

    def is_finite(asker: str, name: str) -> bool:
        blocked[name].add(asker)
        return name in finite

    waiting = list(definitions)
    while waiting:
        name = waiting.pop()
        if name not in finite and _can_end(definitions[name], partial(is_finite, name)):
            finite.add(name)
            waiting += blocked.pop(name, ())
    return next((name for name in reversed(definitions) if name not in finite), None)


def _can_end(node: Any, is_finite: Callable[[str], bool]) -> bool:
    if isinstance(node, bool):
        return True
    if "$ref" in node:
        return is_finite(node["$ref"].removeprefix(DEFINITION))
    if "anyOf" in node:
        return any(_can_end(branch, is_finite) for branch in node["anyOf"] if branch is not False)
    if not all(_can_end(part, is_finite) for part in node.get("allOf", ())):
        return False
    first, count = node.get("prefixItems", []), node.get("minItems", 0)
    others = node.get("additionalProperties", True)
    needs = {
        "array": first[:count] + [node.get("items", True)] * (count > len(first)),
        "object": [node.get("properties", {}).get(n, others) for n in node.get("required", ())],
    }
    return any(
        all(_can_end(part, is_finite) for part in needs.get(kind, ()))
        for kind in keyword_checks.types_of(node)
    )
