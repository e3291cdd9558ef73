"""Log-probabilities in OpenAI's two layouts."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from typing import Any

import llamaloom as ll

# OpenAI's stand-in for a probability of zero, which JSON cannot hold.
_LOWEST = -9999.0


def chat_logprobs(model: ll.Model, entries: Iterable[ll.TokenLogprob]) -> dict[str, Any]:
    """The `logprobs` of a chat's choice."""

    def describe(token: int, logprob: float) -> dict[str, Any]:
        piece = model.token_bytes(token, special=True)
        return {"token": spell(piece), "logprob": max(_LOWEST, logprob), "bytes": list(piece)}

    content = [
        {**describe(entry.id, entry.logprob), "top_logprobs": [describe(*t) for t in entry.top]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """The `logprobs` of a text completion's choice, whose offsets run on from chunk to chunk."""

    def __init__(self, model: ll.Model) -> None:
        self._model = model
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._columns = _no_columns()

    def add_prompt(self, text: str, first: int, rest: Iterable[ll.TokenLogprob]) -> None:
        """Add an echoed prompt. Nothing predicts its first token."""
        piece = self._piece(first)
        # A BOS that was added to the prompt is no part of its text.
        if first == self._model.special_tokens.bos and not text.encode().startswith(piece):
            piece = b""
        rest = list(rest)
        joined = piece + b"".join(self._piece(entry.id) for entry in rest)
        # Nor is the space that SentencePiece puts in front.
        self._offset -= _indent(joined) > _indent(text.encode())
        self._add(piece, piece, None, None)
        self.add(rest, special=True)
        self._decoder.reset()
        self._offset = len(text)

    def add(self, entries: Iterable[ll.TokenLogprob], *, special: bool = False) -> None:
        """Add tokens. With `special`, the text holds the spelling of their control tokens."""
        for entry in entries:
            top: dict[str, float] = {}
            for token, logprob in (*entry.top, (entry.id, entry.logprob)):
                top.setdefault(spell(self._piece(token)), max(_LOWEST, logprob))
            shown = self._model.token_bytes(entry.id, special=special)
            self._add(self._piece(entry.id), shown, max(_LOWEST, entry.logprob), top)

    def take(self) -> dict[str, list[Any]]:
        """What has been added since the last call."""
        columns, self._columns = self._columns, _no_columns()
        return columns

    def _add(
        self, piece: bytes, shown: bytes, logprob: float | None, top: dict[str, float] | None
    ) -> None:
        row = (spell(piece), logprob, top, max(0, self._offset))
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)
        self._offset += len(self._decoder.decode(shown))

    def _piece(self, token: int) -> bytes:
        return self._model.token_bytes(token, special=True)


def spell(piece: bytes) -> str:
    """A token's text. Part of a character is spelled as OpenAI does, as in `bytes:\\xf0\\x9f`."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _indent(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))


def _no_columns() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
