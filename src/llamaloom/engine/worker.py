"""The thread behind the engine or the encoder engine, from its start to the process's end."""

from __future__ import annotations

import atexit
import os
import threading

from llamaloom.errors import StateError
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.promise import Promise

_running: set[Worker] = set()
_this_thread = threading.local()


class Worker:
    """Runs `_serve` on a thread of its own. Any thread may call it, and only `join` waits."""

    def __init__(self, name: str) -> None:
        # Set once the thread takes no more work, because it was closed or because it failed.
        self.stopped = False
        self._closing = False
        self._ended: Promise[None] = Promise()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        with held_interrupts():
            self._thread.start()
            _running.add(self)

    def wake(self) -> None:
        """Have the thread look at its work again."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop after the batch in flight, fail all other work, and free the native memory."""
        self._closing = True
        self.wake()

    def join(self) -> None:
        """Wait for `close` to take effect, unless this is an engine's own thread."""
        if not on_engine_thread():
            self._ended.result()
            # Joining takes a lock that every new thread of the process needs.
            with held_interrupts():
                self._thread.join()

    def _serve(self) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        _this_thread.is_engine = True
        try:
            self._serve()
        finally:
            _running.discard(self)
            self._ended.settle()


def on_engine_thread() -> bool:
    """Whether this is an engine's thread, and so inside a predictor, policy or callback."""
    return getattr(_this_thread, "is_engine", False)


def check_may_block() -> None:
    """Refuse a call that would wait for the very thread that makes it."""
    if on_engine_thread():
        raise StateError(
            "A blocking call was made from a predictor, policy or sampling function. These run on "
            "the engine's thread, which cannot wait for itself.",
            remedy="Make the call from your own thread.",
        )


@atexit.register
def _stop_all() -> None:
    """A daemon thread in native code would crash the interpreter's end."""
    workers = list(_running)
    for worker in workers:
        worker.close()
    for worker in workers:
        worker.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
