"""One job's rows in a batch, and the sampling of a batch's first tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llamaloom.engine.jobs.job import Job, Workspace
from llamaloom.engine.sampling.batched import Draw, Sampled
from llamaloom.engine.scheduling.policies import Demand
from llamaloom.native.batch import Span
from llamaloom.vocabulary import Logits

FirstTokens = dict[Job[Any], Sampled | BaseException]


@dataclass(slots=True)
class Part:
    """The tokens of a job's tape from `start` to `end`, and a draft after them."""

    job: Job[Any]
    start: int
    end: int
    outputs: Sequence[int]
    draft: list[int] = field(default_factory=list)

    def span(self) -> Span:
        """What the backend is given."""
        tape = self.job.tape
        assert tape.slot is not None
        outputs = [*self.outputs, *range(self.end, self.end + len(self.draft))]
        tokens = tape.tokens[self.start : self.end] + self.draft
        span = Span(tape.slot, self.start, tokens, outputs, self.job.best)
        return self.job.images.filled(span, tape.tokens) if self.job.images else span


def demands(jobs: Sequence[Job[Any]]) -> list[Demand]:
    """What policies see of the jobs."""
    return [
        Demand(
            job.id, job.tape.pending, job.config.priority, job.generating, job.streaming, job.caller
        )
        for job in jobs
    ]


def rows_of(parts: Sequence[Part], logits: Logits) -> list[Logits]:
    """Each part's own rows of a batch's logits."""
    ends = list(itertools.accumulate(len(part.outputs) + len(part.draft) for part in parts))
    return [logits[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def first_tokens(workspace: Workspace, parts: Sequence[Part], rows: list[Logits]) -> FirstTokens:
    """Each job's first token. One that follows a draft token depends on that being right."""
    asking = [(part.job, own[0]) for part, own in zip(parts, rows, strict=True) if len(own)]
    shortlists = workspace.memory.backend.shortlisted
    draws: dict[Job[Any], Draw] = {}
    for index, (job, row) in enumerate(asking):
        try:
            if not job.done and (draw := job.draw(row)):
                draw.ids = shortlists[index] if shortlists else None
                draws[job] = draw
        except BaseException as error:
            job.fail(error)
    return dict(zip(draws, workspace.sampler.sample(list(draws.values())), strict=True))
