"""Runs grammar work on a few threads of its own, with a deep stack and a time limit.

A compile is one call of llguidance. A build makes one whole grammar for a server's request, and
waits for as many compiles as that takes. At most `MAX_COMPILES` of each kind work at once.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty
from typing import Any, TypeVar

from llamaloom.engine.worker import on_engine_thread
from llamaloom.errors import GrammarError, InsufficientMemoryError, OverloadedError
from llamaloom.grammar.limits import COMPILE_SECONDS, LARGE_SOURCE, MAX_COMPILES
from llamaloom.grammar.trial import SLOW_SECONDS, give_way
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.promise import Promise
from llamaloom.native.stack import start_with_stack

T = TypeVar("T")

# llguidance recurses once for each rule or property, and an overflow ends the process.
# Windows allows a stack of less than 256 MiB.
STACK_BYTES = 255 << 20

# A build runs only Python, and many may wait at once.
_BUILD_STACK_BYTES = 16 << 20

# How often a build looks whether a request still waits for it.
_POLL_SECONDS = 0.1


@dataclass(eq=False)
class Task:
    """A compile or a build."""

    key: Hashable
    work: Callable[[], Any]
    size: int
    is_build: bool
    deadline: float = field(default_factory=lambda: time.monotonic() + COMPILE_SECONDS)
    result: Promise[Any] = field(default_factory=Promise)
    # Set only while it runs.
    thread: threading.Thread | None = None
    started: float | None = None
    # How many want its result. At 0 it is dropped, or stopped as soon as it can be.
    waiters: int = 0
    # A build keeps its failed compiles, so that it waits only once for one that is too slow.
    failures: ExitStack = field(default_factory=ExitStack)
    # The slow compile that a build waits for. Meanwhile another build may take its turn.
    awaited: Task | None = None

    def timed_out(self, seconds: float) -> Exception:
        """The error for one who has waited `seconds` in vain."""
        if (self.awaited or self).started:
            return GrammarError(
                f"The grammar did not compile within {seconds:g} seconds. Make it simpler."
            )
        return OverloadedError(
            f"Other grammars kept the compiler busy for {seconds:g} seconds. The limit is "
            f"{MAX_COMPILES} at once, and half as many of over {LARGE_SOURCE:,} characters.",
            remedy="Try again shortly.",
        )


_tasks: dict[Hashable, Task] = {}
_lock = threading.Lock()
_this_thread = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tasks.clear)


@contextmanager
def building(key: Hashable, work: Callable[[], Any], size: int) -> Iterator[Task]:
    """Queue a build, or join the one that has `key`. It stops once everyone has left the block."""
    with _joined(Task(key, work, size, is_build=True)) as task:
        yield task


def in_build() -> bool:
    """Whether this is the thread of a build."""
    return _own_build() is not None


def compile_once(key: Hashable, work: Callable[[], T], size: int = 0, *, urgent: bool = False) -> T:
    """The result of `work` on `size` characters, shared by all who ask with `key` meanwhile.

    Native work cannot be stopped. So only `MAX_COMPILES` run at once, and retries share one.
    `urgent` work starts at once: it has compiled before, and a running request waits for it.
    """
    build = _own_build()
    with ExitStack() as stack:
        task = stack.enter_context(_joined(Task(key, work, size, is_build=False), urgent))
        try:
            value: T = _wait(task, build)
        except GrammarError:
            if build:
                build.failures.push(stack.pop_all())
            raise
        finally:
            if build:
                build.awaited = None
        return value


def check_wanted() -> None:
    """On a task's thread, raise if nobody waits for the task, or if a compile's time is up."""
    if task := getattr(_this_thread, "task", None):
        if not task.is_build and time.monotonic() > task.deadline:
            raise task.timed_out(COMPILE_SECONDS)
        if not task.waiters:
            raise OverloadedError("The grammar's check was stopped.", remedy="Try again.")


def _own_build() -> Task | None:
    task: Task | None = getattr(_this_thread, "task", None)
    return task if task and task.is_build else None


@contextmanager
def _joined(new: Task, urgent: bool = False) -> Iterator[Task]:
    task = None
    try:
        with held_interrupts(), _lock:
            task = _tasks.get(new.key)
            # Urgent work replaces an earlier result, which a build may still be keeping.
            if task is None or (urgent and task.started and not task.thread):
                task = _tasks[new.key] = new
            task.waiters += 1
            if (urgent or on_engine_thread()) and not task.started:
                _start(task)
            _start_waiting(task.is_build)
        yield task
    finally:
        if task:
            with held_interrupts(), _lock:
                task.waiters -= 1
                _drop_if_unused(task)


def _wait(task: Task, build: Task | None) -> Any:
    while True:
        with suppress(Empty):
            task.result.exception(max(0, min(_POLL_SECONDS, task.deadline - time.monotonic())))
            break
        now = time.monotonic()
        for other in list(_tasks.values()):
            slow = not other.is_build and other.started and now > other.started + SLOW_SECONDS
            if slow and (thread := other.thread):
                give_way(thread)
        if now >= task.deadline:
            raise task.timed_out(COMPILE_SECONDS)
        if build:
            check_wanted()
            with _lock:
                build.awaited = task
                _start_waiting(is_build=True)
    return task.result.result()


def _drop_if_unused(task: Task) -> None:
    if not (task.waiters or task.thread) and _tasks.get(task.key) is task:
        del _tasks[task.key]


def _start_waiting(is_build: bool) -> None:
    """Smallest first. Large ones get half of the threads, so they cannot keep small ones out."""
    alike = [task for task in _tasks.values() if task.is_build == is_build]
    for task in sorted((task for task in alike if not task.started), key=lambda task: task.size):
        running = [one.size > LARGE_SOURCE for one in alike if one.thread and not one.awaited]
        crowded = task.size > LARGE_SOURCE and sum(running) >= MAX_COMPILES // 2
        if crowded or len(running) >= MAX_COMPILES:
            return
        _start(task)


def _start(task: Task) -> None:
    def run() -> Any:
        _this_thread.task = task
        try:
            with task.failures:
                return task.work()
        finally:
            with _lock:
                task.thread = None
                _drop_if_unused(task)
                _start_waiting(task.is_build)

    task.started = time.monotonic()
    name = "llamaloom-build" if task.is_build else "llamaloom-grammar"
    task.thread = threading.Thread(target=task.result.fulfil, args=[run], name=name, daemon=True)
    try:
        start_with_stack(task.thread, _BUILD_STACK_BYTES if task.is_build else STACK_BYTES)
    except (RuntimeError, ValueError):
        task.thread = None
        task.result.fail(
            InsufficientMemoryError(
                f"Compiling a grammar needs a thread with a stack of {STACK_BYTES >> 20} MiB, "
                "which the system refused. Raise the limit on address space or on threads."
            )
        )
