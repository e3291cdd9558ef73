"""Runs native batches on a share of the process's threads, and times them."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence

from llamaloom.engine.backend import Backend
from llamaloom.engine.cpu.threads import Claim
from llamaloom.engine.cpu.tuner import ThreadTuner
from llamaloom.native.batch import Span
from llamaloom.stats import Stats
from llamaloom.vocabulary import Logits

# A thread that shares its core is put aside about 250 times a second; an idle machine
# was seen to reach 100.
_CONTENDED_SWITCHES_PER_SECOND = 160


def _nothing() -> None:
    """No work for the meantime."""


class Decoder:
    """Uses fewer threads than it is granted while that is faster."""

    def __init__(self, claim: Claim, stats: Stats) -> None:
        self._claim = claim
        self._stats = stats
        self._tuner = ThreadTuner()
        # The usual time to launch a step that has the rows of the last one, and one that has not.
        self._launches = {True: math.inf, False: math.inf}
        self._launched_in = 0.0
        self._rows = 0

    @property
    def reshape_seconds(self) -> float:
        """What a GPU loses when a step's shape changes, so that its graph is built anew."""
        lost = self._launches[False] - self._launches[True]
        return lost if 0 < lost < math.inf else 0.0

    def decode(self, backend: Backend, spans: Sequence[Span]) -> tuple[Logits | None, float]:
        """The logits, or None if the pool had no room, and the seconds that it took."""
        with self._claim.batch() as granted:
            self._use_threads(backend, granted, 0)
            return self._timed(backend, spans, _nothing)

    def step(
        self,
        backend: Backend,
        spans: Sequence[Span],
        meanwhile: Callable[[], object],
        follow: Callable[[Logits, float], Sequence[Span] | None] | None = None,
    ) -> tuple[Logits | None, float]:
        """`decode`, for the step's own batch, whose time tunes the threads.

        `meanwhile` runs while the device computes, or first where that takes this thread. `follow`
        may answer a batch's result with a further batch of as many rows.
        """
        if not backend.overlaps:
            meanwhile()
        count, keep = sum(len(span.tokens) for span in spans), False

        def beside() -> None:
            nonlocal keep
            if count <= backend.outputs:
                steady = count == self._rows
                # Noise only ever adds time, so the figure falls at once and rises slowly.
                self._launches[steady] = min(self._launched_in, 1.1 * self._launches[steady])
            self._rows, keep = count, self._claim.may_keep(granted)
            meanwhile()

        with self._claim.batch() as granted:
            self._use_threads(backend, granted, count)
            switches, start = _preemptions(), time.perf_counter()
            rows, seconds = self._timed(backend, spans, beside)
            while rows is not None and keep and follow and (further := follow(rows, seconds)):
                rows, seconds = self._timed(backend, further, beside)
        if rows is not None:
            usual = _CONTENDED_SWITCHES_PER_SECOND * (time.perf_counter() - start)
            self._tuner.observe(count, seconds, _preemptions() - switches > usual)
        return rows, seconds

    def rest(self) -> None:
        """Give up the share of threads."""
        self._stats.threads = 0
        self._claim.rest()

    def _use_threads(self, backend: Backend, granted: int, rows: int) -> None:
        self._stats.threads = self._tuner.threads(granted, self._claim.minimum, rows)
        backend.set_threads(self._stats.threads)

    def _timed(
        self, backend: Backend, spans: Sequence[Span], beside: Callable[[], object]
    ) -> tuple[Logits | None, float]:
        start, rows = time.perf_counter(), None
        if backend.launch(spans):
            self._launched_in = time.perf_counter() - start
            try:
                if backend.overlaps:
                    beside()
            finally:
                rows = backend.collect()
        seconds = time.perf_counter() - start
        self._stats.decode_seconds += seconds
        return rows, seconds


if sys.platform == "win32":

    def _preemptions() -> int:
        return 0

else:
    import resource

    def _preemptions() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
