"""Finds the longest earlier copy of the end of a text, in itself or in recent outputs."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable
from typing import NamedTuple

_SEPARATOR = -1
_HISTORY_TOKENS = 16_384
# After a copy this long breaks off, it is looked for again within so many tokens on either side.
_LONG_COPY = 8
_DETOUR = 12
_UTF_32 = f"utf-32-{sys.byteorder[0]}e"


class Match(NamedTuple):
    """The last `length` tokens also end just before `source[end]`."""

    length: int
    source: list[int]
    end: int
    from_history: bool
    # Whether it takes up a long copy that a small change had interrupted.
    resumed: bool = False

    def continuation(self, limit: int) -> list[int]:
        """What followed that copy."""
        tokens = self.source[self.end : self.end + limit]
        if self.from_history:
            return tokens[: tokens.index(_SEPARATOR)] if _SEPARATOR in tokens else tokens
        # A copy that runs into the end of the text is a loop, and goes round again.
        return (tokens * -(-limit // len(tokens)))[:limit] if tokens else []


class Text:
    """Tokens, and the longest of their suffixes that also occurs earlier.

    They are searched as a string with a character for each, so a prompt needs no index.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        # The length of that suffix, and where its first copy ends.
        self.repeat = (0, 0)
        self._text = ""

    def extend(self, tokens: list[int]) -> None:
        """Append `tokens`."""
        length, end = self.repeat
        self.tokens += tokens
        self._text += _characters(tokens)
        if length and self.tokens[end : end + len(tokens)] == tokens:
            self.repeat = (length + len(tokens), end + len(tokens))
        elif tokens:
            self.repeat = self._search(min(length + len(tokens), len(self.tokens) - 1))

    def _search(self, most: int) -> tuple[int, int]:
        """Most repeats are short, so the length doubles until it is too long, then bisects."""
        text, low, start = self._text, 0, 0
        while low < most:
            length = min(2 * low + 1, (low + most + 1) // 2)
            # The first copy of a longer suffix ends no earlier than that of a shorter one.
            found = text.find(text[-length:], max(0, start + low - length), -1)
            if found < 0:
                most = length - 1
            else:
                low, start = length, found
        return low, start + low


def _characters(tokens: list[int]) -> str:
    try:
        return array("I", tokens).tobytes().decode(_UTF_32, "surrogatepass")
    except UnicodeDecodeError:
        # Ids that share a character can only make a draft wrong.
        return _characters([token % sys.maxunicode for token in tokens])


class Automaton:
    """A suffix automaton: appending and matching take constant time a token, amortised."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._next: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._length = [0]
        self._end = [0]
        self._last = 0

    def extend(self, tokens: Iterable[int]) -> None:
        """Append `tokens`."""
        edges, link, length, end = self._next, self._link, self._length, self._end
        for token in tokens:
            self.tokens.append(token)
            state, new = self._last, len(edges)
            edges.append({})
            link.append(0)
            length.append(len(self.tokens))
            end.append(len(self.tokens))
            while state >= 0 and token not in edges[state]:
                edges[state][token] = new
                state = link[state]
            if state >= 0:
                link[new] = self._split(state, token)
            self._last = new

    def follow(self, state: int, length: int, token: int) -> tuple[int, int, int]:
        """Extend another text's longest match by `token`: the new state, length and end."""
        # States are split as this text grows, which can leave an old match in a parent.
        while state and length <= self._length[self._link[state]]:
            state = self._link[state]
        while state and token not in self._next[state]:
            state = self._link[state]
            length = self._length[state]
        state = self._next[state].get(token, 0)
        return state, length + 1 if state else 0, self._end[state]

    def _split(self, state: int, token: int) -> int:
        edges, link, length = self._next, self._link, self._length
        target = edges[state][token]
        if length[target] == length[state] + 1:
            return target
        clone = len(edges)
        edges.append(edges[target].copy())
        link.append(link[target])
        length.append(length[state] + 1)
        self._end.append(self._end[target])
        while state >= 0 and edges[state].get(token) == target:
            edges[state][token] = clone
            state = link[state]
        link[target] = clone
        return clone


class History:
    """Recent outputs, in two generations: the older goes when the newer is full."""

    def __init__(self, capacity: int = _HISTORY_TOKENS) -> None:
        self.generations = [Automaton()]
        self._capacity = capacity // 2

    def add(self, output: list[int]) -> None:
        """Remember a finished output."""
        output = output[: self._capacity - 1]
        if len(self.generations[0].tokens) + len(output) >= self._capacity:
            self.generations = [Automaton(), self.generations[0]]
        self.generations[0].extend([*output, _SEPARATOR])


class SuffixMatcher:
    """Follows one growing text."""

    def __init__(self, history: History) -> None:
        self._own = Text()
        self._cursors = [(past, (0, 0, 0)) for past in history.generations]
        # The end of the last long copy in its source, and in the text.
        self._copy: tuple[int, int] | None = None

    def extend(self, tokens: list[int], *, output: bool = True) -> None:
        """Append to the text. Only output is looked for in the history."""
        self._own.extend(tokens)
        length, end = self._own.repeat
        if output and length >= _LONG_COPY:
            self._copy = (end, len(self._own.tokens))
        for token in tokens if output else ():
            self._cursors = [(past, past.follow(*at[:2], token)) for past, at in self._cursors]

    def match(self) -> Match:
        """The longest match; on a tie, the one in this text."""
        length, end = self._own.repeat
        best = Match(length, self._own.tokens, end, False)
        for past, (_, length, end) in self._cursors:
            if length > best.length and past.tokens[end] != _SEPARATOR:
                best = Match(length, past.tokens, end, True)
        return (self._resumed() if best.length < _LONG_COPY else None) or best

    def _resumed(self) -> Match | None:
        tokens = self._own.tokens
        if self._copy is None or len(tokens) - self._copy[1] > _DETOUR + _LONG_COPY:
            return None
        source, broke = self._copy
        best = None
        for end in range(source, min(source + _DETOUR + _LONG_COPY, broke)):
            length = 0
            while (
                length < min(end, len(tokens) - broke)
                and tokens[end - 1 - length] == tokens[-1 - length]
            ):
                length += 1
            if length > (best.length if best else 0):
                best = Match(length, tokens, end, False, True)
        return best
