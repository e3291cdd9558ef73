"""Keeps an engine fed from a long input, and hands results back in the input's order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from llamaloom.api.drivers.flow import Emit, Flow, StreamFlow
from llamaloom.engine.engine import Engine
from llamaloom.engine.jobs.job import Job
from llamaloom.engine.jobs.mailbox import Mailbox
from llamaloom.errors import OverloadedError
from llamaloom.runtime.runtime import Runtime

_T = TypeVar("_T")
# For each sequence: jobs in the engine, and results that may wait behind a slow one.
_IN_FLIGHT = 2
_BUFFERED = 32


@dataclass(frozen=True)
class Task(Generic[_T]):
    """`finish` makes the item, once `job` has ended."""

    finish: Callable[[], _T]
    job: Job[Any] | None = None


def in_order(runtime: Runtime, take: Callable[[], Flow[Task[_T] | None]]) -> StreamFlow[_T, None]:
    """Run the tasks that `take` gives until it gives None.

    If `take` raises, the tasks before it still deliver first.
    """
    queue: deque[Task[_T]] = deque()
    flying = _Flying(runtime.engine)
    more, failure = True, None
    try:
        while queue or more:
            load = max(flying.count() / _IN_FLIGHT, len(queue) / _BUFFERED)
            if queue and (queue[0].job is None or queue[0].job.mailbox.outcome.done()):
                yield Emit(queue.popleft().finish())
            elif more and load < runtime.sequences:
                try:
                    task = yield from take()
                except Exception as error:
                    task, failure = None, error
                if more := task is not None:
                    assert task
                    queue.append(task)
                    yield from flying.submit(task)
            else:
                yield flying.endings.news()
    finally:
        for task in queue:
            if task.job:
                runtime.engine.cancel(task.job)
    if failure:
        raise failure


class _Flying:
    """Our jobs that are in the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.endings: Mailbox[Job[Any], None] = Mailbox()
        self._jobs: set[Job[Any]] = set()

    def count(self) -> int:
        while self.endings.items:
            self._jobs.discard(self.endings.items.popleft())
        return len(self._jobs)

    def submit(self, task: Task[Any]) -> Flow[None]:
        """Queue the task's job, waiting for one of our own to end if the queue is full."""
        while (job := task.job) and job not in self._jobs:
            others = self.count()
            try:
                self._engine.submit(job)
            except OverloadedError as error:
                if others:
                    yield self.endings.news()
                    continue
                job.mailbox.fail(error)
            self._jobs.add(job)
            job.mailbox.outcome.when_done(partial(self.endings.put, job))
