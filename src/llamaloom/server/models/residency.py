"""Which models are in memory: each loads on its first request, and idle ones make room."""

from __future__ import annotations

import asyncio
import contextvars
import math
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import llamaloom as ll
from llamaloom.host.reservations import available_ram, available_vram
from llamaloom.host.sizes import format_bytes
from llamaloom.native.devices import free_vram, gpus
from llamaloom.runtime.planning import GPU_HEADROOM, HEADROOM
from llamaloom.server.http.errors import Refusal, queue_full
from llamaloom.server.http.limits import MAX_ROOM_SECONDS, Limits
from llamaloom.server.models.loadable import Loadable

# So long a load waits for any model to fall idle. Then one takes no new requests until it has.
_PATIENCE_SECONDS = 1.0


@dataclass(eq=False)
class _State:
    model: Loadable
    # The requests that hold it or wait for its load, and all that wait, for whatever reason.
    users: int = 0
    waiting: int = 0
    used_at: float = 0.0
    has_room: bool = False
    loading: asyncio.Future[None] | None = None
    closing: asyncio.Future[None] | None = None
    timer: asyncio.TimerHandle | None = None


class Residency:
    """Never closes a model that has a request. Only the event loop touches it."""

    def __init__(
        self, models: Iterable[Loadable], limits: Limits, idle_seconds: float | None
    ) -> None:
        self._states = {model: _State(model) for model in models}
        self._limits = limits
        self._idle_seconds = idle_seconds
        # Mapped weights count as available, so what is free later does not say what is left.
        self._budget = limits.max_model_bytes or available_ram() * HEADROOM
        self._turn = asyncio.Lock()
        self._draining: _State | None = None
        self._watchers: set[asyncio.Future[None]] = set()
        self._stopped = False

    async def start(self) -> None:
        """Open the models that the server starts with."""
        self._stopped = False
        for model, state in self._states.items():
            if model.starting:
                state.has_room = True
                await model.open()
                self._used(state)

    async def stop(self) -> None:
        """Close them all. Their requests end with `ClosedError`."""
        self._stopped = True
        self._notify()
        states = self._states.values()
        tasks = [self._unload(state) for state in states]
        tasks += [state.loading for state in states if state.loading]
        await asyncio.gather(*tasks, return_exceptions=True)

    @asynccontextmanager
    async def lease(self, model: Loadable) -> AsyncIterator[None]:
        """Keep `model` loaded for the block."""
        state = self._states[model]
        await self._acquire(state)
        try:
            yield
        except ll.InsufficientMemoryError:
            # The client is told to try again, and then there is more.
            if idle := self._least_recently_used():
                self._unload(idle)
            raise
        finally:
            self._release(state)

    async def _acquire(self, state: _State) -> None:
        if state.waiting > self._limits.max_queue:
            raise queue_full(self._limits.max_queue)
        state.waiting += 1
        try:
            while state.closing or state is self._draining:
                await self._change()
            state.users += 1
            try:
                while not state.model.loaded:
                    state.loading = state.loading or _spawn(self._load(state))
                    await asyncio.shield(state.loading)
            except BaseException:
                self._release(state)
                raise
        finally:
            state.waiting -= 1

    def _release(self, state: _State) -> None:
        state.users -= 1
        self._used(state)

    def _used(self, state: _State) -> None:
        state.used_at = time.monotonic()
        if state.timer:
            state.timer.cancel()
        if self._idle_seconds is not None and _is_idle(state):
            loop = asyncio.get_running_loop()
            state.timer = loop.call_later(self._idle_seconds, self._expire, state)
        self._notify()

    def _expire(self, state: _State) -> None:
        if _is_idle(state):
            self._unload(state)

    async def _load(self, state: _State) -> None:
        """A load that has begun goes on if its clients leave, since they are likely to be back."""
        try:
            # An engine that has failed for good is opened anew.
            await self._unload(state)
            async with self._turn:
                await self._make_room(state)
            while state.has_room and not state.model.loaded:
                await self._open(state)
        finally:
            state.loading, state.has_room = None, state.model.loaded
            self._used(state)

    async def _open(self, state: _State) -> None:
        try:
            await state.model.open()
        except ll.ClosedError:
            raise
        except Exception as error:
            idle = self._least_recently_used()
            if not (idle and isinstance(error, ll.InsufficientMemoryError)):
                raise state.model.load_failed(error) from None
            await self._unload(idle)

    async def _make_room(self, state: _State) -> None:
        """Give `state` its room, unless its clients leave first."""
        model, began = state.model, time.monotonic()
        if model.need > (limit := self._limits.max_model_bytes or math.inf):
            raise _no_room(model, f"the limit, max_model_bytes, is {format_bytes(int(limit))}")
        try:
            while state.users:
                if self._stopped:
                    raise ll.ClosedError
                others = [one for one in self._states.values() if one.has_room]
                # Alone, it is for the library to say whether it fits.
                if not others or self._fits(model, others):
                    state.has_room = True
                    return
                waited = time.monotonic() - began
                if idle := self._least_recently_used():
                    await self._unload(idle)
                elif waited > MAX_ROOM_SECONDS:
                    busy = f"those in memory were busy for {MAX_ROOM_SECONDS} seconds, the limit"
                    raise _no_room(model, busy)
                else:
                    if waited > _PATIENCE_SECONDS and self._draining not in others:
                        self._draining = min(others, key=lambda one: one.users)
                    await self._change(_PATIENCE_SECONDS)
        finally:
            self._draining = None
            self._notify()

    def _fits(self, model: Loadable, others: list[_State]) -> bool:
        coming = model.need + sum(one.model.need for one in others if one.loading)
        total = model.need + sum(one.model.need for one in others)
        if model.options.get("gpu_layers") != 0 and gpus():
            budget = self._limits.max_model_bytes or math.inf
            return total <= budget and coming <= available_vram(free_vram()) * GPU_HEADROOM
        return total <= self._budget and coming <= available_ram()

    def _least_recently_used(self) -> _State | None:
        """An idle model. One that is closing already comes first."""
        idle = filter(_is_idle, self._states.values())
        return min(idle, key=lambda state: (not state.closing, state.used_at), default=None)

    def _unload(self, state: _State) -> asyncio.Future[None]:
        async def close() -> None:
            try:
                await state.model.close()
            finally:
                state.closing, state.has_room = None, False
                self._notify()

        if state.timer:
            state.timer.cancel()
        state.closing = state.closing or _spawn(close())
        return state.closing

    async def _change(self, seconds: float | None = None) -> None:
        self._watchers.add(watcher := asyncio.get_running_loop().create_future())
        try:
            await asyncio.wait([watcher], timeout=seconds)
        finally:
            self._watchers.discard(watcher)

    def _notify(self) -> None:
        while self._watchers:
            self._watchers.pop().set_result(None)


def _is_idle(state: _State) -> bool:
    return state.has_room and not (state.users or state.loading or state.model.starting)


def _spawn(work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
    """A task that belongs to no request, and whose error may be left unread."""
    task = contextvars.Context().run(asyncio.get_running_loop().create_task, work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


def _no_room(model: Loadable, reason: str) -> Refusal:
    message = f"{model.name} needs about {format_bytes(model.need)} of memory, and {reason}."
    return Refusal(message, "model", status=503, code="insufficient_memory")
