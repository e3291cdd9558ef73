"""Gemma 4's notation: JSON with bare keys, and unescaped text between two `<|"|>` tokens."""

from __future__ import annotations

import json
import re
from typing import Any

from llamaloom.chat.arguments import schemas
from llamaloom.chat.arguments.schemas import Schema
from llamaloom.chat.lark import Rules
from llamaloom.chat.reader import MismatchError, Reader, Reading, Sink
from llamaloom.grammar.lark import literal

_QUOTE = '<|"|>'
_WORD = re.compile(r"[\w.+-]*")
_MAX_DEPTH = 100


class GemmaObject:
    """`{city:<|"|>Oslo<|"|>,days:3}`."""

    markers = (_QUOTE,)

    def rule(self, schema: Schema, rules: Rules) -> str:
        """A Lark expression for arguments that fit `schema`."""
        return _Writer(schema, rules).value(schema, "#")

    def read(self, reader: Reader, schema: Schema, sink: Sink) -> Reading[None]:
        """Convert the object to JSON as it arrives."""
        return _read_value(reader, sink, 0)


class _Writer:
    def __init__(self, root: Schema, rules: Rules) -> None:
        self._root = root
        self._rules = rules
        self._known: dict[str, str] = {}

    def value(self, schema: Any, path: str) -> str:
        key = json.dumps(schema)
        if key not in self._known:
            # Named before it is written, so that a recursive schema can refer to itself.
            name = self._known[key] = self._rules.reserve()
            options = schemas.alternatives(schema, self._root, path)
            self._rules.define(name, " | ".join(self._option(option, path) for option in options))
        return self._known[key]

    def _option(self, option: Schema, path: str) -> str:
        if "const" in option:
            return self._rules.text(_written(option["const"]))
        if option["type"] == "string":
            body = schemas.raw_string(option, _QUOTE, path)
            return f"{self._rules.text(_QUOTE)} {self._rules.closed(body, _QUOTE)}"
        if option["type"] not in ("object", "array"):
            return self._rules.json(schemas.standalone(option, self._root))
        schemas.check(option, path)
        if option["type"] == "object":
            return f'"{{" {self._object(option, path)} "}}"'
        return f'"[" {self._array(option, path)} "]"'

    def _object(self, schema: Schema, path: str) -> str:
        # The template sorts keys, so that is the order the model learned.
        declared = schemas.properties(schema, order=str.lower)
        extra = schema.get("additionalProperties", {})
        if not declared and extra is not False:
            entry = rf"/[\w.-]+:/ {self.value(extra, f'{path}/additionalProperties')}"
            return f'({entry} ("," {entry})*)?'
        entries = {}
        for name, part in declared.items():
            key = literal(name) if ":" not in name else self._rules.text(_written(name))
            entries[name] = f'{key} ":" {self.value(part, f"{path}/properties/{name}")}'
        return schemas.members(self._rules, entries, schema.get("required", ()), ",")

    def _array(self, schema: Schema, path: str) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if fixed := schema.get("prefixItems"):
            if least > len(fixed):
                raise schemas.refuse("minItems", path)
            parts = [self.value(part, f"{path}/prefixItems") for part in fixed[:most]]
            return ' "," '.join(parts)
        if most == 0:
            return ""
        item = self.value(schema.get("items", {}), f"{path}/items")
        repeat = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){repeat}'
        return items if least else f"({items})?"


def _written(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return json.dumps(value)


def _read_value(reader: Reader, sink: Sink, depth: int) -> Reading[None]:
    if depth > _MAX_DEPTH:
        raise MismatchError
    yield from reader.space()
    opening = yield from reader.accept(_QUOTE, "{", "[")
    if opening is None:
        word = yield from reader.span(_WORD)
        sink("null" if word == "None" else word)
    elif opening == _QUOTE:
        yield from _read_text(reader, _QUOTE, sink)
    else:
        closing = "}" if opening == "{" else "]"
        sink(opening)
        following = yield from reader.accept(closing)
        while following != closing:
            if opening == "{":
                quoted = yield from reader.accept(_QUOTE)
                yield from _read_text(reader, _QUOTE + ":" if quoted else ":", sink)
                sink(": ")
            yield from _read_value(reader, sink, depth + 1)
            following = yield from reader.require(",", closing)
            sink(", " if following == "," else "")
        sink(closing)


def _read_text(reader: Reader, end: str, sink: Sink) -> Reading[None]:
    sink('"')
    yield from reader.delimited(end, lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]))
    sink('"')
