"""Limits how many requests a model has, and how many choices of each are in the engine at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llamaloom.server.http.errors import queue_full

# More than one, so that a choice is ready when another ends.
_CHOICES_PER_SEQUENCE = 2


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
    def place(self, choices: int = 1, *, sequences: int = 1) -> Iterator[Place]:
        """Admit a request, unless the engine's `sequences` and the queue are full."""
        if len(self.places) >= sequences + self._limit:
            raise queue_full(self._limit)
        self.places.add(place := Place(self, sequences, choices - 1))
        try:
            yield place
        finally:
            self.places.remove(place)


@dataclass(eq=False)
class Place:
    """A request that has been admitted."""

    queue: Queue
    sequences: int
    held_back: int

    @property
    def window(self) -> int:
        """How many of its choices the engine may have at once."""
        sharing = sum(place.held_back > 0 for place in self.queue.places)
        return max(1, _CHOICES_PER_SEQUENCE * self.sequences // max(1, sharing))
