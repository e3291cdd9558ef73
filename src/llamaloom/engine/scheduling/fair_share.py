"""Shares the running slots evenly among clients. A job with no `caller` is its own client."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar


class _Job(Protocol):
    @property
    def caller(self) -> int | None: ...

    @property
    def rank(self) -> tuple[int, int]: ...


_J = TypeVar("_J", bound=_Job)


def next_in_turn(waiting: Iterable[_J], running: Sequence[_J], count: int) -> list[_J]:
    """The next `count` to admit: by priority, then the caller with the fewest jobs running."""
    held = Counter(job.caller for job in running)
    turns: dict[_J, int] = {}
    firsts = 0
    for job in waiting:
        turns[job] = 0 if job.caller is None else held[job.caller]
        held[job.caller] += 1
        firsts += not turns[job]
        if firsts == count:
            break
    return sorted(turns, key=lambda job: (job.rank[0], turns[job]))[:count]


def beyond_share(job: _J, running: Sequence[_J]) -> list[_J]:
    """The jobs to preempt for `job`: those of a caller that runs two or more beyond its own."""
    peers = [one for one in running if one.caller is not None and one.rank[0] == job.rank[0]]
    held = Counter(one.caller for one in peers)
    for caller, most in held.most_common(1):
        if most > held[job.caller] + 1:
            return [one for one in peers if one.caller == caller]
    return []
