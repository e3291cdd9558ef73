"""Wakes the readers of a step together: once for each event loop, and when it suits the engine."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

Callback = Callable[[], object]
# Runs a callback where its reader is, as an event loop's `call_soon_threadsafe` does.
Post = Callable[[Callback], object]

_this_thread = threading.local()


class Wakeups:
    """Those that one thread has put off. A woken reader would compete with it for the GIL."""

    def __init__(self) -> None:
        self._held: dict[Post | None, list[Callback]] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put off this thread's calls of `wake` until `send`."""
        _this_thread.held = self._held
        try:
            yield
        finally:
            _this_thread.held = None

    def send(self) -> None:
        """Wake them."""
        while self._held:
            _send(*self._held.popitem())


def wake(callback: Callback, post: Post | None = None) -> None:
    """Call `callback`, through `post` if there is one."""
    held = getattr(_this_thread, "held", None)
    if held is None:
        _send(post, [callback])
    else:
        held.setdefault(post, []).append(callback)


def _send(post: Post | None, callbacks: list[Callback]) -> None:
    if post is None:
        _call_all(callbacks)
    else:
        with suppress(RuntimeError):  # The loop has closed.
            post(partial(_call_all, callbacks))


def _call_all(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        callback()
