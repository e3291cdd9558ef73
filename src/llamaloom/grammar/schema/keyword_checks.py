"""Validates the keywords of one subschema, and converts those that hold no other schema."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from llamaloom.grammar.limits import MAX_MINIMUM, MAX_REGEX
from llamaloom.grammar.schema.document import Schema, refuse
from llamaloom.grammar.schema.formats import ANY_STRING, BUILT_IN, INTEGER_RANGES, PATTERNS

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")

_CHECK_AFTERWARDS = "Remove it and check the result afterwards."
REFUSED = {
    "$dynamicRef": "Use $ref.",
    "$recursiveRef": "Use $ref.",
    "contains": "Use prefixItems, or check the result afterwards.",
    "disallow": _CHECK_AFTERWARDS,
    "divisibleBy": "Use multipleOf.",
    "extends": "Use allOf.",
    "if": "Write the cases out with anyOf.",
    "not": _CHECK_AFTERWARDS,
    "unevaluatedItems": "Use items.",
    "unevaluatedProperties": "Use additionalProperties.",
    "uniqueItems": "Use a plain list, and remove repeats afterwards.",
}

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# llguidance holds numbers as doubles, and counts in 32 bits.
_EXACT = 2**53 - 1
_MOST = 2**31 - 1


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_list_of(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


def _are_names(value: Any) -> bool:
    return _is_list_of(value, lambda name: isinstance(name, str))


_SHAPES: dict[tuple[str, ...], tuple[str, Callable[[Any], bool]]] = {
    ("type",): (
        f"one of {', '.join(TYPES)}, or a list of them",
        lambda value: value in TYPES or (value != [] and _is_list_of(value, TYPES.__contains__)),
    ),
    _COUNTS: ("a whole number that is not negative", _is_count),
    ("minimum", "maximum"): ("a number", _is_number),
    ("exclusiveMinimum", "exclusiveMaximum"): ("a number", lambda v: isinstance(v, int | float)),
    ("multipleOf",): ("a number above zero", lambda value: _is_number(value) and value > 0),
    ("pattern", "format"): ("a string", lambda value: isinstance(value, str)),
    ("required",): ("a list of names", _are_names),
    DEPENDENCIES: (
        "an object of schemas or of lists of names",
        lambda value: (
            isinstance(value, dict)
            and all(isinstance(one, dict | bool) or _are_names(one) for one in value.values())
        ),
    ),
    ("properties", "patternProperties"): ("an object", lambda value: isinstance(value, dict)),
    ("prefixItems",): ("a list", lambda value: isinstance(value, list)),
    ("enum", "allOf", "anyOf", "oneOf"): (
        "a list that is not empty",
        lambda value: isinstance(value, list) and bool(value),
    ),
}
_SHAPE_OF = {keyword: shape for keywords, shape in _SHAPES.items() for keyword in keywords}

# To a pattern in JSON Schema \D and \W are the opposites of ASCII classes, but to Python and
# Pydantic of Unicode classes. These are what both readings agree on.
_NEGATED_CLASSES = {r"\D": r"\P{Nd}", r"\W": r"[^\p{Alphabetic}\p{M}\p{N}\p{Pc}\p{Cf}]"}


def check(node: Schema, path: str) -> None:
    """Refuse the keywords of `node` that are malformed or that no grammar can enforce."""
    for keyword, value in node.items():
        if keyword in REFUSED and not _asks_nothing(keyword, value):
            refuse(keyword, path, f"a grammar cannot express it. {REFUSED[keyword]}")
        if keyword in _SHAPE_OF and not _SHAPE_OF[keyword][1](value):
            refuse(keyword, path, f"it must be {_SHAPE_OF[keyword][0]}, not {value!r:.60}.")


def _asks_nothing(keyword: str, value: Any) -> bool:
    if keyword == "uniqueItems":
        return value is False
    return value in ({}, True) and keyword.startswith(("not", "unevaluated"))


def fits_nothing(node: Any) -> bool:
    """Whether `node` is false, or `{"not": {}}` as zod writes it."""
    return node is False or (isinstance(node, dict) and node.get("not") in ({}, True))


def dependencies(node: Schema) -> list[tuple[str, str, Any]]:
    """Each keyword, a property, and the names or the schema that its presence calls for."""
    return [
        (keyword, name, needs)
        for keyword in DEPENDENCIES
        for name, needs in node.get(keyword, {}).items()
        if needs not in ([], {}, True)
    ]


def needed_names(node: Schema) -> list[str]:
    """The properties that `node` requires, always or beside another."""
    lists = (needs for _, _, needs in dependencies(node) if isinstance(needs, list))
    return [*node.get("required", ()), *(name for needs in lists for name in needs)]


def types_of(node: Schema) -> list[str]:
    """The types that `node` declares, or all."""
    declared = node.get("type", TYPES)
    return [declared] if isinstance(declared, str) else list(declared)


def simple_keywords(node: Schema, path: str) -> Schema:
    """The keywords of `node` that hold no subschema, as llguidance enforces them rightly."""
    out: Schema = {key: node[key] for key in ("type", "const", "enum", "multipleOf") if key in node}
    for keyword in ("const", "enum"):
        _check_exact(node.get(keyword), keyword, path)
    for keyword in _COUNTS:
        if keyword in node:
            if keyword.startswith("min") and node[keyword] > MAX_MINIMUM:
                refuse(keyword, path, f"{node[keyword]:,} is over the limit of {MAX_MINIMUM:,}.")
            out[keyword] = min(int(node[keyword]), _MOST)
    return out | _bounds(node, path) | _text(node, path)


def portable_pattern(pattern: str, keyword: str, path: str) -> str:
    """`pattern`, narrowed to the texts that every validator takes as a match."""
    if len(pattern) > MAX_REGEX:
        refuse(keyword, path, f"it has {len(pattern):,} characters; the limit is {MAX_REGEX:,}.")

    def respell(match: re.Match[str]) -> str:
        if match[0] == "\\":
            refuse(keyword, path, "it ends in a lone backslash.")
        return _NEGATED_CLASSES.get(match[0], match[0])

    return re.sub(r"(?s)\\.?", respell, pattern)


def _check_exact(value: Any, keyword: str, path: str) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(item, keyword, path)
    elif _is_number(value) and abs(value) > _EXACT:
        refuse(keyword, path, f"{value} is beyond ±{_EXACT:,}. Use a string.")


def _bounds(node: Schema, path: str) -> Schema:
    out: Schema = {}
    if node.get("type") == "integer" and node.get("format") in INTEGER_RANGES:
        low, high = INTEGER_RANGES[node["format"]]
        given = node.get("minimum", low), node.get("maximum", high)
        node = {**node, "minimum": max(given[0], low), "maximum": min(given[1], high)}
    for keyword in _BOUNDS:
        if keyword in node:
            value = node[keyword]
            if abs(value) > _EXACT:
                if (value > 0) == keyword.endswith("inimum"):
                    refuse(keyword, path, f"{value} is beyond ±{_EXACT:,}. Use a string.")
                value = _EXACT if value > 0 else -_EXACT
            out[keyword] = value
    return out


def _text(node: Schema, path: str) -> Schema:
    out: Schema = {}
    if "pattern" in node:
        out["pattern"] = portable_pattern(node["pattern"], "pattern", path)
    name = node.get("format")
    if name is None or name in ANY_STRING or "string" not in types_of(node):
        return out
    if name in BUILT_IN:
        return out | {"format": name}
    if name not in PATTERNS:
        refuse("format", path, f"{name!r:.60} is not a known format. Use a pattern in its place.")
    pattern = {"pattern": f"^(?:{PATTERNS[name]})$"}
    return out | {"allOf": [pattern]} if out else pattern
