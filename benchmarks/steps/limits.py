"""The two limits of a machine: how fast it reads memory, and how fast it multiplies bytes."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64, c_void_p
from pathlib import Path

import numpy as np

_BYTES = 1 << 30


@functools.cache
def compiled(name: str) -> ctypes.CDLL:
    """A C file of this folder, built for this processor."""
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "built.so"), Path(__file__).with_name(name)
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", built]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(built))


class Limits:
    """Each limit is the best rate seen on all the threads, over every call of `measure`."""

    def __init__(self, threads: int) -> None:
        self.bandwidth = self.products = 0.0
        self._threads = threads
        self._c = compiled("limits.c")
        self._c.read_memory.restype = self._c.multiply_bytes.restype = c_int64
        pages = mmap.mmap(-1, _BYTES, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(pages, np.uint8)
        self._memory[:] = 1

    def measure(self) -> None:
        """Try again, with several patterns of reading."""
        share = _BYTES // self._threads // 64 * 64
        for pattern in itertools.product((1, 2, 4), (0, 2048)):

            def read(thread: int, pattern: tuple[int, ...] = pattern) -> int:
                start = c_void_p(self._memory.ctypes.data + thread * share)
                return self._c.read_memory(start, c_int64(share), *pattern)

            self.bandwidth = max(self.bandwidth, self._rate(read))
        rounds = c_int64(30_000_000)
        self.products = max(self.products, self._rate(lambda _: self._c.multiply_bytes(rounds)))

    def _rate(self, work: Callable[[int], int]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            start = time.perf_counter()
            return sum(pool.map(work, range(self._threads))) / (time.perf_counter() - start)
