"""Arguments as tagged pairs, in which text has no quotes and other values are JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from llamaloom.chat.arguments import schemas
from llamaloom.chat.arguments.schemas import Schema
from llamaloom.chat.lark import Rules
from llamaloom.chat.reader import MismatchError, Reader, Reading, Sink, read_json

# Templates print these with Python's `str`, so models write them too.
_PYTHON = {"True": True, "False": False, "None": None}
_KINDS: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


@dataclass(frozen=True)
class Tagged:
    """Each argument is `before_key`, its name, `after_key`, its value, `after_value`."""

    before_key: str
    after_key: str
    after_value: str

    @property
    def markers(self) -> tuple[str, ...]:
        """The fixed texts of the notation that may be control tokens."""
        return self.before_key, self.after_key, self.after_value

    def rule(self, schema: Schema, rules: Rules) -> str:
        """A Lark expression for arguments that fit `schema`."""
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                raise schemas.refuse(keyword, "#")
        schemas.check(schema, "#")
        entries = {}
        for name, part in schemas.properties(schema).items():
            path = f"#/properties/{name}"
            options = schemas.alternatives(part, schema, path)
            values = [self._value(option, schema, rules, path) for option in options]
            key = rules.text(self.before_key + name + self.after_key)
            entries[name] = rules.add(f"{key} ({' | '.join(values)})")
        return schemas.members(rules, entries, schema.get("required", ()), "")

    def _value(self, option: Schema, root: Schema, rules: Rules, path: str) -> str:
        if schemas.is_string(option):
            body = schemas.raw_string(option, self.after_value.strip(), path)
            return rules.closed(body, self.after_value)
        value = rules.json(schemas.standalone(option, root))
        if option.get("type") == "boolean":
            value = f'({value} | "True" | "False")'
        return f"{value} {rules.text(self.after_value)}"

    def read(self, reader: Reader, schema: Schema, sink: Sink) -> Reading[None]:
        """Convert each pair to JSON, using `schema` to tell the text `007` from a number."""
        separator = "{"
        while True:
            yield from reader.space()
            if not (yield from reader.accept(self.before_key)):
                break
            parts: list[str] = []
            yield from reader.delimited(self.after_key, parts.append)
            name = "".join(parts)
            part = schemas.properties(schema).get(name, {})
            options = schemas.alternatives(part, schema, "#")
            sink(f"{separator}{_dump(name)}: ")
            yield from self._read_value(reader, options, sink)
            separator = ", "
        sink("{}" if separator == "{" else "}")

    def _read_value(self, reader: Reader, options: list[Schema], sink: Sink) -> Reading[None]:
        end = self.after_value.rstrip()
        if all(map(schemas.is_string, options)):
            sink('"')
            yield from reader.delimited(end, lambda text: sink(_dump(text)[1:-1]))
            sink('"')
            return
        parts: list[str] = []
        while True:
            yield from reader.delimited(end, parts.append)
            try:
                sink(_dump(_convert("".join(parts), options)))
                return
            except MismatchError:
                # The closing tag was inside a JSON string.
                parts.append(end)


def _convert(text: str, options: list[Schema]) -> Any:
    may_be_text = any(map(schemas.is_string, options))
    try:
        value = _PYTHON[text] if text in _PYTHON else read_json(text)
        _dump(value)
    except (ValueError, RecursionError):
        if may_be_text:
            return text
        raise MismatchError from None
    kinds = _KINDS.get(type(value), ())
    fits = any(
        option.get("type") in kinds or ("const" in option and _dump(option["const"]) == text)
        for option in options
    )
    return value if fits or not may_be_text else text


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
