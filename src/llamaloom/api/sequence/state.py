"""What a sequence owns, and its operations, written once for its sync and its async front."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from llamaloom.api.drivers.exclusive import Exclusive
from llamaloom.api.drivers.flow import Blocking, Flow
from llamaloom.api.options import EvaluateOptions, FeedOptions, check_keywords
from llamaloom.api.parsing import RequestConfig, read_job, read_request
from llamaloom.api.sequence.predictions import Prediction, Predictions
from llamaloom.engine.jobs.evaluation import Evaluation
from llamaloom.engine.jobs.job import Job, JobConfig
from llamaloom.engine.kv import statefile
from llamaloom.engine.kv.checkpoints import Checkpoints
from llamaloom.engine.kv.tape import Tape
from llamaloom.engine.worker import on_engine_thread
from llamaloom.errors import ClosedError, InputError, OverloadedError
from llamaloom.events import ShiftEvent
from llamaloom.host import checks
from llamaloom.host.promise import Promise
from llamaloom.runtime.runtime import Runtime
from llamaloom.vocabulary import Logits

_T = TypeVar("_T")


class SequenceState:
    """A tape, which only the engine's thread changes, and the defaults of the calls on it."""

    def __init__(self, runtime: Runtime, unopened: list[None], options: Mapping[str, Any]) -> None:
        self.runtime = runtime
        self.defaults = read_request(
            options, RequestConfig(job=JobConfig(key=runtime.key)), runtime
        )
        self.key = self.defaults.job.key
        self.tape = Tape(key=self.key, limits=_limits(options.get("checkpoints", True)))
        # A change to the tape that was posted, but that nobody has waited for.
        self.unsettled: Promise[None] | None = None
        self.operation = Exclusive(
            "The sequence is in the middle of another operation.",
            "Read its stream to the end or close it, or use a sequence for each thread.",
        ).held
        self._engine = runtime.engine
        self._pid = os.getpid()
        self._unopened = unopened
        try:
            unopened.pop()
        except IndexError:
            raise OverloadedError(
                f"All {runtime.sequences} of the context's sequences are in use.",
                remedy="Close one, or create the context with more sequences.",
            ) from None

    def feed(self, tokens: Iterable[int], options: Any) -> Flow[Logits | None]:
        """Append tokens and compute them."""
        return self._compute(tokens, check_keywords(options, FeedOptions))

    def logits(self, tokens: Iterable[int], options: Any) -> Flow[Logits]:
        """`feed`, and a copy of the logits after the last token held."""
        logits = yield from self._compute(tokens, check_keywords(options, FeedOptions), need=True)
        if logits is None:
            raise InputError(
                "The sequence is empty, so there are no logits.", remedy="Give at least a token."
            )
        return logits.copy()

    def evaluate(
        self, tokens: Iterable[int], outputs: Any, on_result: Any, options: Any
    ) -> Flow[dict[int, Prediction]]:
        """`feed`, and the predictions that `outputs` asks for."""
        given = check_keywords(options, EvaluateOptions)
        checks.function("on_result", on_result)
        vocabulary = self.runtime.vocabulary
        ids = vocabulary.checked(tokens)
        wanted = Predictions({} if outputs is None else outputs, len(ids), given, vocabulary)
        results: dict[int, Prediction] = {}

        def receive(prediction: Prediction) -> None:
            results[prediction.index] = prediction
            if on_result:
                on_result(prediction)

        yield from self._compute(ids, given, wanted, receive)
        return results

    def erase(self, ranges: Any, shift: bool) -> Flow[None]:
        """Remove ranges of tokens."""
        ranges = list(ranges) if isinstance(ranges, Iterable) else ranges
        return self._edit(self._engine.erase, ranges, shift=shift)

    def adapt(self, tokens: Iterable[int], shift: bool) -> Flow[int]:
        """Erase until the tape is a prefix of `tokens`."""
        return self._edit(self._engine.adapt, self.runtime.vocabulary.checked(tokens), shift=shift)

    def copy_to(self, twin: SequenceState) -> Flow[None]:
        """Give `twin` the same tokens and state."""
        return self._edit(self._engine.fork, twin.tape)

    def checkpoint(self) -> Flow[None]:
        """Keep a point to rewind to, if the memory needs one."""
        if not self.runtime.workspace.memory.rewinds:
            yield from self._compute((), {"lora": self.tape.key.adapters})
            yield from self._edit(self._engine.checkpoint)

    def save(self, path: object) -> Flow[None]:
        """Write a state file."""
        file = checks.path(path)
        tape = yield from self._edit(self._engine.export)
        yield Blocking(lambda: statefile.write(file, tape, self.runtime.identity(tape.key)))

    def load(self, path: object) -> Flow[None]:
        """Replace the contents with a state file's."""
        file = checks.path(path)
        with self.operation():
            saved = yield Blocking(lambda: statefile.read(file, self.runtime.identity(self.key)))
            yield self._engine.restore(self.tape, replace(saved, key=self.key))

    def abandon(self, job: Job[Any]) -> None:
        """Stop a job that nobody waits for any more. It is safe in a finalizer."""
        self.unsettled = self._engine.cancel(job) or self.unsettled

    def settle(self) -> Tape:
        """The tape, after waiting for `unsettled`, which takes one batch at most."""
        if self.unsettled and not on_engine_thread() and self._pid == os.getpid():
            self.unsettled.exception()
        return self.tape

    def settled(self) -> Flow[None]:
        """`settle`, for a flow."""
        if self.unsettled and not self.unsettled.done() and self._pid == os.getpid():
            with suppress(ClosedError):
                yield self.unsettled

    def release(self) -> None:
        """Let another sequence be opened in its stead. It is safe in a finalizer."""
        self.unsettled = self._engine.release(self.tape)
        self._unopened.append(None)

    def _edit(self, method: Callable[..., Promise[_T]], *args: Any, **keywords: Any) -> Flow[_T]:
        """Call one of the engine's methods on the tape."""
        with self.operation():
            result: _T = yield method(self.tape, *args, **keywords)
        return result

    def _compute(
        self,
        tokens: Iterable[int],
        options: Mapping[str, Any],
        predictions: Predictions | None = None,
        receive: Callable[[Prediction], object] | None = None,
        need: bool = False,
    ) -> Flow[Logits | None]:
        read = partial(read_job, options, self.defaults.job, self.runtime)
        with self.operation():
            job = Evaluation(
                self.runtime.workspace,
                self.runtime.vocabulary.checked(tokens),
                (yield Blocking(read)) if "lora" in options else read(),
                self.tape,
                indexes=predictions.wanted if predictions else (),
                read=predictions.read if predictions else None,
                need_logits=need,
            )
            try:
                self._engine.submit(job)
                while receive and job.mailbox.active:
                    yield job.mailbox.news()
                    while job.mailbox.items:
                        if not isinstance(item := job.mailbox.items.popleft(), ShiftEvent):
                            receive(item)
                logits: Logits | None = yield job.mailbox.outcome
            finally:
                self.abandon(job)
        return logits


def _limits(checkpoints: object) -> Checkpoints:
    if isinstance(checkpoints, bool):
        return Checkpoints() if checkpoints else Checkpoints(interval=None, max_count=0)
    if not isinstance(checkpoints, Checkpoints):
        raise InputError(
            f"checkpoints must be a Checkpoints(...) or False, not {checkpoints!r:.80}."
        )
    return checkpoints
