"""Looks tokens up by the bytes that they stand for."""

from __future__ import annotations

from bisect import bisect_left
from itertools import takewhile

from llamaloom.errors import GrammarError
from llamaloom.lazy import cached_property
from llamaloom.vocabulary import Vocabulary


class TokenIndex:
    """An index of a vocabulary, built on first use. End tokens are left out of it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._containing: dict[bytes, list[int]] = {}
        self._controls: dict[str, list[str]] = {}

    @cached_property
    def _ids(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        ends = self.vocabulary.end_tokens
        for token in range(self.vocabulary.size):
            if token not in ends and (piece := self.vocabulary.piece(token, special=True)):
                ids.setdefault(piece, []).append(token)
        return ids

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._ids)

    def controls_in(self, text: str) -> list[str]:
        """The control tokens that occur in `text`, longest first."""
        found = self._controls.get(text)
        if found is None:
            controls = (name for name in self.vocabulary.control_tokens if name and name in text)
            found = sorted(controls, key=len, reverse=True)
            if len(self._controls) < 4096:
                self._controls[text] = found
        return found

    def exactly(self, piece: bytes) -> list[int]:
        """The tokens that stand for `piece`."""
        return self._ids.get(piece, [])

    def starting_with(self, start: bytes) -> list[int]:
        """The tokens whose bytes start with `start`."""
        pieces = self._sorted
        later = (pieces[index] for index in range(bisect_left(pieces, start), len(pieces)))
        found = takewhile(lambda piece: piece.startswith(start), later)
        return [token for piece in found for token in self._ids[piece]]

    def containing(self, part: bytes) -> list[int]:
        """The tokens whose bytes contain `part`."""
        found = self._containing.get(part)
        if found is None:
            found = [token for piece in self._sorted if part in piece for token in self._ids[piece]]
            if len(self._containing) < 4096:
                self._containing[part] = found
        return found

    def spell(self, text: bytes, *, longest: int = 64) -> list[int]:
        """Tokens that join to `text`, each as long as it can be up to `longest` bytes."""
        tokens = []
        while text:
            sizes = range(min(len(text), longest), 0, -1)
            size = next((size for size in sizes if text[:size] in self._ids), 0)
            if not size:
                raise GrammarError(f"The vocabulary has no token for the byte {text[0]:#04x}.")
            # Where there are two, the first is SentencePiece's fallback for a lone byte.
            tokens.append(self._ids[text[:size]][-1])
            text = text[size:]
        return tokens
