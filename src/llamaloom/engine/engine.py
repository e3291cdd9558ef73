"""The thread that owns a context. Other threads post commands, which run between batches."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from llamaloom.engine.batcher import Batcher
from llamaloom.engine.cpu.threads import await_work
from llamaloom.engine.dispatch import Dispatch, Gate
from llamaloom.engine.jobs.job import Job
from llamaloom.engine.worker import Worker
from llamaloom.errors import ClosedError, OverloadedError
from llamaloom.host.promise import Promise

_T = TypeVar("_T")
# What to run, and whom to tell if it fails or never runs.
_Command = tuple[Callable[[], object], Callable[[BaseException], object]]

_logger = logging.getLogger("llamaloom")


class Engine(Worker):
    """Every method may be called from any thread. None takes a lock, and only `join` waits."""

    def __init__(self, batcher: Batcher, capacity: int, dispatch: Dispatch = "immediate") -> None:
        self.batcher = batcher
        self._capacity = capacity
        self._gate = Gate(dispatch)
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        super().__init__("llamaloom-engine")

    def call(self, function: Callable[[], _T]) -> Promise[_T]:
        """Run `function` on the engine's thread."""
        promise: Promise[_T] = Promise()
        self._post(lambda: promise.settle(function()), promise.fail)
        return promise

    def submit(self, job: Job[Any], prepare: Callable[[], object] | None = None) -> None:
        """Queue a job. `prepare` runs first, on the engine's thread."""
        unfinished = self.batcher.unfinished
        unfinished[job] = None
        if len(unfinished) > self._capacity and job in list(unfinished)[self._capacity :]:
            del unfinished[job]
            raise OverloadedError(
                f"{self._capacity:,} requests are running or queued, which is the limit. "
                "Try again later, raise max_queue, or use map, which paces itself."
            )

        def add() -> None:
            try:
                if prepare:
                    prepare()
            except BaseException:
                del unfinished[job]
                raise
            self.batcher.add(job)

        self._post(add, job.mailbox.fail)

    def apply(self, job: Job[Any], action: Callable[[], object]) -> Promise[None]:
        """Run one of the job's methods, unless it has ended."""
        return self.call(lambda: self.batcher.apply(job, action))

    def cancel(self, job: Job[Any]) -> Promise[None]:
        """Stop a job before the next batch."""
        return self.apply(job, lambda: job.fail(ClosedError("The request was cancelled.")))

    def wake(self) -> None:
        self._post(lambda: None, _ignore)

    def dispatch(self) -> None:
        """Let batches go that are being held back."""
        self._post(self._gate.open, _ignore)

    def _post(self, run: Callable[[], object], fail: Callable[[BaseException], object]) -> None:
        if not self.stopped:
            self._commands.put((run, fail))
        if self.stopped:
            fail(ClosedError("The context is closed."))

    def _serve(self) -> None:
        reason = "The context is closed."
        try:
            wait = 0.0
            while not self._closing:
                self._take_commands(wait)
                start = time.perf_counter()
                wait = 0.0 if self._closing else self._work()
                self.batcher.setting.stats.busy_seconds += time.perf_counter() - start
        except BaseException as error:
            _logger.exception("The engine failed and has stopped.")
            reason = f"The engine failed and has stopped: {error!r}."
        finally:
            self._shut_down(reason)

    def _work(self) -> float:
        """Run a batch if one is due. Returns how long to wait for commands."""
        batcher = self.batcher
        ready, now = batcher.ready(), time.monotonic()
        if not ready:
            self._gate.idle()
            wait = math.inf
        else:
            try:
                wait = self._gate.delay(ready, batcher.admission.running, now)
            except BaseException as error:
                failure = error
                batcher.fail(ready, lambda: failure)
                return 0.0
        if wait <= 0:
            batcher.step(ready)
            return 0.0
        batcher.decoder.rest()
        return min(wait, batcher.deadline - now)

    def _take_commands(self, wait: float) -> None:
        # Commands that arrive meanwhile wait for the next round, so a flood cannot stop batches.
        if wait > 0:
            self._take_command(wait)
        for _ in range(self._commands.qsize()):
            self._take_command(0)

    def _take_command(self, wait: float) -> None:
        try:
            run, fail = await_work(self._commands, wait)
        except Empty:
            return
        try:
            run()
        except BaseException as error:
            fail(error)

    def _shut_down(self, reason: str) -> None:
        batcher = self.batcher
        try:
            batcher.fail(batcher.jobs, lambda: ClosedError(reason))
            batcher.cache.clear()
        finally:
            batcher.decoder.rest()
            batcher.setting.memory.backend.close()
            if batcher.speculator.model:
                batcher.speculator.model.memory.backend.close()
            self.stopped = True
            while not self._commands.empty():
                self._commands.get()[1](ClosedError("The context is closed."))


def _ignore(_: BaseException) -> None:
    pass
