"""A native context that gives hidden states, or the output of a classifier head."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaloom.errors import InputError, ModelError
from llamaloom.native.batch import Batch, Span
from llamaloom.native.context import vulkan_lock
from llamaloom.native.library import captured_errors, library, quick
from llamaloom.native.model import NativeModel, load_failure

Floats = NDArray[np.float32]

FIRST_CAPACITY = 512
_NO_POOLING, _RANK = 0, 4


@dataclass(frozen=True, slots=True)
class Piece:
    """Tokens of one input from position `start`. Its second segment begins at `second`."""

    tokens: Sequence[int]
    start: int = 0
    second: int | None = None


@dataclass(frozen=True)
class Segments:
    """The engine puts every token in segment 0, so a pair is fed as embeddings instead."""

    table: Floats
    difference: Floats

    def embed(self, pieces: Sequence[Piece]) -> Floats:
        """The input rows, with segment 1's difference added where it applies."""
        rows = self.table[[token for piece in pieces for token in piece.tokens]]
        end = 0
        for piece in pieces:
            start, end = end, end + len(piece.tokens)
            if piece.second is not None:
                rows[start + piece.second : end] += self.difference
        return rows


@dataclass(frozen=True, kw_only=True)
class EncoderParams:
    """What an encoder is created with. With `rank` it runs the model's classifier.

    `admit(capacity, rows)` is held while buffers are allocated, and raises if they do not fit.
    """

    rank: bool
    max_length: int
    batch_size: int = FIRST_CAPACITY
    segments: Segments | None = None
    vulkan: bool = False
    admit: Callable[[int, int], AbstractContextManager[Any]] = lambda capacity, rows: nullcontext()


class NativeEncoder:
    """Not thread-safe. Its buffers start small, and grow with the longest input so far."""

    def __init__(self, model: NativeModel, params: EncoderParams) -> None:
        self._api = library()
        self._model = model
        self._params = params
        self._pointer: int | None = None
        self._serial: AbstractContextManager[Any] = vulkan_lock if params.vulkan else nullcontext()
        self._capacity = 0
        self.ranks = params.rank
        self.rows = 0
        self.causal = False
        # Each slot of a recurrent model holds a whole state, whether it is used or not.
        self.slots = 4 if model.recurrent or model.hybrid else 128
        pointer = model.handle.retain()
        self._open = True
        try:
            size = "llama_model_n_cls_out" if params.rank else "llama_model_n_embd_out"
            self.width: int = getattr(self._api, size)(pointer)
            self._create(max(params.batch_size, self.slots))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._open:
            self._open = False
            self._free()
            self._model.handle.release()

    def reserve(self, length: int) -> None:
        """Make room for an input of `length` tokens."""
        if length > self._capacity:
            self._free()
            doubled = min(1 << (length - 1).bit_length(), self._params.max_length)
            self._create(max(doubled, length, self._params.batch_size, self.slots))

    def compute(self, pieces: Sequence[Piece], threads: int) -> Floats:
        """One row for each token, or with `rank` for each piece. Valid until the next call.

        Only a `causal` model can go on from an earlier call, and only with one piece.
        """
        rows = self._check(pieces)
        if self._memory and pieces[0].start == 0:
            quick("llama_memory_clear")(self._memory, False)
        batch = self._batch.fill(
            [
                Span(slot, p.start, p.tokens, range(p.start, p.start + len(p.tokens)))
                for slot, p in enumerate(pieces)
            ]
        )
        if self._params.segments is not None:
            embedded = self._params.segments.embed(pieces)
            batch = type(batch).from_buffer_copy(batch)
            batch.token = None
            batch.embd = embedded.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        quick("llama_set_n_threads")(self._pointer, threads, threads)
        whole = self._model.has_encoder or not self._memory
        process = self._api.llama_encode if whole else self._api.llama_decode
        with self._serial, captured_errors() as errors:
            if code := process(self._pointer, batch):
                raise load_failure(f"compute a batch (code {code})", errors)
            self._synchronize(self._pointer)
        if not self._params.rank:
            return self._view(quick("llama_get_embeddings")(self._pointer), rows)
        head = quick("llama_get_embeddings_seq")
        return np.concatenate([self._view(head(self._pointer, i), 1) for i in range(len(pieces))])

    def _check(self, pieces: Sequence[Piece]) -> int:
        """A batch that breaks one of these limits would abort the process."""
        rows = sum(len(piece.tokens) for piece in pieces)
        size, limit = self._model.vocabulary.size, min(self._params.max_length, self._capacity)
        valid = all(
            piece.tokens
            and min(piece.tokens) >= 0
            and max(piece.tokens) < size
            and piece.start + len(piece.tokens) <= limit
            for piece in pieces
        )
        if not valid or not 0 < len(pieces) <= self.slots or rows > self.rows:
            raise InputError("The batch is empty, too large, or has a token of no vocabulary.")
        return rows

    def _view(self, pointer: Any, rows: int) -> Floats:
        address = ctypes.cast(pointer, ctypes.c_void_p).value
        if not address:
            raise ModelError("The model gives no hidden states, so it cannot embed or rerank.")
        values: Any = (ctypes.c_float * (rows * self.width)).from_address(address)
        return np.frombuffer(values, np.float32).reshape(rows, self.width)

    def _create(self, capacity: int) -> None:
        api, params = self._api, self._params
        # A causal model reads a long input in pieces. Any other must see all of it at once.
        rows = self.rows if self.causal else capacity
        native = api.llama_context_default_params()
        native.n_ctx = capacity
        native.n_batch = native.n_ubatch = rows
        native.n_seq_max = self.slots
        native.kv_unified = True
        native.embeddings = True
        native.no_perf = True
        native.pooling_type = _RANK if params.rank else _NO_POOLING
        with params.admit(capacity, rows), captured_errors() as errors, self._serial:
            pointer = api.llama_init_from_model(self._model.handle.pointer, native)
        if not pointer:
            raise load_failure(f"create a context of {capacity:,} tokens", errors)
        self._pointer = pointer
        self._capacity = capacity
        self._memory = api.llama_get_memory(pointer)
        self._batch = Batch(rows)
        self.rows = rows
        decodes = self._memory and not self._model.has_encoder
        self.causal = bool(decodes and api.llama_get_causal_attn(pointer))
        # A GPU is still at work when the call returns, and that wait must free the GIL.
        on_gpu = api.llama_supports_gpu_offload()
        self._synchronize = api.llama_synchronize if on_gpu else quick("llama_synchronize")

    def _free(self) -> None:
        pointer, self._pointer, self._capacity = self._pointer, None, 0
        if pointer:
            self._api.llama_free(pointer)
