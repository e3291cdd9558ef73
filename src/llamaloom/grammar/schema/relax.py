"""Enforcing as much of a schema as can be, for a tool that is not strict."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llamaloom.errors import GrammarError
from llamaloom.grammar.schema import keyword_checks
from llamaloom.grammar.schema.convert import Layout, rewritten, serialize
from llamaloom.grammar.schema.document import Document, KeywordError, Schema, below

# Each try rewrites the whole schema, so what one subschema shows by itself is dropped first.
_MAX_TRIES = 32
_ONE = ("items", "additionalItems", "additionalProperties", "propertyNames")
_MANY = (
    *("properties", "patternProperties", "$defs", "definitions", "dependentSchemas"),
    *("items", "prefixItems", "allOf", "anyOf", "oneOf"),
)


def relaxed(text: str, layout: Layout) -> tuple[Schema, list[str]]:
    """`rewritten` for the object schema in `text`, and the keywords that had to be left out."""
    root = json.loads(text)
    with suppress(GrammarError):
        return rewritten(serialize(root), layout), []
    left_out: list[str] = []

    def drop(node: Schema, keyword: str, path: str) -> None:
        left_out.append(f"{keyword!r} at {path}")
        _loosen(node, keyword)

    with suppress(GrammarError, RecursionError):
        for node, path in _subschemas(root, "#"):
            while (keyword := _first_refused(node, layout)) and keyword in node:
                drop(node, keyword, path)
        for _ in range(_MAX_TRIES):
            try:
                return rewritten(serialize(root), layout), left_out
            except KeywordError as error:
                node = Document(root).at(error.path)
                if error.keyword not in node:
                    raise
                drop(node, error.keyword, error.path)
    return names_only(root, layout), ["all but the names of the parameters"]


def names_only(schema: Schema, layout: Layout) -> Schema:
    """`rewritten` for an object with the properties of `schema`, and any values."""
    names = dict.fromkeys(schema.get("properties", ()), True)
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    named = {"properties": names, "required": [name for name in names if name in required]}
    with suppress(GrammarError):
        return rewritten(serialize({"type": "object", **(named if names else {})}), layout)
    return rewritten('{"type": "object"}', layout)


def _subschemas(node: Schema, path: str) -> Iterator[tuple[Schema, str]]:
    """Each subschema, parents first. Where something else stands for one, anything may fit."""
    yield node, path
    for keyword, value in list(node.items()):
        places: list[tuple[Any, Any, str]] = []
        if keyword in _ONE and not (keyword == "items" and isinstance(value, list)):
            places = [(node, keyword, below(path, keyword))]
        elif keyword in _MANY and isinstance(value, dict | list):
            steps = value if isinstance(value, dict) else range(len(value))
            places = [(value, step, below(path, keyword, step)) for step in steps]
        for holder, step, inner in places:
            if isinstance(holder[step], dict):
                yield from _subschemas(holder[step], inner)
            elif not isinstance(holder[step], bool):
                holder[step] = True


def _first_refused(node: Schema, layout: Layout) -> str | None:
    try:
        keyword_checks.check(node, "#")
        keyword_checks.simple_keywords(node, "#")
        if "pattern" in node:
            rewritten(json.dumps({"type": "string", "pattern": node["pattern"]}), layout)
    except KeywordError as error:
        return error.keyword
    # A default of infinity is not JSON, and a grammar has no use for one.
    node.pop("default", None)
    return None


def _loosen(node: Schema, keyword: str) -> None:
    """Take `keyword` out, so that whatever it would have allowed can still be written."""
    value = node.pop(keyword)
    if keyword == "oneOf" and isinstance(value, list) and value:
        node.setdefault("anyOf", value)
    elif keyword in ("properties", "patternProperties"):
        node["additionalProperties"] = True
    elif keyword == "if" or keyword in keyword_checks.DEPENDENCIES:
        parts = [node.get("then"), node.get("else")] if keyword == "if" else []
        for part in parts or (value.values() if isinstance(value, dict) else ()):
            match part, node:
                case {"properties": dict(more)}, {"properties": dict(declared)}:
                    declared.update({name: more[name] for name in more if name not in declared})
