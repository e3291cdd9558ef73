"""Turns token bytes into whole characters, holding back what may begin a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


class StopMatcher:
    """The text is the same however its bytes were split: the first stop to be completed wins."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, piece: bytes) -> str:
        """Return the text that is now certain."""
        text = self._held + self._decoder.decode(piece)
        if not self._stops:
            return text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.stopped_by = min(found)
            self._held = ""
            return text[:start]
        certain = min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Return what was held back. A character that was cut off becomes U+FFFD."""
        held, self._held = self._held, ""
        return "" if self.stopped_by else held + self._decoder.decode(b"", final=True)


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
