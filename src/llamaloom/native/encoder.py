"""A native context that gives hidden states, or the output of a classifier head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from llamaloom.errors import InputError
from llamaloom.native.base_context import NO_POOLING, BaseContext, Floats, float_rows
from llamaloom.native.batch import Batch, Span
from llamaloom.native.library import quick
from llamaloom.native.model import NativeModel

FIRST_CAPACITY = 512
_RANK = 4
_UNUSED_LOGITS = 2 << 20
_POOLINGS = {None: NO_POOLING, "mean": 1, "cls": 2, "last": 3}
_NO_STATES = "The model gives no hidden states, so it cannot embed or rerank."


@dataclass(frozen=True, slots=True)
class Piece:
    """Tokens of one input from position `start`. Its second segment begins at `second`."""

    tokens: Sequence[int]
    start: int = 0
    second: int | None = None


@dataclass(frozen=True)
class Segments:
    """llama.cpp puts every token in segment 0, so a pair is fed as embeddings instead."""

    table: Floats
    difference: Floats

    def embed(self, piece: Piece) -> Floats:
        """The input rows, with segment 1's difference added where it applies."""
        rows = self.table[list(piece.tokens)]
        if piece.second is not None:
            rows[piece.second :] += self.difference
        return rows


@dataclass(frozen=True, kw_only=True)
class EncoderParams:
    """What an encoder is created with. With `rank` it runs the model's classifier.

    For a `decoder`, llama.cpp does the pooling, since it computes every token's logits otherwise.
    `admit(capacity, rows)` is held while buffers are allocated, and raises if they do not fit.
    """

    rank: bool
    max_length: int
    decoder: bool = False
    batch_size: int = FIRST_CAPACITY
    segments: Segments | None = None
    vulkan: bool = False
    # Whether a GPU computes large batches for layers that lie in RAM.
    lends: bool = False
    admit: Callable[[int, int], AbstractContextManager[Any]] = lambda capacity, rows: nullcontext()


class NativeEncoder(BaseContext):
    """Its buffers start small, and grow with the longest input so far."""

    def __init__(self, model: NativeModel, params: EncoderParams) -> None:
        self._params = params
        self._capacity = 0
        self._pools = params.decoder and not params.rank
        self._pooling = "last" if self._pools else None
        self.rows = 0
        self.causal = False
        # Each slot of a recurrent model holds a whole state, whether it is used or not.
        self.slots = 4 if model.recurrent or model.hybrid else 128
        if params.decoder:
            # llama.cpp sets aside a row of logits for each slot, even where it computes none.
            affordable = max(_UNUSED_LOGITS // model.vocabulary.size, 1)
            self.slots = min(self.slots, max(params.batch_size // 16, affordable))
        super().__init__(model, vulkan=params.vulkan, lends=params.lends)
        try:
            size = "llama_model_n_cls_out" if params.rank else "llama_model_n_embd_out"
            self.width: int = getattr(self._api, size)(model.handle.pointer)
            self._create(max(params.batch_size, self.slots))
        except BaseException:
            self.close()
            raise

    @property
    def pooled(self) -> bool:
        """Whether `compute` gives a row for each piece, and not for each token."""
        return self._params.rank or self._pooling is not None

    def reserve(self, length: int, pooling: str | None = None) -> None:
        """Make room for an input of `length` tokens, whose rows are to be pooled in that way."""
        pooling = pooling if self._pools else None
        if length > self._capacity or pooling != self._pooling:
            length = max(length, self._capacity)
            self._capacity, self._pooling = 0, pooling
            self._free()
            doubled = min(1 << (length - 1).bit_length(), self._params.max_length)
            self._create(max(doubled, length, self._params.batch_size, self.slots))

    def compute(self, pieces: Sequence[Piece], threads: int) -> Floats:
        """One row for each token, or if `pooled` for each piece. Valid until the next call.

        Only a `causal` model can go on from an earlier call, and only with one piece.
        """
        rows = self._check(pieces)
        if self._memory and pieces[0].start == 0:
            quick("llama_memory_clear")(self._memory, False)
        spans = [
            Span(slot, p.start, p.tokens, range(p.start, p.start + len(p.tokens)))
            for slot, p in enumerate(pieces)
        ]
        if segments := self._params.segments:
            embedded = zip(spans, map(segments.embed, pieces), strict=True)
            spans = [span._replace(embeddings=rows) for span, rows in embedded]
        batch = self._filled(spans)
        self.set_threads(threads)
        whole = self._model.has_encoder or not self._memory
        self._process(self._api.llama_encode if whole else self._api.llama_decode, batch)
        if not self.pooled:
            return self._view(quick("llama_get_embeddings")(self._pointer), rows)
        head = quick("llama_get_embeddings_seq")
        return np.concatenate([self._view(head(self._pointer, i), 1) for i in range(len(pieces))])

    def _check(self, pieces: Sequence[Piece]) -> int:
        """A batch that breaks one of these limits would abort the process."""
        rows = sum(len(piece.tokens) for piece in pieces)
        limit = min(self._params.max_length, self._capacity)
        valid = all(piece.tokens and piece.start + len(piece.tokens) <= limit for piece in pieces)
        if not valid or not 0 < len(pieces) <= self.slots or rows > self.rows:
            raise InputError("The batch is empty or too large.")
        return rows

    def _view(self, pointer: Any, rows: int) -> Floats:
        return float_rows(pointer, rows, self.width, _NO_STATES)

    def _create(self, capacity: int) -> None:
        # A causal model reads a long input in pieces. Any other must see all of it at once.
        rows = self.rows if self.causal else capacity
        with self._params.admit(capacity, rows):
            self._allocate(
                f"{capacity:,} tokens",
                n_ctx=capacity,
                n_batch=rows,
                n_ubatch=rows,
                embeddings=True,
                no_perf=True,
                pooling_type=_RANK if self._params.rank else _POOLINGS[self._pooling],
            )
        self._capacity, self._batch, self.rows = capacity, Batch(rows), rows
        decodes = self._memory and not self._model.has_encoder
        self.causal = bool(decodes and self._api.llama_get_causal_attn(self._pointer))
