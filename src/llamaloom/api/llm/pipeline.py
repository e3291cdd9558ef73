"""Keeps an engine fed from a long input, and hands results back in the input's order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from llamaloom.api.drivers.flow import Emit, Flow, StreamFlow
from llamaloom.api.runtime import Runtime
from llamaloom.engine.jobs.job import Job
from llamaloom.engine.jobs.mailbox import Mailbox
from llamaloom.errors import OverloadedError

_T = TypeVar("_T")
# For each sequence: jobs in the engine, and results that may wait behind a slow one.
_IN_FLIGHT = 2
_BUFFERED = 32


@dataclass(frozen=True)
class Task(Generic[_T]):
    """`finish` makes the item, once `job` has ended. `submit` queues the job, if there is one."""

    finish: Callable[[], _T]
    job: Job[Any] | None = None
    submit: Callable[[], object] = lambda: None


def in_order(runtime: Runtime, take: Callable[[], Flow[Task[_T] | None]]) -> StreamFlow[_T, None]:
    """Run the tasks that `take` gives until it gives None.

    If `take` raises, the tasks before it still deliver first.
    """
    queue: deque[Task[_T]] = deque()
    endings: Mailbox[object, None] = Mailbox()
    flying, more, failure = 0, True, None
    try:
        while queue or more:
            while endings.items:
                endings.items.popleft()
                flying -= 1
            if queue and (queue[0].job is None or queue[0].job.mailbox.outcome.done()):
                yield Emit(queue.popleft().finish())
            elif more and max(flying / _IN_FLIGHT, len(queue) / _BUFFERED) < runtime.sequences:
                try:
                    task = yield from take()
                except Exception as error:
                    task, failure = None, error
                if more := task is not None:
                    assert task
                    queue.append(task)
                    flying += yield from _submit(task, endings, flying)
            else:
                yield endings.news()
    finally:
        for task in queue:
            if task.job:
                runtime.abandon(task.job)
    if failure:
        raise failure


def _submit(task: Task[Any], endings: Mailbox[object, None], flying: int) -> Flow[int]:
    """Queue the task's job, waiting for one of our own to end if the queue is full."""
    if task.job is None:
        return 0
    ended = 0
    while True:
        try:
            task.submit()
            break
        except OverloadedError as error:
            if ended == flying:
                task.job.mailbox.fail(error)
                break
        yield endings.news()
        endings.items.popleft()
        ended += 1
    task.job.mailbox.outcome.add_done_callback(lambda _: endings.put(None))
    return 1 - ended
