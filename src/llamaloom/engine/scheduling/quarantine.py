"""Finds the request whose logits are not numbers, and keeps it from harming others.

Attention may read every cell of the pool and give those of other sequences no weight. But zero
times NaN is NaN, so one such cell spoils everyone's logits, even after it has been freed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from llamaloom.engine.jobs.job import Job
from llamaloom.engine.kv.cache import PrefixCache
from llamaloom.engine.kv.memory import Memory
from llamaloom.engine.sampling.sampler import not_numbers
from llamaloom.vocabulary import Logits


class Quarantine:
    """After a NaN, each running job is computed again alone. One that then gets another fails."""

    def __init__(self, memory: Memory, cache: PrefixCache) -> None:
        self._memory = memory
        self._cache = cache
        self._on_trial: Job[Any] | None = None
        # Whether all that was computed since the last wipe has led to good logits.
        self._sound = False

    def select(self, ready: Sequence[Job[Any]]) -> Sequence[Job[Any]]:
        """The jobs that may be in the next batch. None are, if the pool has just been emptied."""
        if self._on_trial not in ready:
            self._on_trial = next((job for job in ready if job.suspect), None)
            if self._on_trial and not self._sound:
                self._wipe()
                return []
        self._sound = False
        return [self._on_trial] if self._on_trial else ready

    def passes(self, logits: Logits, running: Sequence[Job[Any]]) -> bool:
        """Whether a batch's result may be used. If not, the pool has been emptied."""
        tried = self._on_trial
        # A NaN in a row's hidden state reaches all its logits, so one of them tells.
        if not np.isnan(logits[:, 0]).any():
            if tried and len(logits):
                tried.suspect, self._on_trial, self._sound = False, None, True
            return True
        if tried:
            tried.fail(not_numbers())
        else:
            # The cause may be a prompt that has no logits yet, or is not in this batch.
            for job in running:
                job.suspect = True
        self._wipe()
        return False

    def _wipe(self) -> None:
        self._cache.clear()
        self._memory.wipe()
        self._on_trial, self._sound = None, True
