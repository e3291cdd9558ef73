"""What a sequence owns, and the rule that it runs one operation at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from typing_extensions import TypedDict

from llamaloom import checks
from llamaloom.api.drivers.exclusive import Exclusive
from llamaloom.api.drivers.flow import Blocking, Flow
from llamaloom.api.drivers.resource import OnClose
from llamaloom.api.options import Overflow, Speculate, check_keywords, read_speculate
from llamaloom.api.runtime import Runtime
from llamaloom.engine.jobs.job import Job, Terms
from llamaloom.engine.kv.checkpoints import Checkpoints
from llamaloom.engine.kv.tape import Tape
from llamaloom.engine.worker import on_engine_thread
from llamaloom.errors import ClosedError, InputError, OverloadedError
from llamaloom.host.promise import Promise
from llamaloom.runtime.adapters import Lora

_T = TypeVar("_T")


class SequenceOptions(TypedDict, total=False):
    """The options of a sequence. The first four are the defaults of its calls."""

    speculate: Speculate | None
    overflow: Overflow | None
    priority: int | None
    lora: Lora | None
    checkpoints: Checkpoints | bool | None
    on_close: OnClose | None


class SequenceState:
    """A tape and its place in the context. Only the engine's thread changes the tape."""

    def __init__(self, runtime: Runtime, vacancies: list[None], options: Mapping[str, Any]) -> None:
        self.runtime = runtime
        self.defaults = {"speculate": False, **check_keywords(options, SequenceOptions)}
        checks.function("on_close", self.defaults.pop("on_close", None))
        read_speculate(self.defaults["speculate"])
        self.key = runtime.terms(self.defaults).key
        self.tape = Tape(key=self.key, limits=_limits(self.defaults.get("checkpoints", True)))
        self.closed = False
        # A change to the tape that was posted, but that nobody has waited for.
        self.unsettled: Promise[None] | None = None
        self._pid = os.getpid()
        self._vacancies = vacancies
        self.operation = Exclusive(
            "The sequence is in the middle of another operation.",
            "Read its stream to the end or close it, or use a sequence for each thread.",
        ).held
        try:
            vacancies.pop()
        except IndexError:
            raise OverloadedError(
                f"All {runtime.sequences} of the context's sequences are in use. "
                "Close one, or create the context with more sequences."
            ) from None

    def terms(self, options: Mapping[str, Any]) -> Flow[Terms]:
        """A call's terms, over the sequence's defaults."""
        merged = {**self.defaults, "lora": self.key.adapters, **options}
        if "lora" not in options:
            return self.runtime.terms(merged)
        terms: Terms = yield Blocking(lambda: self.runtime.terms(merged))
        return terms

    def call(self, function: Callable[[], _T]) -> Flow[_T]:
        """Run `function` on the engine's thread."""

        def unless_closed() -> _T:
            self.check_open()
            return function()

        result: _T = yield self.runtime.engine.call(unless_closed)
        return result

    def check_open(self) -> None:
        """Refuse work that was posted while another thread closed the sequence."""
        if self.closed:
            raise ClosedError("The sequence is closed.")

    def abandon(self, job: Job[Any]) -> None:
        """Stop a job that nobody waits for any more. It is safe in a finalizer."""
        if not job.mailbox.outcome.done():
            self.unsettled = self.runtime.engine.cancel(job)

    def settle(self) -> None:
        """Wait for `unsettled`, which takes one batch at most."""
        if self.unsettled and not on_engine_thread() and self._pid == os.getpid():
            self.unsettled.exception()

    def settled(self) -> Flow[None]:
        """`settle`, for a flow."""
        if self.unsettled and not self.unsettled.done() and self._pid == os.getpid():
            with suppress(ClosedError):
                yield self.unsettled

    def release(self) -> None:
        """Give up the place. It is safe in a finalizer."""
        batcher, tape = self.runtime.batcher, self.tape

        def free() -> None:
            jobs = [job for job in batcher.jobs if job.tape is tape]
            batcher.fail(jobs, lambda: ClosedError("The sequence is closed."))
            batcher.setting.memory.release(tape)
            batcher.report()

        self.closed = True
        self.unsettled = self.runtime.engine.call(free)
        self._vacancies.append(None)


def _limits(checkpoints: object) -> Checkpoints:
    if isinstance(checkpoints, bool):
        return Checkpoints() if checkpoints else Checkpoints(interval=None, max_count=0)
    if not isinstance(checkpoints, Checkpoints):
        raise InputError(
            f"checkpoints must be a Checkpoints(...) or False, not {checkpoints!r:.80}."
        )
    return checkpoints
