"""Calls the sampling loops in `sampling/`. They need no model, so they serve every context."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaloom.kernels.choice import installed
from llamaloom.vocabulary import Logits

# `struct draw` in sampling/draws.c.
_DRAW = struct.Struct("4P4q4d")
# Fewer rows take less time than it may take to get the GIL back.
_ROWS_WORTH_THE_GIL = 8
_FLOAT, _BOOL = np.dtype(np.float32), np.dtype(np.bool_)


class Order(NamedTuple):
    """A token from `logits`, and the `listed` likeliest of `raw`. Either row may be left out."""

    logits: Logits | None
    raw: Logits | None = None
    listed: int = 0
    mask: NDArray[np.bool_] | None = None
    banned: tuple[int, ...] = ()
    top_k: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0


class Drawn(NamedTuple):
    """A token, the raw row's log-sum-exp, and its likeliest ids with their log-probabilities."""

    token: int
    normaliser: float
    top: tuple[tuple[int, float], ...]


class SamplingLoops:
    """The loops with their scratch memory, for one thread."""

    def __init__(self, library: Any) -> None:
        signature = (None, c_char_p, c_int64, c_void_p, c_void_p)
        self._brief = ctypes.PYFUNCTYPE(*signature)(("loom_sample", library))
        self._long = ctypes.CFUNCTYPE(*signature)(("loom_sample", library))
        self._bytes_for = ctypes.PYFUNCTYPE(c_int64, c_int64)(("loom_scratch_bytes", library))
        self._size = self._scratch_address = 0
        self._out = (ctypes.c_double * 0)()

    def run(self, orders: Sequence[Order]) -> list[Drawn | None]:
        """Carry out all the orders in one call. None where a row leaves no choice, or has a NaN."""
        kept: list[object] = []
        draws = b"".join([self._packed(order, kept) for order in orders])
        length = sum([2 + 2 * order.listed for order in orders])
        if length > len(self._out):
            self._out = (ctypes.c_double * length)()
        call = self._brief if len(orders) < _ROWS_WORTH_THE_GIL else self._long
        call(draws, len(orders), self._scratch_address, self._out)
        out, at = self._out[:length], 0
        found: list[Drawn | None] = []
        for order in orders:
            pairs = out[at + 2 : at + 2 + 2 * order.listed]
            top = tuple(zip(map(int, pairs[::2]), pairs[1::2], strict=True)) if pairs else ()
            found.append(None if out[at] < 0 else Drawn(int(out[at]), out[at + 1], top))
            at += 2 + len(pairs)
        return found

    def planned(self, orders: Sequence[Order], size: int) -> Callable[[Logits], list[int]]:
        """What carries out orders that list nothing, each on its row of a matrix yet to come.

        It gives their tokens, and -1 where `run` would give None.
        """
        kept: list[object] = []
        count = len(orders)
        if any(o.raw is not None or o.logits is None or len(o.logits) != size for o in orders):
            raise ValueError(f"A planned order takes one row, of {size:,} logits.")
        packed = bytearray().join([self._packed(order, kept) for order in orders])
        draws = (ctypes.c_char * len(packed)).from_buffer(packed)
        rows = np.frombuffer(packed, np.uint64)[:: _DRAW.size // 8]
        offsets = np.arange(count, dtype=np.uint64) * np.uint64(size * _FLOAT.itemsize)
        out = (ctypes.c_double * (2 * count))()
        call = self._brief if count < _ROWS_WORTH_THE_GIL else self._long

        def run(logits: Logits) -> list[int]:
            rows[:] = offsets + _address(logits, _FLOAT, (count, size), kept)
            call(draws, count, self._scratch_address, out)
            return list(map(int, out[::2]))

        return run

    def _packed(self, order: Order, kept: list[object]) -> bytes:
        logits, raw, listed, mask, banned, top_k, temperature, top_p, min_p, uniform = order
        size = len(logits if logits is not None else raw if raw is not None else ())
        in_range = not banned or 0 <= min(banned) <= max(banned) < size
        odds = temperature >= 0 and 0 <= min_p <= 1 and 0 <= uniform < 1
        if not (size and 0 <= listed <= size and in_range and odds):
            raise ValueError(f"The sampling loops cannot take {order!r:.200}.")
        if size > self._size:
            self._scratch = np.empty(self._bytes_for(size), np.uint8)
            self._size, self._scratch_address = size, self._scratch.ctypes.data
        first = _address(logits, _FLOAT, (size,), kept)
        kept.append(ids := (ctypes.c_int32 * len(banned))(*banned) if banned else None)
        return _DRAW.pack(
            first,
            first if raw is logits else _address(raw, _FLOAT, (size,), kept),
            _address(mask, _BOOL, (size,), kept),
            ctypes.addressof(ids) if ids else 0,
            size,
            len(banned),
            listed,
            min(top_k, size),
            temperature,
            top_p,
            min_p,
            uniform,
        )


def sampling_loops() -> SamplingLoops | None:
    """None where the kernels are off, or were built without these loops or not at all."""
    kernels = installed().kernels
    return SamplingLoops(kernels.c) if kernels and hasattr(kernels.c, "loom_sample") else None


def _address(
    values: NDArray[Any] | None, kind: Any, shape: tuple[int, ...], kept: list[object]
) -> int:
    if values is None:
        return 0
    kept.append(values := np.ascontiguousarray(values, kind))
    if values.shape != shape:
        raise ValueError(f"Expected an array of shape {shape}, not {values.shape}.")
    return values.ctypes.data
