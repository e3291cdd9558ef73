"""Carries a job's items and outcome from the engine's thread to its reader."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

from llamaloom.host.promise import Promise

_T = TypeVar("_T")
_R = TypeVar("_R")


class Mailbox(Generic[_T, _R]):
    """The writer never waits. One reader takes from the left of `items`."""

    def __init__(self) -> None:
        self.items: deque[_T] = deque()
        self.outcome: Promise[_R] = Promise()
        self._waiter: Promise[None] = Promise()

    @property
    def active(self) -> bool:
        """Whether there are items to read, or may yet be."""
        # In this order, an item that is put just before the end is not missed.
        return not self.outcome.done() or bool(self.items)

    def put(self, item: _T) -> None:
        """Add an item."""
        self.items.append(item)
        self._waiter.settle()

    def end(self, result: _R | None = None, error: BaseException | None = None) -> None:
        """End with a result, or with an error."""
        self.outcome.settle(result, error)
        self._waiter.settle()

    def fail(self, error: BaseException) -> None:
        """End with an error."""
        self.end(error=error)

    def news(self) -> Promise[None]:
        """Done once there is an item or an outcome, and now and then for an item already taken."""
        waiter = self._waiter = Promise()
        if self.items or self.outcome.done():
            waiter.settle()
        return waiter
