"""Finds the running requests whose tokens begin as given ones do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from llamaloom.engine.jobs.job import Job
from llamaloom.engine.kv.tape import CacheKey
from llamaloom.engine.kv.trie import Trie, common_length


class _Entry(NamedTuple):
    key: CacheKey
    filed_under: list[int]
    # The tape's own list, which only grows. Any other change gives the tape a new one.
    tokens: list[int]


class RunningIndex:
    """Files each job under the tokens that it had when it started."""

    def __init__(self) -> None:
        self._tries: dict[CacheKey, Trie[Job[Any]]] = {}
        self._entries: dict[Job[Any], _Entry] = {}

    def __contains__(self, job: Job[Any]) -> bool:
        return job in self._entries

    def add(self, job: Job[Any]) -> None:
        """File a job."""
        tape = job.tape
        entry = self._entries[job] = _Entry(tape.key, list(tape.tokens), tape.tokens)
        self._tries.setdefault(entry.key, Trie()).add(entry.filed_under, job)

    def discard(self, job: Job[Any]) -> None:
        """Undo `add`, if it was added."""
        if entry := self._entries.pop(job, None):
            self._tries[entry.key].remove(entry.filed_under, job)
            if not self._tries[entry.key]:
                del self._tries[entry.key]

    def matches(self, key: CacheKey, tokens: list[int]) -> Iterator[tuple[int, Job[Any]]]:
        """Each job with the length that its tape has in common, in order of how it was filed."""
        for common, job in self._tries[key].matches(tokens) if key in self._tries else ():
            entry, now = self._entries[job], job.tape.tokens
            if now is not entry.tokens:
                # After a shift, it must not hide those that come later.
                if common_length(now, tokens) < common:
                    continue
            elif common == len(entry.filed_under):
                common += common_length(now[common:], tokens[common:])
            yield common, job
