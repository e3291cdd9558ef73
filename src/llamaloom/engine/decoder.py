"""Runs native batches on a share of the process's threads, and times them."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence

from llamaloom.core.penalties import Logits
from llamaloom.core.stats import Stats
from llamaloom.core.tuner import ThreadTuner
from llamaloom.engine.backend import Backend, Span
from llamaloom.engine.threads import Claim

# A thread that shares its core is put aside every few milliseconds.
_CONTENDED_SWITCHES_PER_SECOND = 60


class Decoder:
    """Uses fewer threads than it is granted while that is faster."""

    def __init__(self, claim: Claim, stats: Stats) -> None:
        self._claim = claim
        self._stats = stats
        self._tuner = ThreadTuner()

    def decode(
        self, backend: Backend, spans: Sequence[Span], *, tune: bool = False
    ) -> tuple[Logits | None, float]:
        """The logits, or None if the pool had no room, and the seconds that it took."""
        with self._claim.batch() as granted:
            self._stats.threads = self._tuner.threads(granted, self._claim.minimum)
            backend.set_threads(self._stats.threads)
            switches, start = _preemptions(), time.perf_counter()
            rows = backend.decode(spans)
            seconds = time.perf_counter() - start
        self._stats.decode_seconds += seconds
        if tune and rows is not None:
            contended = _preemptions() - switches > _CONTENDED_SWITCHES_PER_SECOND * seconds
            self._tuner.observe(sum(len(span.tokens) for span in spans), seconds, contended)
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
