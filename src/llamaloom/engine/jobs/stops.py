"""Turns token bytes into whole characters, holding back what may begin a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Sequence

Preamble = Callable[[str], tuple[int, bool]]
"""Reads a reply up to its answer. For each piece of text, it gives the number of characters that
it has not taken, and whether the answer has begun with them."""


class StopMatcher:
    """The text is the same however its bytes were split: the first stop to be completed wins."""

    def __init__(self, stops: Sequence[str] = (), preamble: Preamble | None = None) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._preamble = preamble
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, piece: bytes) -> str:
        """Return the text that is now certain."""
        text = self._held + (new := self._decoder.decode(piece))
        if not self._stops:
            return text
        if self._preamble is None:
            return self._up_to_stop(text)
        left, begun = self._preamble(new)
        taken = max(0, len(text) - left)
        if not begun:
            self._held = text[taken:]
            return text[:taken]
        self._preamble = None
        return text[:taken] + self._up_to_stop(text[taken:])

    def _up_to_stop(self, text: str) -> str:
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.stopped_by = min(found)
            self._held = ""
            return text[:start]
        certain = certain_length(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Return what was held back. A character that was cut off becomes U+FFFD."""
        held, self._held = self._held, ""
        return "" if self.stopped_by else held + self._decoder.decode(b"", final=True)


def certain_length(text: str, stops: Sequence[str]) -> int:
    """The length of `text` without its longest end that may yet grow into one of `stops`."""
    certain = len(text)
    for stop in stops:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        certain = certain if start < 0 else min(certain, start)
    return certain
