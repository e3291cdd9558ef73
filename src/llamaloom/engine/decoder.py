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

    def decode(
        self,
        backend: Backend,
        spans: Sequence[Span],
        step_rows: int = 0,
        meanwhile: Callable[[], object] = _nothing,
    ) -> tuple[Logits | None, float]:
        """The logits, or None if the pool had no room, and the seconds that it took.

        `meanwhile` runs while the device computes, or first where that takes this thread.
        """
        if not backend.overlaps:
            meanwhile()
        with self._claim.batch() as granted:
            self._stats.threads = self._tuner.threads(granted, self._claim.minimum, step_rows)
            backend.set_threads(self._stats.threads)
            start, rows = time.perf_counter(), None
            if backend.launch(spans):
                self._launched_in = time.perf_counter() - start
                try:
                    if backend.overlaps:
                        meanwhile()
                finally:
                    rows = backend.collect()
            seconds = time.perf_counter() - start
        self._stats.decode_seconds += seconds
        return rows, seconds

    def step(
        self, backend: Backend, spans: Sequence[Span], meanwhile: Callable[[], object]
    ) -> tuple[Logits | None, float]:
        """`decode`, for the step's own batch, whose time tunes the threads."""
        switches, count = _preemptions(), sum(len(span.tokens) for span in spans)
        rows, seconds = self.decode(backend, spans, count, meanwhile)
        if rows is None:
            return None, seconds
        if backend.overlaps and count <= backend.outputs:
            steady = count == self._rows
            # Noise only ever adds time, so the figure falls at once and rises slowly.
            self._launches[steady] = min(self._launched_in, 1.1 * self._launches[steady])
        self._rows = count
        contended = _preemptions() - switches > _CONTENDED_SWITCHES_PER_SECOND * seconds
        self._tuner.observe(count, seconds, contended)
        return rows, seconds

    def rest(self) -> None:
        """Give up the share of threads."""
        self._stats.threads = 0
        self._claim.rest()


if sys.platform == "win32":

    def _preemptions() -> int:
        return 0

else:
    import resource

    def _preemptions() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
