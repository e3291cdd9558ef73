"""Tokenizes only what a prompt adds to a recent one."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from llamaloom.chat.templates.markers import Markers
from llamaloom.vocabulary import Vocabulary

_REMEMBERED = 64
# A template may rewrite this many characters at the end of its prompt, such as `<think>`.
_TAIL = 200
_SHORTEST = 1000


class _Head(NamedTuple):
    """`text` ends with `marker`, and `tokens` stop just before it."""

    salt: str
    text: str
    marker: str
    tokens: list[int]


class RecentPrompts:
    """The tokenizer never joins text across a marker, so it can go on from one. Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, markers: Markers) -> None:
        self._vocabulary = vocabulary
        self._markers = markers
        self._heads: deque[_Head] = deque(maxlen=_REMEMBERED)

    def tokenize(self, text: str, salt: str) -> list[int]:
        """The tokens of `text`, with its markers. Only a prompt of the same salt is reused."""
        heads = [head for head in self._heads.copy() if head.salt == salt]
        known = [head for head in heads if text.startswith(head.text)]
        head = max(known, key=lambda head: len(head.text), default=None)
        rest = head and self._from_marker(text, len(head.text) - len(head.marker), head.marker)
        if head and rest:
            tokens = head.tokens + rest
        else:
            tokens = self._vocabulary.tokenize(text, parse_special=True)
        if len(text) >= _SHORTEST:
            self._remember(text, tokens, salt, head)
        return tokens

    def _from_marker(self, text: str, start: int, marker: str) -> list[int] | None:
        tokens = self._vocabulary.tokenize(text[start:], parse_special=True)
        return tokens if tokens[:1] == [self._markers.ids[marker]] else None

    def _remember(self, text: str, tokens: list[int], salt: str, earlier: _Head | None) -> None:
        at, marker = next(self._markers.find(text[-_TAIL:]), (0, ""))
        start = len(text) - _TAIL + at
        if not marker or (earlier and start < len(earlier.text)):
            return
        if (tail := self._from_marker(text, start, marker)) and tokens[-len(tail) :] == tail:
            self._heads.append(
                _Head(salt, text[: start + len(marker)], marker, tokens[: -len(tail)])
            )
