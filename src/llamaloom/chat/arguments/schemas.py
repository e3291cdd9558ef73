"""The parts of JSON Schema that notations other than JSON must enforce for themselves."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from llamaloom.chat.lark import Rules
from llamaloom.errors import GrammarError
from llamaloom.grammar import formats
from llamaloom.grammar.lark import START, from_regex, literal

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
_UNENFORCED = (
    *("allOf", "not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
)
_FORMATS = {
    **formats.PATTERNS,
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-Z_a-z~]+",
}


def refuse(keyword: str, path: str) -> GrammarError:
    """The error for a keyword that cannot be enforced."""
    return GrammarError(
        f"{keyword!r} at {path} cannot be enforced in this model's tool syntax."
        " Remove it, and check the value in the tool."
    )


def check(schema: Schema, path: str) -> None:
    """Refuse the keywords that only the JSON notation may enforce."""
    for keyword in _UNENFORCED:
        if schema.get(keyword) not in (None, False):
            raise refuse(keyword, path)


def alternatives(schema: Any, root: Schema, path: str, depth: int = 0) -> list[Schema]:
    """`schema` as a choice between schemas that each have one `type`, or a `const`."""
    if not isinstance(schema, dict):
        schema = {} if schema is not False else {"enum": []}
    if depth > 32:
        raise refuse("$ref", path)
    for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
        if keyword in schema and (keyword != "allOf" or len(schema[keyword]) == 1):
            rest = {key: value for key, value in schema.items() if key != keyword}
            parts = [_target(schema[keyword], root, path)] if keyword == "$ref" else schema[keyword]
            merged = [{**part, **rest} if isinstance(part, dict) else part for part in parts]
            return [one for part in merged for one in alternatives(part, root, path, depth + 1)]
    if "const" in schema or "enum" in schema:
        return [{"const": value} for value in schema.get("enum", [schema.get("const")])]
    kinds = schema.get("type", ["object"] if "properties" in schema else TYPES)
    return [{**schema, "type": kind} for kind in ([kinds] if isinstance(kinds, str) else kinds)]


def is_string(option: Schema) -> bool:
    """Whether one of `alternatives` stands for text."""
    return option.get("type") == "string" or isinstance(option.get("const"), str)


def raw_string(option: Schema, end: str, path: str) -> str:
    """A Lark terminal for unescaped text that fits `option` and does not contain `end`."""
    check(option, path)
    if "const" in option:
        return literal(option["const"])
    parts = [f"/(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})/"]
    if pattern := option.get("pattern"):
        start = "" if pattern.startswith("^") else "(?s:.*)"
        closed = re.search(r"(?<!\\)(\\\\)*\$$", pattern)
        body = pattern[0 if start else 1 : -1 if closed else None]
        parts.append(_regex(f"{start}(?:{body}){'' if closed else '(?s:.*)'}"))
    if (name := option.get("format")) in _FORMATS:
        parts.append(_regex(_FORMATS[name]))
    elif name in formats.BUILT_IN:
        raise refuse("format", path)
    parts.append(f"~(/(?s:.*)/ {literal(end)} /(?s:.*)/)")
    return f"({' & '.join(parts)})"


def standalone(option: Schema, root: Schema) -> Schema:
    """`option` with the definitions that its references need."""
    shared: Schema = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return {**option, **shared} if '"$ref"' in json.dumps(option) else option


def members(
    rules: Rules, entries: dict[str, str], required: Collection[str], separator: str
) -> str:
    """A Lark expression for `entries` in order, of which those not `required` may be left out."""
    first, later = '""', '""'
    for name, entry in reversed(entries.items()):
        joined = f"{literal(separator)} {entry}" if separator else entry
        if name in required:
            first, later = rules.add(f"{entry} {later}"), rules.add(f"{joined} {later}")
        else:
            first = rules.add(f"{entry} {later} | {first}")
            later = rules.add(f"({joined})? {later}")
    return first


def properties(schema: Schema, order: Callable[[str], Any] | None = None) -> Schema:
    """The schema of each declared or required key."""
    found = dict(schema.get("properties", {}))
    for name in schema.get("required", ()):
        found.setdefault(name, schema.get("additionalProperties", {}))
    return found if order is None else {name: found[name] for name in sorted(found, key=order)}


def _target(reference: str, root: Schema, path: str) -> Any:
    target: Any = root
    try:
        if not reference.startswith("#"):
            raise KeyError(reference)
        for step in reference.split("/")[1:]:
            target = target[step.replace("~1", "/").replace("~0", "~")]
    except (KeyError, TypeError):
        raise refuse("$ref", path) from None
    return target


def _regex(pattern: str) -> str:
    return from_regex(pattern).removeprefix(START)
