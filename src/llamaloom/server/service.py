"""The engines behind the routes: their names, whether they are ready, and their queues."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import llamaloom as ll
from llamaloom.server.errors import Refusal, queue_full
from llamaloom.server.exchange import Exchange
from llamaloom.server.limits import Limits
from llamaloom.server.metrics import Metrics
from llamaloom.server.store import Store

_E = TypeVar("_E", ll.AsyncLLM, ll.AsyncEmbedder, ll.AsyncReranker)


@dataclass(eq=False)
class Place:
    """A request that has been let in, with the number of its jobs that have yet to end."""

    exchange: Exchange
    jobs: int

    @property
    def load(self) -> int:
        """Jobs whose client is not reading hold no sequence, so together they count as one."""
        return 1 if self.exchange.waits_for_client else max(self.jobs, 1)


class Queue:
    """Counts the work that has been let in. Only the event loop touches it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._places: set[Place] = set()

    @contextmanager
    def place(self, exchange: Exchange, jobs: int = 1, *, seats: int = 1) -> Iterator[Place]:
        """Let in a request, unless the `seats` and the queue are full.

        One free place is enough, or small requests could keep a large one out for ever.
        """
        if sum(place.load for place in self._places) >= seats + self._limit:
            raise queue_full()
        self._places.add(place := Place(exchange, jobs))
        try:
            yield place
        finally:
            self._places.remove(place)


class Served(Generic[_E]):
    """An engine that may be absent, or not open yet. `kind` is what errors call it."""

    def __init__(self, engine: _E | None, name: str | None, kind: str, limits: Limits) -> None:
        self.given: _E | None = engine
        self.queue = Queue(limits.max_queue)
        self._name = name
        self._kind = kind

    @property
    def loading(self) -> bool:
        """Whether the engine has yet to be opened."""
        try:
            return self.given is not None and self.given.model is None
        except ll.StateError:
            return True

    @property
    def engine(self) -> _E:
        """The engine, if it can take a request."""
        if self.given is None:
            raise Refusal(f"This server has no {self._kind}.", status=404, code="model_not_found")
        if self.loading:
            raise Refusal(f"The {self._kind} is still loading.", status=503, code="model_loading")
        if self.given.closed:
            raise ll.ClosedError
        return self.given

    @property
    def name(self) -> str:
        """The id that clients see."""
        stem = self.engine.model.info.path.stem
        return self._name or stem.encode(errors="replace").decode()


@dataclass(frozen=True)
class Service:
    """What every route works with."""

    llm: Served[ll.AsyncLLM]
    embedder: Served[ll.AsyncEmbedder]
    reranker: Served[ll.AsyncReranker]
    tokenizing: Queue
    store: Store
    limits: Limits
    metrics: Metrics
    created: int

    @property
    def served(self) -> list[Served[Any]]:
        """The engines that were given, the generator first."""
        every: list[Served[Any]] = [self.llm, self.embedder, self.reranker]
        return [one for one in every if one.given is not None]
