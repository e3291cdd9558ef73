"""The compiled library, and the device that it makes for one model."""

from __future__ import annotations

import ctypes
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaloom.errors import InsufficientMemoryError
from llamaloom.host.interrupts import held_interrupts
from llamaloom.kernels.ggml import address
from llamaloom.models.header import TensorInfo
from llamaloom.models.tensor_types import BY_NAME, PACKED_TYPES

LIBRARY = Path(__file__).with_name("libloom.dll" if sys.platform == "win32" else "libloom.so")
PANEL = 32
_LEAST_ROWS = 8
# Only AVX-512 looks up the grids of these types fast enough for a lone row.
_WITH_GRIDS = ("iq3_xxs", "iq3_s")
# What a set leaves to llama.cpp, because ours is slower. `python -m benchmarks.arm` models NEON.
SLOWER_TYPES = {
    "AVX2": _WITH_GRIDS,
    "AVX2 VNNI": _WITH_GRIDS,
    "NEON": ("q4_0", *_WITH_GRIDS),
    "NEON i8mm": _WITH_GRIDS,
}

_adoption = threading.Lock()
_Finder = ctypes.CFUNCTYPE(c_void_p, c_char_p)


class _Settings(ctypes.Structure):
    _fields_ = (
        ("threads", c_int),
        *((name, c_bool) for name in ("pack", "mapped", "lock", "weights_first", "fixed_point")),
        ("left_types", ctypes.c_uint64),
    )


class Counts(NamedTuple):
    """What a device has done. `unpacked_bytes` were copied out again for the stock kernels."""

    packed_bytes: int
    unpacked_bytes: int
    products: int
    attentions: int
    row_ops: int
    recurrences: int
    stock_ops: int


def packed_types(name: str) -> list[str]:
    """The types of matrices that the instruction set of that name takes."""
    return [kind for kind in PACKED_TYPES if kind not in SLOWER_TYPES.get(name, ())]


def is_packed(tensor: TensorInfo, name: str) -> bool:
    """Whether that set takes a matrix of this type and shape. plug/weights.c decides the same."""
    *stack, rows, depth = (1, *tensor.shape)
    whole_panels = rows % PANEL == 0 or math.prod(stack) == 1
    fits = depth % 32 == 0 and rows >= _LEAST_ROWS and whole_panels
    return fits and tensor.type in packed_types(name)


class Kernels:
    """A build of the kernels. `sets` names those that this processor has, the fastest first."""

    def __init__(self, path: Path) -> None:
        self.c = c = ctypes.CDLL(str(path))
        for name, (result, *arguments) in {
            "set_name": (c_char_p, c_int),
            "bind": (c_bool, _Finder),
            "open": (c_void_p, c_int, ctypes.POINTER(_Settings)),
            "loaded": (None, c_void_p),
            "close": (None, c_void_p),
            "weights": (c_void_p, c_void_p),
            "attach_positions": (None, c_void_p, c_void_p),
            "adopt": (None, c_void_p),
            "want_panels": (None, c_int64, c_int64, c_void_p),
            "counts": (ctypes.POINTER(c_int64 * len(Counts._fields)), c_void_p),
        }.items():
            function = getattr(c, f"loom_{name}")
            function.restype, function.argtypes = result, arguments
        names = itertools.takewhile(bool, map(c.loom_set_name, itertools.count()))
        self.sets = tuple(name.decode() for name in names)

    def bind(self) -> bool:
        """Hand over llama.cpp's functions. False if it is not laid out as the kernels expect."""
        with held_interrupts():
            return bool(self.c.loom_bind(_Finder(lambda name: address(name.decode()))))


class Device:
    """Runs one model on one instruction set. Keep it for as long as the model lives.

    With `mapped`, weights come from a mapped file, whose pages are dropped as they are packed.
    `weights_first` is for a projector: what is allocated before its backend starts is packed.
    `fixed_point` is for a model that never runs few rows: on x86, its F16 products get faster.
    """

    def __init__(
        self,
        kernels: Kernels,
        name: str,
        *,
        threads: int = 1,
        pack: bool = True,
        mapped: bool = False,
        lock: bool = False,
        weights_first: bool = False,
        fixed_point: bool = False,
    ) -> None:
        self._c = kernels.c
        self.kernels, self.name = kernels, name
        self.packs = pack
        left = sum(1 << BY_NAME[kind].code for kind in SLOWER_TYPES.get(name, ()))
        settings = _Settings(threads, pack, mapped, lock, weights_first, fixed_point, left)
        self.pointer: int = self._c.loom_open(kernels.sets.index(name), settings)
        if not self.pointer:
            raise InsufficientMemoryError("There is not enough memory to start the kernels.")
        weakref.finalize(self, self._c.loom_close, self.pointer).atexit = False
        self.as_list = (c_void_p * 2)(self.pointer)
        self.weights: int = self._c.loom_weights(self.pointer)

    def loaded(self) -> int:
        """Say that the model's file has been read. Returns the bytes that were packed."""
        self._c.loom_loaded(self.pointer)
        return self.counts().packed_bytes

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Compute for the stock CPU backends that this thread starts meanwhile."""
        try:
            with held_interrupts(), _adoption:
                self._c.loom_adopt(self.pointer)
            yield
        finally:
            self._c.loom_adopt(None)

    def attach_positions(self, keys: int, cells: int) -> None:
        """Tie a cache's tensor to its `llama_kv_cells`, if that is laid out as expected."""
        self._c.loom_attach_positions(keys, cells)

    @contextmanager
    def only_panels(self, columns: int, panels: NDArray[np.bool_]) -> Iterator[None]:
        """On this thread, matrices of so many columns compute just the first panel and these.

        The other columns get minus infinity.
        """
        count = -(-columns // PANEL)
        listed = np.flatnonzero(np.concatenate([[True], panels[1:count]]))
        ended = np.append(listed, count).astype(np.int32)
        self._c.loom_want_panels(columns, len(listed), ended.ctypes.data)
        try:
            yield
        finally:
            self._c.loom_want_panels(0, 0, None)

    def counts(self) -> Counts:
        """The work done so far."""
        return Counts(*self._c.loom_counts(self.pointer).contents)
