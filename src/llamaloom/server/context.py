"""What a route's handler works with, besides the request itself."""

from __future__ import annotations

import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import llamaloom as ll
from llamaloom.host.callers import LOCAL, Caller
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.limits import MAX_BYTES_PER_TOKEN, MAX_GRAMMAR_SECONDS, Limits
from llamaloom.server.http.queue import Queue
from llamaloom.server.metrics import Metrics
from llamaloom.server.models.kinds import Kind
from llamaloom.server.models.model import ServedModel
from llamaloom.server.models.pool import ModelPool
from llamaloom.server.preparation import Preparation, cost_of
from llamaloom.server.store import Store

_caller_ids = itertools.count()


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
    load_seconds: float = 0.0
    caller: Caller = LOCAL

    @property
    def model(self) -> ServedModel:
        """The request's model."""
        assert self.leased is not None
        return self.leased

    @property
    def engine(self) -> Any:
        """A view of the model's engine, whose calls count as this request's."""
        return self.model.engine._for(self.caller)

    @property
    def llm(self) -> ll.AsyncLLM:
        """`engine`, on a route that generates."""
        llm: ll.AsyncLLM = self.engine
        return llm

    def find(self, exchange: Exchange, kind: Kind | None) -> ServedModel:
        """The model that the request's body names, which is not loaded for it."""
        name = exchange.fields.get("model")
        served = self.pool.catalog.find(kind, name if isinstance(name, str) else "")
        exchange.model = served.name
        return served

    @asynccontextmanager
    async def lease(
        self, exchange: Exchange, kind: Kind | None, keep_seconds: float | None = None
    ) -> AsyncIterator[RouteContext]:
        """Keep that model loaded for the block, whose work counts as one caller's."""
        served, began = self.find(exchange, kind), time.monotonic()
        async with self.pool.lease(served, keep_seconds):
            caller = exchange.caller = Caller(
                next(_caller_ids),
                self.preparation.runner(cost_of(exchange)),
                longest_prompt=served.max_length * MAX_BYTES_PER_TOKEN,
                grammar_seconds=MAX_GRAMMAR_SECONDS,
            )
            seconds = time.monotonic() - began
            try:
                yield replace(self, leased=served, load_seconds=seconds, caller=caller)
            finally:
                caller.left = True

    def observe(self, result: ll.Result) -> None:
        """Note a generation that has ended."""
        self.metrics.observe(self.model, result)
