"""Counts the requests that have been let in, and paces those that have many choices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llamaloom.server.http.errors import queue_full
from llamaloom.server.http.exchange import Exchange

# For each sequence, so that a choice is ready when another ends.
_CHOICES_IN_FLIGHT = 2


class Queue:
    """A request takes one place, however many choices it has. Only the event loop touches it."""

    def __init__(self, limit: int) -> None:
        self.places: set[Place] = set()
        self._limit = limit

    @property
    def held_back(self) -> int:
        """The choices that the engine has not been given yet."""
        return sum(place.held_back for place in self.places)

    @contextmanager
    def place(self, exchange: Exchange, choices: int = 1, *, seats: int = 1) -> Iterator[Place]:
        """Let in a request, unless the `seats` and the queue are full."""
        if len(self.places) >= seats + self._limit:
            raise queue_full(self._limit)
        self.places.add(place := Place(self, exchange, seats, choices - 1))
        try:
            yield place
        finally:
            self.places.remove(place)


@dataclass(eq=False)
class Place:
    """A request that has been let in."""

    queue: Queue
    exchange: Exchange
    seats: int
    held_back: int

    @property
    def window(self) -> int:
        """How many of its choices the engine may have at once."""
        sharing = sum(place.held_back > 0 for place in self.queue.places)
        return max(1, _CHOICES_IN_FLIGHT * self.seats // max(1, sharing))
