"""Finds the model that a request names, and leases it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any

import llamaloom as ll
from llamaloom.errors import ComputeError
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.limits import Limits
from llamaloom.server.models.loadable import Loadable
from llamaloom.server.models.model import Kind, Served
from llamaloom.server.models.residency import Residency


class Registry:
    """`defaults` are at most one model of each kind, and `aliases` are further names."""

    def __init__(
        self,
        defaults: Sequence[Served[Any]],
        others: Sequence[Served[Any]],
        aliases: Mapping[str, Served[Any]],
        limits: Limits,
        idle_seconds: float | None,
    ) -> None:
        self.defaults = defaults
        self.models = [*defaults, *others]
        # Whether the route alone no longer says which model is meant.
        self.several = bool(others) and len(self.models) > 1
        self._aliases = aliases
        loadable = (one for one in self.models if isinstance(one, Loadable))
        self._residency = Residency(loadable, limits, idle_seconds)
        self._opened = AsyncExitStack()

    async def start(self) -> None:
        """Open the models that the server starts with, and given engines that are not open."""
        await self._residency.start()
        for served in self.models:
            if type(served) is Served and served.held and not served.opened:
                await self._opened.enter_async_context(served.held)

    async def stop(self) -> None:
        """Close all that it opened."""
        await self._residency.stop()
        await self._opened.aclose()

    def named(self, name: str) -> Served[Any]:
        """The model of that name."""
        if found := self._lookup(name):
            return found
        for served in self.models:
            if not served.name:
                served.check_ready()
        raise _not_found(f"There is no model {name!r:.80}. This server has", self.models)

    def find(self, kind: Kind | None, name: str) -> Served[Any]:
        """The model for a request that needs one of `kind`, or of any kind."""
        fitting = [one for one in self.models if kind in (None, one.kind)]
        if kind and not fitting:
            raise Refusal(f"This server has no {kind.value}.", status=404, code="model_not_found")
        if not (name and self.several):
            return next((one for one in fitting if name and one.name == name), fitting[0])
        if (found := self._lookup(name, fitting) or self.named(name)) not in fitting:
            assert kind
            raise _not_found(f"{name} is no {kind.value}. This route has", fitting)
        return found

    @asynccontextmanager
    async def lease(self, served: Served[Any]) -> AsyncIterator[None]:
        """Have `served.engine` open for the block, or refuse."""
        served.check_ready()
        base = served.base
        async with self._residency.lease(base) if isinstance(base, Loadable) else nullcontext():
            await served.complete_load()
            try:
                yield
            except (ComputeError, ll.ClosedError):
                served.suspect = True
                raise

    def _lookup(self, name: str, among: Sequence[Served[Any]] = ()) -> Served[Any] | None:
        own = (one for one in among or self.models if name and one.name == name)
        return next(own, self._aliases.get(name))


def _not_found(start: str, models: Sequence[Served[Any]]) -> Refusal:
    names = ", ".join(dict.fromkeys(one.name for one in models))
    return Refusal(f"{start} {names}.", "model", status=404, code="model_not_found")
