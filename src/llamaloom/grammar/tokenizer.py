"""A model's vocabulary in the form that llguidance needs."""

from __future__ import annotations

import codecs
import weakref
from functools import lru_cache
from typing import TYPE_CHECKING

import llguidance
import numpy as np

from llamaloom.errors import Error

if TYPE_CHECKING:
    from llamaloom.vocabulary import Vocabulary

_LOOKAHEAD = 64


class Tokenizer:
    """What grammars know of one vocabulary. It does not keep the vocabulary alive."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = weakref.ref(vocabulary)
        self.size = vocabulary.size
        self.end_tokens = vocabulary.end_tokens
        self.names = {**vocabulary.user_tokens, **vocabulary.control_tokens}
        # Two ids past the model's own: one stands for every end token, and one matches nothing.
        self.end = self.size
        self.nothing = self.size + 1
        pieces = [vocabulary.piece(token) for token in range(self.size)] + [b"", b""]
        # A token without bytes can be asked for by its id, but never matches text.
        for token in (*vocabulary.control_tokens.values(), *self.end_tokens):
            pieces[token] = b""
        self.is_text = np.fromiter(map(bool, pieces), np.bool_, self.size)
        self._encoder = encoder = _Encoder(vocabulary, pieces, self.end)
        # Each of these calls holds the GIL. Made apart, they let the engine take a step between.
        plain = llguidance.LLTokenizer(llguidance.TokenizerWrapper(encoder), slices=[])
        self.native = plain.with_slices(llguidance.LLTokenizer.general_slices())

    def joined(self, token: int, following: bytes) -> int:
        """The first of the model's own tokens for `token` and `following`, if that is longer."""
        pieces = self._encoder.tokens
        # 0xFF introduces a token that the grammar names.
        text = pieces[token] + following[:_LOOKAHEAD].partition(b"\xff")[0]
        try:
            _, whole = codecs.utf_8_decode(text)
        except UnicodeDecodeError:
            return token
        first = self._encoder(text[:whole])[:1]
        return first[0] if first and 0 < len(pieces[token]) < len(pieces[first[0]]) else token


class _Encoder:
    """Tokenizes text that continues other text, for llguidance to call."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, pieces: list[bytes], end: int) -> None:
        self.tokens = pieces
        self.eos_token_id = end
        reference = weakref.ref(vocabulary)
        # Every record of a schema forces the same few texts.
        self._encode = lru_cache(maxsize=4096)(
            lambda text: _continuation(reference(), pieces, text)
        )

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text)


def _continuation(vocabulary: Vocabulary | None, pieces: list[bytes], text: bytes) -> list[int]:
    """The model's own tokens for exactly `text`, or none, so that nothing is forced."""
    if vocabulary is None:
        return []
    # SentencePiece puts a space before a text. A lead-in that joins no token takes that space.
    for lead_in in ("", "\x02", "\n"):
        try:
            skipped = len(vocabulary.tokenize(lead_in)) if lead_in else 0
            tokens = vocabulary.tokenize(lead_in + text.decode())[skipped:]
        except Error:
            # An exception would become a panic in llguidance.
            return []
        spelled = [pieces[token] for token in tokens]
        if all(spelled) and b"".join(spelled) == text:
            return tokens
    return []
