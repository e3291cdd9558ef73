"""Keeps a device busy while every job only adds a token a step.

Each step is launched as soon as the last one's tokens are sampled. Committing those tokens, and
making ready for the next, happens while the device computes.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from llamaloom.engine.jobs.job import Workspace
from llamaloom.engine.sampling.batched import Prepared, Sampled
from llamaloom.engine.scheduling.plan import FirstTokens, Part
from llamaloom.native.batch import Span
from llamaloom.vocabulary import Logits

# Then the engine takes its usual turn, in which waiting jobs may find that the pool can grow.
_MOST_STEPS = 64
# Once one job in so many has said what its drafter foresaw, drafts may gain more than this does.
_JOBS_PER_COPY = 4
_NO_ROW = np.empty(0, np.float32)


class Relay:
    """Moves `parts` on from step to step.

    `commit` takes a step's tokens and seconds. `undisturbed` says that nothing else is to be done.
    """

    def __init__(
        self,
        workspace: Workspace,
        parts: list[Part],
        commit: Callable[[FirstTokens, float], None],
        undisturbed: Callable[[], bool],
    ) -> None:
        self._workspace = workspace
        self._parts = parts
        self._commit = commit
        self._undisturbed = undisturbed
        self._steps = 0
        self._found: list[Sampled | BaseException] = []
        self._owed: float | None = None
        self._sample: Prepared | None = None
        self._foreseen: list[int | None] = []
        self._tokens: list[list[int]] = []
        self._spans: list[Span] = []

    def drawn(self) -> FirstTokens:
        """The tokens that `follow` drew and that are not committed yet, if any."""
        return {part.job: one for part, one in zip(self._parts, self._found, strict=False)}

    def settle(self) -> None:
        """Commit the step that `follow` went past."""
        if self._owed is not None:
            drawn, seconds, self._found, self._owed = self.drawn(), self._owed, [], None
            self._commit(drawn, seconds)
            for part in self._parts:
                part.start, part.end, part.outputs = part.end, part.end + 1, [part.end]

    def prepare(self, *, possible: bool) -> None:
        """Make ready to go past the step in flight, if nothing is expected to end with it."""
        workspace, self._sample = self._workspace, None
        self._steps += 1
        jobs = [part.job for part in self._parts]
        room = workspace.memory.spare_cells() >= 2 * len(jobs)
        if not (
            possible and room and self._steps < _MOST_STEPS and all(job.steady for job in jobs)
        ):
            return
        draws = [draw for job in jobs if (draw := job.draw(_NO_ROW))]
        self._sample = workspace.sampler.prepared(draws, workspace.vocabulary.size)
        self._foreseen = [job.foreseen for job in jobs]
        self._tokens = [[0] for _ in jobs]
        self._spans = [
            part.span()._replace(start=part.end, tokens=tokens, outputs=[part.end])
            for part, tokens in zip(self._parts, self._tokens, strict=True)
        ]

    def follow(self, logits: Logits, seconds: float) -> list[Span] | None:
        """The step after the one that gave `logits`, unless the engine must take its usual turn."""
        if self._sample is None or not self._undisturbed():
            return None
        found = self._found = self._sample(logits, self._workspace.memory.backend.shortlisted)
        ends, copies = self._workspace.vocabulary.end_tokens, 0
        for one, tokens, foreseen in zip(found, self._tokens, self._foreseen, strict=True):
            if isinstance(one, BaseException) or one[0].token in ends:
                return None
            tokens[0] = one[0].token
            copies += tokens[0] == foreseen
        if copies * _JOBS_PER_COPY >= len(found):
            return None
        self._owed = seconds
        return self._spans
