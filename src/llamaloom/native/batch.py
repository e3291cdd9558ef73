"""The rows of one native batch, filled a span at a time."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llamaloom.native.library import library


class Span(NamedTuple):
    """Tokens for `slot` from position `start` on, and the positions whose logits are wanted."""

    slot: int
    start: int
    tokens: Sequence[int]
    outputs: Sequence[int]


class Batch:
    """A `llama_batch` over numpy arrays.

    The newer `llama_batch_ext` takes three foreign calls a row; this takes none.
    """

    def __init__(self, capacity: int) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._slots = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._ones = np.ones(capacity, np.int32)
        self._slot_pointers = self._slots.ctypes.data + 4 * np.arange(capacity, dtype=np.uintp)
        int32s = ctypes.POINTER(ctypes.c_int32)
        self._struct = library().llama_batch(
            token=self._tokens.ctypes.data_as(int32s),
            pos=self._positions.ctypes.data_as(int32s),
            n_seq_id=self._ones.ctypes.data_as(int32s),
            seq_id=self._slot_pointers.ctypes.data_as(ctypes.POINTER(int32s)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, spans: Sequence[Span]) -> Any:
        """Return the struct for `spans`. It is valid until the next call."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        for span in spans:
            outputs += (len(tokens) + position - span.start for position in span.outputs)
            tokens += span.tokens
            positions += range(span.start, span.start + len(span.tokens))
            slots += [span.slot] * len(span.tokens)
        rows = self._struct.n_tokens = len(tokens)
        self._tokens[:rows] = tokens
        self._positions[:rows] = positions
        self._slots[:rows] = slots
        self._outputs[:rows] = 0
        self._outputs[outputs] = 1
        return self._struct
