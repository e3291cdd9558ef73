"""A tool's schema in the forms that templates can show. Only the prompt has these forms."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from llamaloom.errors import GrammarError
from llamaloom.grammar.schema.document import Document, Schema

# References that share their targets can stand for a vast text.
_MAX_INLINED = 256
_DEFINITIONS = ("$defs", "definitions")


def changed(definition: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A tool's definition, with `change` made to its parameters."""
    function = definition["function"]
    return {**definition, "function": {**function, "parameters": change(function["parameters"])}}


def inlined(schema: Schema) -> Schema:
    """Replace references with their targets, which many templates would not show the model."""
    document, budget, kept = Document(schema), _MAX_INLINED, False

    def expand(value: Any, inside: tuple[str, ...]) -> Any:
        nonlocal budget, kept
        if isinstance(value, list):
            return [expand(item, inside) for item in value]
        if not isinstance(value, dict):
            return value
        if isinstance(reference := value.get("$ref"), str):
            with suppress(GrammarError):
                target, path = document.resolve(reference, "#")
                if path not in inside and budget and isinstance(target, dict):
                    budget -= 1
                    target = {key: item for key, item in target.items() if key != "title"}
                    rest = {key: item for key, item in value.items() if key != "$ref"}
                    return expand({**target, **rest}, (*inside, path))
            kept = True
        return {key: expand(item, inside) for key, item in value.items()}

    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    expanded: Schema = expand({k: v for k, v in schema.items() if k not in definitions}, ("#",))
    return {**expanded, **definitions} if kept else expanded


def flattened(schema: Schema) -> Schema:
    """`inlined`, with the parameters of its branches among its own."""
    schema = inlined(schema)
    properties = dict(schema["properties"])
    for keyword in ("allOf", "anyOf", "oneOf"):
        for branch in schema[keyword] if isinstance(schema.get(keyword), list) else ():
            match branch:
                case {"properties": dict(more)}:
                    for name, value in more.items():
                        if (known := properties.setdefault(name, value)) != value:
                            properties[name] = {"anyOf": [known, value]}
    return {**schema, "properties": properties}


class _Name(str):
    """A parameter's name that equals no keyword, so that a template does not skip it as one."""

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = str.__hash__


def names_apart(schema: Any) -> Any:
    """`schema` for a template that leaves out parameters named `type`, `description` and so on."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if isinstance(properties := schema.get("properties"), dict):
        result["properties"] = {_Name(key): names_apart(one) for key, one in properties.items()}
    return {**result, "items": names_apart(schema["items"])} if "items" in schema else result


def _simplified(schema: Any) -> Any:
    """`schema` without the two forms that templates most often trip over."""
    if isinstance(schema, list):
        return [_simplified(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = {key: _simplified(value) for key, value in schema.items()}
    if isinstance(result.get("type"), list):
        result["anyOf"] = [{"type": kind} for kind in result.pop("type")]
    if result.keys() & {"enum", "oneOf"} and not isinstance(result.get("default", ""), str):
        result["default"] = _dump(result["default"])
    return result


def _described(schema: Schema) -> Schema:
    """`schema` in the form that every template takes: each parameter's own is its description."""
    properties = {}
    for name, value in flattened(schema)["properties"].items():
        kind = value.get("type") if isinstance(value, dict) else None
        plain = kind if kind in ("integer", "number", "boolean") else "string"
        properties[name] = {"type": plain, "description": f"Fits the JSON Schema {_dump(value)}"}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    needed = [name for name in properties if name in required]
    return {"type": "object", "properties": properties, "required": needed}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


FORMS: tuple[Callable[[Any], Any], ...] = (lambda schema: schema, _simplified, _described)
"""Each is tried if a template fails on the one before."""
