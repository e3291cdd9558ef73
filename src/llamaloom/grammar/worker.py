"""Runs llguidance's compiler on a thread of its own, with a deep stack and a time limit."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from queue import Empty
from typing import Any, TypeVar

from llamaloom.errors import GrammarError, InsufficientMemoryError
from llamaloom.grammar.limits import COMPILE_SECONDS
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.promise import Promise
from llamaloom.native.stack import start_with_stack

T = TypeVar("T")

# llguidance recurses once for each rule or property, and an overflow ends the process.
_STACK_BYTES = 256 << 20

_running: dict[Hashable, tuple[Promise[Any], float]] = {}
_lock = threading.Lock()


def compile_once(key: Hashable, work: Callable[[], T]) -> T:
    """The result of `work`, shared by all who ask with the same `key` while it runs.

    Native work cannot be stopped. Sharing it keeps retries from piling up threads.
    """
    with held_interrupts(), _lock:
        if key not in _running:
            _running[key] = _start(key, work), time.monotonic()
        result, started = _running[key]
    try:
        value: T = result.result(max(0, started + COMPILE_SECONDS - time.monotonic()))
    except Empty:
        raise GrammarError(
            f"The grammar did not compile within {COMPILE_SECONDS:g} seconds. Make it simpler."
        ) from None
    return value


def _start(key: Hashable, work: Callable[[], T]) -> Promise[T]:
    result: Promise[T] = Promise()

    def run() -> T:
        try:
            return work()
        finally:
            with _lock:
                del _running[key]

    thread = threading.Thread(
        target=result.fulfil, args=[run], name="llamaloom-grammar", daemon=True
    )
    try:
        start_with_stack(thread, _STACK_BYTES)
    except RuntimeError as error:
        raise InsufficientMemoryError(
            f"Compiling a grammar needs a thread with a stack of {_STACK_BYTES >> 20} MiB, "
            "which the system refused. Raise the limit on address space or on threads."
        ) from error
    return result
