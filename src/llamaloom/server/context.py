"""What a route works with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import llamaloom as ll
from llamaloom.server.http.limits import Limits
from llamaloom.server.http.queue import Queue
from llamaloom.server.metrics import Metrics
from llamaloom.server.models.model import Served
from llamaloom.server.models.pool import Registry
from llamaloom.server.preparation import Preparation
from llamaloom.server.store import Store


@dataclass(frozen=True)
class Service:
    """A route that needs a model gets a copy in which that model is `leased`."""

    registry: Registry
    preparation: Preparation
    tokenizing: Queue
    store: Store
    limits: Limits
    metrics: Metrics
    created: int
    leased: Served[Any] | None = None

    @property
    def model(self) -> Served[Any]:
        """The request's model."""
        assert self.leased is not None
        return self.leased

    @property
    def llm(self) -> Served[ll.AsyncLLM]:
        """The request's model, on a route that generates."""
        return self.model

    def observe(self, result: ll.Result) -> None:
        """Note a generation that has ended."""
        self.metrics.observe(self.model, result)
