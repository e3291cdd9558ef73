"""Runs llguidance's compiler on a few threads of its own, with a deep stack and a time limit."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty
from typing import Any, TypeVar

from llamaloom.engine.worker import on_engine_thread
from llamaloom.errors import GrammarError, InsufficientMemoryError, OverloadedError
from llamaloom.grammar.limits import COMPILE_SECONDS, LARGE_SOURCE, MAX_COMPILES
from llamaloom.grammar.trial import SLOW_SECONDS, give_way
from llamaloom.host.callers import Caller, NotYet, current_caller, stop_if_left
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.promise import Promise
from llamaloom.native.stack import start_with_stack

T = TypeVar("T")

# llguidance recurses once for each rule or property, and an overflow ends the process.
# Windows allows a stack of less than 256 MiB.
STACK_BYTES = 255 << 20
# A server's thread waits this long for a compile, and is then freed with `NotYet`.
_QUICK_SECONDS = 0.05


@dataclass(eq=False)
class _Task:
    key: Hashable
    work: Callable[[], Any]
    size: int
    deadline: float
    result: Promise[Any] = field(default_factory=Promise)
    thread: threading.Thread | None = None
    started: float = 0.0
    # None stands for a caller outside the server, which never disconnects.
    callers: set[Caller | None] = field(default_factory=set)


_tasks: dict[Hashable, _Task] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tasks.clear)


def compile_once(key: Hashable, work: Callable[[], T], size: int = 0, *, urgent: bool = False) -> T:
    """The result of `work` on `size` characters, shared by all who ask with `key` meanwhile.

    Native work cannot be stopped. So only `MAX_COMPILES` run at once, and retries share one.
    `urgent` work starts at once: it has compiled before, and a running request waits for it.
    """
    stop_if_left()
    caller = current_caller()
    task: _Task | None = caller.awaited.get(key) if caller else None
    if task is None:
        with held_interrupts(), _lock:
            _drop_unwanted()
            if (task := _tasks.get(key)) is None:
                task = _tasks[key] = _Task(key, work, size, time.monotonic() + COMPILE_SECONDS)
            task.callers.add(caller)
            if (urgent or on_engine_thread()) and not task.thread:
                _start(task)
            _start_waiting()
    while not _ends_within(task, _QUICK_SECONDS if caller else SLOW_SECONDS):
        now = time.monotonic()
        for other in list(_tasks.values()):
            if other.thread and now > other.started + SLOW_SECONDS:
                give_way(other.thread)
        if now >= task.deadline:
            raise _too_slow() if task.thread else _too_many()
        if caller:
            caller.awaited[key] = task
            young = task.thread and now <= task.started + SLOW_SECONDS
            raise NotYet(task.result, SLOW_SECONDS if young else task.deadline - now)
    value: T = task.result.result()
    return value


def check_wanted(key: Hashable) -> None:
    """Raise if the task's time is up or its clients have gone. A check in a child polls this."""
    with _lock:
        if time.monotonic() > _tasks[key].deadline:
            raise _too_slow()
        if _is_abandoned(_tasks[key]):
            raise OverloadedError("The grammar's check was stopped.", remedy="Try again.")


def _is_abandoned(task: _Task) -> bool:
    return all(caller and caller.left for caller in task.callers)


def _ends_within(task: _Task, seconds: float) -> bool:
    with suppress(Empty):
        task.result.exception(max(0, min(seconds, task.deadline - time.monotonic())))
    return task.result.done()


def _drop_unwanted() -> None:
    for task in [task for task in _tasks.values() if not task.thread]:
        if time.monotonic() > task.deadline or _is_abandoned(task):
            del _tasks[task.key]
            task.result.fail(_too_many())


def _start_waiting() -> None:
    """Smallest first. Large ones get half of the threads, so they cannot keep small ones out."""
    waiting = [task for task in _tasks.values() if not task.thread]
    for task in sorted(waiting, key=lambda task: task.size):
        running = [other.size > LARGE_SOURCE for other in _tasks.values() if other.thread]
        crowded = task.size > LARGE_SOURCE and sum(running) >= MAX_COMPILES // 2
        if crowded or len(running) >= MAX_COMPILES:
            return
        _start(task)


def _start(task: _Task) -> None:
    def run() -> Any:
        try:
            return task.work()
        finally:
            with _lock:
                del _tasks[task.key]
                task.callers.clear()
                _drop_unwanted()
                _start_waiting()

    task.started = time.monotonic()
    task.thread = threading.Thread(
        target=task.result.fulfil, args=[run], name="llamaloom-grammar", daemon=True
    )
    try:
        start_with_stack(task.thread, STACK_BYTES)
    except (RuntimeError, ValueError):
        del _tasks[task.key]
        task.result.fail(
            InsufficientMemoryError(
                f"Compiling a grammar needs a thread with a stack of {STACK_BYTES >> 20} MiB, "
                "which the system refused. Raise the limit on address space or on threads."
            )
        )


def _too_slow() -> GrammarError:
    return GrammarError(
        f"The grammar did not compile within {COMPILE_SECONDS:g} seconds. Make it simpler."
    )


def _too_many() -> OverloadedError:
    return OverloadedError(
        f"Other grammars kept the compiler busy for {COMPILE_SECONDS:g} seconds. The limit is "
        f"{MAX_COMPILES} at once, and half as many of over {LARGE_SOURCE:,} characters.",
        remedy="Try again shortly.",
    )
