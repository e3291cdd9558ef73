"""Lets a parser be written as straight-line code over text that arrives in pieces.

Each reading method is a generator that yields while it needs more text, so a parser's result
cannot depend on where the pieces were cut.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from llamaloom.engine.jobs.stops import certain_length

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

MAX_DEPTH = 100
"""Of the values in a call's arguments."""

_SPACE = re.compile(r"[ \t\r\n]*")


class MismatchError(Exception):
    """The text is not what the syntax demands."""


class CutOffError(MismatchError):
    """The text ended before the syntax did."""


class Reader:
    """The text that has arrived and is not read yet."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.record: list[str] | None = None
        """While a list, it collects what is read."""

    def take(self, count: int) -> str:
        """Read `count` characters that have arrived."""
        taken, self.text = self.text[:count], self.text[count:]
        if self.record is not None:
            self.record.append(taken)
        return taken

    def more(self) -> Reading[bool]:
        """Whether any text is left."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def peek(self, options: Sequence[str]) -> Reading[str | None]:
        """The longest of `options` that comes next, without reading it."""
        while not self.ended and any(
            len(option) > len(self.text) and option.startswith(self.text) for option in options
        ):
            yield
        return max(filter(self.text.startswith, options), key=len, default=None)

    def accept(self, *options: str) -> Reading[str | None]:
        """Read the longest of `options` that comes next, if one does."""
        found = yield from self.peek(options)
        return None if found is None else self.take(len(found))

    def require(self, *options: str) -> Reading[str]:
        """Read the longest of `options` that comes next. One of them must."""
        found = yield from self.accept(*options)
        if found is None:
            cut_off = any(option.startswith(self.text) for option in options)
            raise CutOffError if cut_off else MismatchError
        return found

    def expect(self, text: str) -> Reading[None]:
        """Read `text`, with any white space in place of its own and in front of it."""
        for word in text.split():
            yield from self.space()
            yield from self.require(word)

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read as far as `characters`, a repeated character class, matches."""
        parts = []
        while (yield from self.more()):
            match = characters.match(self.text)
            parts.append(self.take(match.end() if match else 0))
            if self.text:
                break
        return "".join(parts)

    def space(self) -> Reading[str]:
        """Read white space."""
        return self.span(_SPACE)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Pass text to `sink` up to the first of `markers`, which is returned but not read."""
        while (yield from self.more()):
            found = [at for marker in markers if (at := self.text.find(marker)) >= 0]
            safe = min([*found, certain_length(self.text, markers)])
            if safe:
                sink(self.take(safe))
            if self.text:
                if marker := (yield from self.peek(markers)):
                    return marker
                sink(self.take(1))
        return None

    def delimited(self, end: str, sink: Sink) -> Reading[None]:
        """Pass text to `sink` up to `end`, and read that too."""
        if (yield from self.until([end], sink)) is None:
            raise CutOffError
        self.take(len(end))


def escaping(sink: Sink) -> Sink:
    """A sink that passes text on as it is written inside a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])


def read_json(text: str) -> Any:
    """Like `json.loads`, but `1e999` is the largest float: infinity could not be written back."""
    largest = sys.float_info.max
    return json.loads(text, parse_float=lambda digits: max(-largest, min(float(digits), largest)))
