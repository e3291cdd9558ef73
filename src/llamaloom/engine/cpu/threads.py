"""One budget of CPU threads for every context in the process."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from llamaloom.errors import InputError
from llamaloom.host import checks
from llamaloom.host.cpus import usable_cpus
from llamaloom.native.library import release_helpers

_T = TypeVar("_T")

MAX_THREADS = 512
_IDLE_SECONDS = 0.05


class Budget:
    """Shares threads among the claims that have work. Where too few are left, they take turns."""

    def __init__(self, cpus: int) -> None:
        self.cpus = cpus
        self.limit: int | None = None
        self._active: set[Claim] = set()
        self._turns: deque[object] = deque()
        self._lent = 0
        self._changed = threading.Condition()

    def borrow(self, claim: Claim) -> int:
        """Wait for the claim's share."""
        turn = object()
        with self._changed:
            self._active.add(claim)
            self._turns.append(turn)
            try:
                while True:
                    share, total = self._share(claim)
                    if self._turns[0] is turn and self._lent + share <= total:
                        self._lent += share
                        return share
                    self._changed.wait()
                    self._active.add(claim)
            finally:
                self._turns.remove(turn)
                self._changed.notify_all()

    def may_keep(self, claim: Claim, threads: int) -> bool:
        """Whether borrowed `threads` are still the claim's share, and nobody waits for a turn."""
        with self._changed:
            return not self._turns and self._share(claim)[0] == threads

    def give_back(self, threads: int) -> None:
        """Undo `borrow`."""
        with self._changed:
            self._lent -= threads
            self._changed.notify_all()

    def withdraw(self, claim: Claim) -> None:
        """Leave the claim out of the sharing until it borrows again."""
        with self._changed:
            self._active.discard(claim)
            self._changed.notify_all()

    def await_calm(self, seconds: float) -> None:
        """Wait until no claim has work, or for `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._active, seconds)

    def _share(self, claim: Claim) -> tuple[int, int]:
        """The threads of an active claim, and those of all claims together."""
        total = self.limit or max(self.cpus, *(c.ideal for c in self._active))
        fair = total * claim.ideal // sum(c.ideal for c in self._active)
        return min(max(fair, claim.minimum), claim.ideal, total), total


@functools.cache
def _budget() -> Budget:
    return Budget(usable_cpus())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_budget.cache_clear)


class Claim:
    """One context's wish for threads: a number, `(ideal, minimum)`, or None for every CPU."""

    def __init__(self, threads: object = None, budget: Budget | None = None) -> None:
        self._budget = budget or _budget()
        if isinstance(threads, tuple | list):
            if len(threads) != 2:
                raise InputError(f"threads must be a number or (ideal, minimum), not {threads!r}.")
            ideal, minimum = threads
        else:
            ideal, minimum = self._budget.cpus if threads is None else threads, 1
        self.ideal = checks.integer("threads", ideal, 1, MAX_THREADS)
        self.minimum = checks.integer("The minimum of threads", minimum, 1, self.ideal)

    @property
    def most(self) -> int:
        """The threads that it gets while it is alone."""
        return min(self.ideal, self._budget.limit or self.ideal)

    def borrow(self) -> int:
        """Wait for threads. After `give_back`, the claim still keeps its share until `rest`."""
        return self._budget.borrow(self)

    def give_back(self, threads: int) -> None:
        """Undo `borrow`."""
        self._budget.give_back(threads)

    @contextmanager
    def batch(self) -> Iterator[int]:
        """Borrow threads for one native batch."""
        threads = self.borrow()
        try:
            yield threads
        finally:
            self.give_back(threads)

    def may_keep(self, threads: int) -> bool:
        """Whether borrowed `threads` may go on to another batch without being given back."""
        return self._budget.may_keep(self, threads)

    def give_way(self, seconds: float) -> None:
        """After `rest`, leave the threads to the others while they have work, up to `seconds`."""
        self._budget.await_calm(seconds)

    def rest(self) -> None:
        """There is no more work for now."""
        self._budget.withdraw(self)


def set_thread_limit(threads: int | None) -> None:
    """Cap the CPU threads that all contexts of this process use together.

    None restores the default: the usable CPUs, or what one context asks for if that is more.
    """
    limit = None if threads is None else checks.integer("threads", threads, 1, MAX_THREADS)
    _budget().limit = limit


def await_work(work: SimpleQueue[_T], seconds: float = math.inf) -> _T:
    """The next item, or `Empty` after `seconds`. A long wait gives up the native threads."""
    if seconds > _IDLE_SECONDS:
        with suppress(Empty):
            return work.get(timeout=_IDLE_SECONDS)
        release_helpers()
        seconds -= _IDLE_SECONDS
    return work.get(timeout=None if seconds == math.inf else min(seconds, 3600))
