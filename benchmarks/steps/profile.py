"""The share of a step's CPU time that is in llama.cpp's code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

from benchmarks.steps.limits import compiled


def share_in_llama_cpp(work: Callable[[], object]) -> float:
    """Run `work` and sample it. Threads that wait for each other count in the whole alone.

    The C library's copies and mathematics count as llama.cpp's, whoever called them.
    """
    profiler = compiled("profile.c")
    profiler.library_of.restype = ctypes.c_char_p
    profiler.start()
    work()
    names = [Path(profiler.library_of(i).decode()).name for i in range(profiler.stop())]
    theirs = ("libggml", "libllama", "libc.", "libm.", "libstdc++")
    return sum(name.startswith(theirs) for name in names) / len(names)
