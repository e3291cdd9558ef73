"""A vocabulary of bytes, and ways to move through a grammar with it."""

from __future__ import annotations

import random

import numpy as np

from llamaloom.errors import GrammarError
from llamaloom.grammar import Grammar

BOS, EOS, END_OF_TURN, CALL, THINK = range(256, 261)
_NAMES = {BOS: "<s>", EOS: "</s>", END_OF_TURN: "<|end|>", CALL: "<|call|>", THINK: "<think>"}


class ByteVocabulary:
    """Ids 0 to 255 are the bytes. `<think>` is user-defined; the other names are control tokens."""

    size = 261
    bos = BOS
    eos = EOS
    adds_bos = False
    end_tokens = frozenset({EOS, END_OF_TURN})

    def __init__(self) -> None:
        self.control_tokens = {name: token for token, name in _NAMES.items() if token != THINK}
        self.user_tokens = {"<think>": THINK}
        self.pieces_read = 0

    def tokenize(self, text: str, *, add_bos: bool = False, parse_special: bool = False):
        parts = [list(part.encode()) for part in text.split("<think>")]
        return [token for part in parts for token in (THINK, *part)][1:]

    def piece(self, token: int, *, special: bool = False) -> bytes:
        self.pieces_read += 1
        if token < 256:
            return bytes([token])
        return _NAMES[token].encode() if special or token == THINK else b""


BYTES = ByteVocabulary()

# Marks that end a value are favoured so that walks end, and a backslash so that escapes occur.
_WEIGHTS = np.ones(BYTES.size)
_WEIGHTS[list(b'"]}')] = 25
_WEIGHTS[list(b",\\")] = 10
_WEIGHTS[list(BYTES.end_tokens)] = 10


def matches(grammar: Grammar, text: str) -> bool:
    """Whether `text` is a whole output of `grammar`."""
    state = grammar.start(BYTES)
    try:
        for token in text.encode():
            state.advance(token)
    except GrammarError as error:
        assert "does not allow" in str(error)
        return False
    return state.complete


def walks(grammar: Grammar, count: int, *, limit: int = 600) -> list[str]:
    """The texts of those among `count` seeded random walks that end within `limit` tokens."""
    texts = []
    for seed in range(count):
        chooser, state, text = random.Random(seed), grammar.start(BYTES), b""
        for _ in range(limit):
            allowed = np.flatnonzero(state.mask())
            (token,) = chooser.choices(allowed.tolist(), _WEIGHTS[allowed].tolist())
            assert state.allows(token)
            if token in BYTES.end_tokens:
                texts.append(text.decode())
                break
            state.advance(token)
            text += BYTES.piece(token)
    return texts
