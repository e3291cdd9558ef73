"""Runs batches on a share of the process's CPU threads, and times them."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from llamaloom.engine.backend import Backend
from llamaloom.engine.cpu.threads import Claim
from llamaloom.engine.cpu.tuner import ThreadTuner
from llamaloom.native.batch import Span
from llamaloom.stats import Stats
from llamaloom.vocabulary import Logits

# A thread that shares its core is preempted about 250 times a second; an idle machine
# was seen to reach 100.
_CONTENDED_SWITCHES_PER_SECOND = 160


class ModelRunner:
    """A batch is `launch`, then `collect`. It uses fewer threads than granted if that is faster."""

    def __init__(self, claim: Claim, stats: Stats) -> None:
        self._claim = claim
        self._stats = stats
        self._tuner = ThreadTuner()
        # The threads that are borrowed, since when, and the process's preemptions until then.
        self._threads = 0
        self._borrowed_at = (0.0, 0)
        # The latest batch. `_in_flight` is its backend until it has finished.
        self._in_flight: Backend | None = None
        self._rows = 0
        self._launched_at = self._seconds = 0.0
        self._logits: Logits | None = None
        self._error: BaseException | None = None
        # The usual time to launch a batch, by whether it has as many rows as the one before.
        self._launch_seconds = {True: math.inf, False: math.inf}

    @property
    def reshape_seconds(self) -> float:
        """What a GPU loses when a batch's shape changes, so that its graph is built anew."""
        lost = self._launch_seconds[False] - self._launch_seconds[True]
        return lost if 0 < lost < math.inf else 0.0

    def launch(self, backend: Backend, spans: Sequence[Span]) -> None:
        """Start a batch. On a CPU this also finishes it. An error is kept for `collect`."""
        self._logits = self._error = None
        try:
            if not self._threads:
                self._borrow(backend, sum(len(span.tokens) for span in spans))
            self._launched_at = time.perf_counter()
            self._in_flight = backend if backend.launch(spans) else None
            self._note_launch(backend, sum(len(span.tokens) for span in spans))
            if not backend.overlaps:
                self._wait()
                self.release()
        except BaseException as error:
            self._error = error

    def may_keep_threads(self) -> bool:
        """Whether another batch may follow on the same threads: no other context needs them."""
        return bool(self._threads) and self._claim.may_keep(self._threads)

    def collect(self, *, keep_threads: bool = False) -> tuple[Logits | None, float]:
        """The batch's logits, or None if the KV cache had no room, and the seconds that it took."""
        if error := self._error:
            self._error = None
            raise error
        self._wait()
        logits = self._logits
        if not keep_threads:
            self.release()
        return logits, self._seconds

    def release(self) -> None:
        """Give back the threads, if any are borrowed. A batch still in flight is abandoned."""
        if not self._threads:
            return
        if self._in_flight:
            # Its jobs are already failing with an earlier error.
            with suppress(Exception):
                self._wait()
        self._claim.give_back(self._threads)
        self._threads = 0
        if self._logits is not None:
            since, preemptions = self._borrowed_at
            usual = _CONTENDED_SWITCHES_PER_SECOND * (time.perf_counter() - since)
            self._tuner.observe(self._rows, self._seconds, _preemptions() - preemptions > usual)

    def run_draft(self, backend: Backend, spans: Sequence[Span]) -> tuple[Logits | None, float]:
        """`launch` and `collect` for a draft model, whose times must not tune the threads."""
        with self._claim.batch() as granted:
            self._set_threads(backend, granted, 0)
            start = time.perf_counter()
            logits = backend.collect() if backend.launch(spans) else None
        seconds = time.perf_counter() - start
        self._stats.decode_seconds += seconds
        return logits, seconds

    def rest(self) -> None:
        """Leave this context's share of the threads to the others, until its next batch."""
        self._stats.threads = 0
        self._claim.rest()

    def _borrow(self, backend: Backend, rows: int) -> None:
        self._threads = self._claim.borrow()
        self._set_threads(backend, self._threads, rows)
        self._borrowed_at = time.perf_counter(), _preemptions()

    def _set_threads(self, backend: Backend, granted: int, rows: int) -> None:
        self._stats.threads = self._tuner.threads(granted, self._claim.minimum, rows)
        backend.set_threads(self._stats.threads)

    def _note_launch(self, backend: Backend, rows: int) -> None:
        if self._in_flight and backend.overlaps and rows <= backend.outputs:
            same, seconds = rows == self._rows, time.perf_counter() - self._launched_at
            # Noise only ever adds time, so the figure falls at once and rises slowly.
            self._launch_seconds[same] = min(seconds, 1.1 * self._launch_seconds[same])
        self._rows = rows

    def _wait(self) -> None:
        if backend := self._in_flight:
            self._in_flight = None
            self._logits = backend.collect()
            self._seconds = time.perf_counter() - self._launched_at
            self._stats.decode_seconds += self._seconds


if sys.platform == "win32":

    def _preemptions() -> int:
        return 0

else:
    import resource

    def _preemptions() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
