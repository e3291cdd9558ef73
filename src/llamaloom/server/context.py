"""What a route's handler works with, besides the request itself."""

from __future__ import annotations

from dataclasses import dataclass

import llamaloom as ll
from llamaloom.server.http.limits import Limits
from llamaloom.server.http.queue import Queue
from llamaloom.server.metrics import Metrics
from llamaloom.server.models.model import ServedModel
from llamaloom.server.models.pool import ModelPool
from llamaloom.server.preparation import Preparation
from llamaloom.server.store import Store


@dataclass(frozen=True)
class RouteContext:
    """A route that needs a model gets a copy in which that model is `leased`."""

    pool: ModelPool
    preparation: Preparation
    tokenizing: Queue
    store: Store
    limits: Limits
    metrics: Metrics
    created: int
    leased: ServedModel | None = None

    @property
    def model(self) -> ServedModel:
        """The request's model."""
        assert self.leased is not None
        return self.leased

    @property
    def llm(self) -> ll.AsyncLLM:
        """The request's engine, on a route that generates."""
        llm: ll.AsyncLLM = self.model.engine
        return llm

    def observe(self, result: ll.Result) -> None:
        """Note a generation that has ended."""
        self.metrics.observe(self.model, result)
