"""A LoRA adapter that requests name as if it were a model."""

from __future__ import annotations

import asyncio
from pathlib import Path

import llamaloom as ll
from llamaloom.api.requests import Requests
from llamaloom.engine.kv.tape import CacheKey
from llamaloom.server.models.kinds import Kind
from llamaloom.server.models.model import ServedModel, State


class ServedAdapter(ServedModel):
    """It shares the weights, sequences and queue of its `base`, and is unloaded with it."""

    def __init__(self, base: ServedModel, name: str, path: Path) -> None:
        super().__init__(Kind.GENERATOR, None, name, base.queue, presets=base.presets)
        self.base = base
        self._path = path

    @property
    def state(self) -> State:
        return State.UNLOADED if self.instance is None or self.instance.closed else State.READY

    @property
    def max_length(self) -> int:
        return self.base.max_length

    async def load(self) -> None:
        """Load the adapter on its base, which the caller keeps loaded."""
        llm: ll.AsyncLLM = self.base.engine
        try:
            adapter = await asyncio.to_thread(llm.model.adapter, self._path)
        except ll.ModelError as error:
            raise self.load_failed(error) from None
        self.instance = view = _AdaptedLLM._over(llm._inner)
        view.adapter = adapter
        llm.on_close(self._forget)

    def _forget(self) -> None:
        if not self.loaded:
            self.instance, self.suspect = None, False


class _AdaptedLLM(ll.AsyncLLM):
    """A view of an LLM in which every request has the adapter."""

    adapter: ll.Adapter

    def _own_requests(self) -> Requests:
        requests = super()._own_requests()
        return requests.with_job(key=CacheKey(((self.adapter, 1.0),)))
