"""Carries a job's items and outcome from the engine's thread to its reader."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future
from typing import Generic, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


class Mailbox(Generic[_T, _R]):
    """The writer never waits. One reader takes from the left of `items`."""

    def __init__(self) -> None:
        self.items: deque[_T] = deque()
        self.outcome: Future[_R] = Future()
        self._waiter: Future[None] | None = None
        self._lock = threading.Lock()

    @property
    def active(self) -> bool:
        """Whether there are items to read, or may yet be."""
        # In this order, an item that is put just before the end is not missed.
        return not self.outcome.done() or bool(self.items)

    def put(self, item: _T) -> None:
        """Add an item."""
        self.items.append(item)
        self._wake()

    def finish(self, result: _R) -> None:
        """End with a result."""
        self.outcome.set_result(result)
        self._wake()

    def fail(self, error: BaseException) -> None:
        """End with an error."""
        self.outcome.set_exception(error)
        self._wake()

    def news(self) -> Future[None]:
        """A future that is done once there is an item or an outcome."""
        waiter: Future[None] = Future()
        with self._lock:
            if self.items or self.outcome.done():
                waiter.set_result(None)
            else:
                self._waiter = waiter
        return waiter

    def _wake(self) -> None:
        with self._lock:
            waiter, self._waiter = self._waiter, None
        if waiter:
            waiter.set_result(None)
