"""Keeps Ctrl-C out of the few places that cannot survive it."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def held_interrupts() -> Iterator[list[BaseException]]:
    """Put off Ctrl-C until the block ends. The first exception in the list is raised then.

    It could leave a lock held that an engine needs. And during a native call, Python's handler runs
    inside one of llama.cpp's callbacks, where ctypes would print its exception and drop it.
    """
    raised: list[BaseException] = []
    main = threading.current_thread() is threading.main_thread()
    previous: Any = signal.getsignal(signal.SIGINT) if main else None

    def hold(number: int, frame: object) -> None:
        try:
            previous(number, frame)
        except BaseException as error:
            raised.append(error)

    if callable(previous):
        signal.signal(signal.SIGINT, hold)
    try:
        yield raised
    finally:
        if callable(previous) and signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, previous)
        if raised:
            raise raised[0]
