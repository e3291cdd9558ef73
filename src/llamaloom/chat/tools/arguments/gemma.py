"""Gemma 4's notation: JSON with bare keys, and unescaped text between two `<|"|>` tokens."""

from __future__ import annotations

import json
import re

from llamaloom.chat.stream_reader import MismatchError, Reader, Reading, Sink
from llamaloom.chat.tools.arguments.shapes import Option, Shapes
from llamaloom.chat.tools.arguments.strings import raw_string
from llamaloom.chat.tools.arguments.writer import Writer
from llamaloom.chat.tools.lark_rules import Rules
from llamaloom.grammar.lark import literal

_QUOTE = '<|"|>'
_WORD = re.compile(r"[\w.+-]*")
_MAX_DEPTH = 100


class GemmaObject:
    """`{city:<|"|>Oslo<|"|>,days:3}`."""

    markers = (_QUOTE,)

    def rule(self, shapes: Shapes, rules: Rules) -> str | None:
        """A Lark expression for arguments that fit `shapes`."""
        return _Writer(shapes, rules, ("", ":")).value(shapes.root)

    def read(self, reader: Reader, shapes: Shapes, sink: Sink) -> Reading[None]:
        """Convert the object to JSON as it arrives."""
        return _read_value(reader, sink, 0)


class _Writer(Writer):
    separator = ","
    any_name = r"/[^\s:,{}<]+/"

    def plain(self, option: Option) -> str | None:
        if option.kind == "string":
            text = self.rules.closed(raw_string(option, _QUOTE), _QUOTE, start=_QUOTE)
            return self.rules.add(text)
        if option.kind == "null":
            return '"null" | "None"'
        return self.json(option.schema)

    def key(self, name: str) -> str:
        return self.rules.text(f"{_QUOTE}{name}{_QUOTE}:") if ":" in name else literal(f"{name}:")

    def ordered(self, names: list[str]) -> list[str]:
        # The template sorts keys, so that is the order the model learned.
        return sorted(names, key=str.lower)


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
