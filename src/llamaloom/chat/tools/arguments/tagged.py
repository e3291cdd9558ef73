"""Arguments as tagged pairs, in which text has no quotes and other values are JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from llamaloom.chat.stream_reader import MismatchError, Reader, Reading, Sink, read_json
from llamaloom.chat.tools.arguments.json_object import JsonWriter
from llamaloom.chat.tools.arguments.shapes import Option, Shapes
from llamaloom.chat.tools.arguments.strings import raw_string
from llamaloom.chat.tools.arguments.writer import Writer
from llamaloom.chat.tools.lark_rules import Rules
from llamaloom.grammar.schema.alternatives import kind_of

# Templates print these with Python's `str`, so models write them too.
_PYTHON = {"True": True, "False": False, "None": None}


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

    def rule(self, shapes: Shapes, rules: Rules) -> str | None:
        """A Lark expression for arguments that fit `shapes`."""
        writer = _Writer(self, shapes, rules)
        return " | ".join(filter(None, map(writer.members, shapes.options(shapes.root)))) or None

    def read(self, reader: Reader, shapes: Shapes, sink: Sink) -> Reading[None]:
        """Convert each pair to JSON, using `shapes` to tell the text `007` from a number."""
        separator = "{"
        while True:
            yield from reader.space()
            if not (yield from reader.accept(self.before_key)):
                break
            parts: list[str] = []
            yield from reader.delimited(self.after_key, parts.append)
            name = "".join(parts)
            sink(f"{separator}{_dump(name)}: ")
            yield from self._read_value(reader, shapes, name, sink)
            separator = ", "
        sink("{}" if separator == "{" else "}")

    def _read_value(self, reader: Reader, shapes: Shapes, name: str, sink: Sink) -> Reading[None]:
        end, options = self.after_value.rstrip(), _options(shapes, name)
        if all(option.kind == "string" for option in options):
            sink('"')
            yield from reader.delimited(end, lambda text: sink(_dump(text)[1:-1]))
            sink('"')
            return
        parts: list[str] = []
        while True:
            yield from reader.delimited(end, parts.append)
            try:
                sink(_dump(_convert("".join(parts), shapes, options)))
                return
            except MismatchError:
                # The closing tag was inside a JSON string.
                parts.append(end)


class _Writer(Writer):
    """Writes the arguments themselves. What is inside one is JSON."""

    separator = ""
    any_name = r'/[^"<>\n]+/'

    def __init__(self, notation: Tagged, shapes: Shapes, rules: Rules) -> None:
        super().__init__(shapes, rules, (notation.before_key, notation.after_key))
        self._end = notation.after_value
        self._inner = JsonWriter(shapes, rules)

    def option(self, option: Option) -> str | None:
        if option.kind == "string":
            if not self.shapes.may_fit(option.schema):
                return None
            return self.rules.closed(raw_string(option, self._end.strip()), self._end)
        value = self._inner.value(option.schema)
        spelled = [
            f'"{word}"'
            for word, meaning in _PYTHON.items()
            if kind_of(meaning) == option.kind and meaning in (option.values or [meaning])
        ]
        value = value and f"({' | '.join([value, *spelled])})"
        return value and f"{value} {self.rules.text(self._end)}"


def _options(shapes: Shapes, name: str) -> list[Option]:
    """What an argument may be, in any of the forms that the arguments may take."""
    schemas = []
    for form in shapes.options(shapes.root):
        declared = name in form.names
        schemas += [form.member(name)] if declared else [schema for *_, schema in form.others()]
    return shapes.options({"anyOf": schemas}) or shapes.options(True)


def _convert(text: str, shapes: Shapes, options: list[Option]) -> Any:
    may_be_text = any(option.kind == "string" for option in options)
    try:
        value = _PYTHON[text] if text in _PYTHON else read_json(text)
        _dump(value)
    except (ValueError, RecursionError):
        if may_be_text:
            return text
        raise MismatchError from None
    if not may_be_text:
        return value
    # Text that looks like another value stands for it only where that value is allowed.
    others = (option for option in options if option.kind == kind_of(value) != "string")
    fits = any(shapes.may_fit({"allOf": [other.schema, {"const": value}]}) for other in others)
    return value if fits else text


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
