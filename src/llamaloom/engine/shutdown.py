"""Stops every engine at exit: a daemon thread in native code would crash the interpreter's end."""

from __future__ import annotations

import atexit
import os
from typing import Protocol


class Stoppable(Protocol):
    """Something with a thread that makes native calls."""

    def close(self) -> None:
        """Ask the thread to end."""

    def join(self) -> None:
        """Wait until it has."""


running: set[Stoppable] = set()


@atexit.register
def _stop_all() -> None:
    engines = list(running)
    for engine in engines:
        engine.close()
    for engine in engines:
        engine.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)
