"""Work of several steps is written once, as a generator, and run by a sync or an async driver.

A flow yields what it waits for: a `Promise`, `Blocking` or `Await`. It is sent the result, or has
the exception thrown in. A streaming flow also yields `STARTED` once its work is accepted, and an
`Emit` for each item. A flow may be closed at any yield, so its `finally` must not wait.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from llamaloom.engine.worker import check_may_block
from llamaloom.host.callers import Caller
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.promise import Promise
from llamaloom.host.wakeups import wake

# A sync program never needs asyncio, which is slow to import.
if TYPE_CHECKING:
    import asyncio

_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Blocking:
    """A call that must stay off the event loop. `discard` gets a result that nobody waits for.

    A call that changes nothing may name its `caller`, whose threads then make it. It is dropped if
    its task is cancelled before it starts.
    """

    function: Callable[[], Any]
    discard: Callable[[Any], object] | None = None
    caller: Caller | None = None


@dataclass(frozen=True)
class Await:
    """A user's awaitable. The sync driver gives it an event loop of its own."""

    awaitable: Awaitable[Any]


@dataclass(frozen=True)
class Emit(Generic[_T]):
    """One item for the stream's reader."""

    item: _T


@dataclass(frozen=True)
class Done:
    """What a flow returned."""

    value: Any


@dataclass(frozen=True)
class Started:
    """The work is accepted. A single generation also gives the size of its prompt."""

    prompt_tokens: int = 0


STARTED = Started()
Step: TypeAlias = "Promise[Any] | Blocking | Await | Started"
Flow: TypeAlias = Generator[Step, Any, _R]
StreamFlow: TypeAlias = Generator["Step | Emit[_T]", Any, _R]
Pause: TypeAlias = "Emit[Any] | Started | Done"
_UNGUARDED = contextlib.nullcontext()


def advance(flow: StreamFlow[Any, Any], guard: Any = _UNGUARDED) -> Pause:
    """Run `flow` up to its next item or its end. `guard` is held while the flow's code runs."""
    check_may_block()
    answer = _Answer()
    while not isinstance(step := answer.resume(flow, guard), Emit | Started | Done):
        try:
            answer.value = _wait(step)
        except BaseException as error:
            answer.error = error
    return step


async def advance_async(flow: StreamFlow[Any, Any]) -> Pause:
    """`advance`, without blocking the event loop."""
    answer = _Answer()
    while not isinstance(step := answer.resume(flow, _UNGUARDED), Emit | Started | Done):
        try:
            answer.value = await _wait_async(step)
        except BaseException as error:
            answer.error = error
    return step


def run(flow: StreamFlow[Any, _R]) -> _R:
    """Run `flow` to its end, dropping its items."""
    with contextlib.closing(flow):
        while not isinstance(step := advance(flow), Done):
            pass
    result: _R = step.value
    return result


async def run_async(flow: StreamFlow[Any, _R]) -> _R:
    """`run`, without blocking the event loop."""
    with contextlib.closing(flow):
        while not isinstance(step := await advance_async(flow), Done):
            pass
    result: _R = step.value
    return result


def wait_for(promise: Promise[_R]) -> Flow[_R]:
    """A flow of one step."""
    result: _R = yield promise
    return result


class _Answer:
    """What a step gave. It is kept out of the driver's variables, which a traceback holds."""

    value: Any = None
    error: BaseException | None = None

    def resume(self, flow: StreamFlow[Any, Any], guard: Any) -> Any:
        try:
            with guard:
                return flow.send(self.value) if self.error is None else flow.throw(self.error)
        except StopIteration as stop:
            return Done(stop.value)
        finally:
            self.value = self.error = None


def _wait(step: Promise[Any] | Blocking | Await) -> Any:
    if isinstance(step, Promise):
        return step.result()
    if isinstance(step, Blocking):
        return step.function()
    import asyncio

    # This thread may be running a loop already, as in a notebook.
    promise: Promise[Any] = Promise()
    thread = threading.Thread(target=promise.fulfil, args=[lambda: asyncio.run(_wait_async(step))])
    with held_interrupts():
        thread.start()
    try:
        return promise.result()
    finally:
        promise.exception()  # After Ctrl-C too, no tool is left running.


async def _wait_async(step: Promise[Any] | Blocking | Await) -> Any:
    if isinstance(step, Await):
        return await step.awaitable
    if isinstance(step, Promise):
        return await _outcome(step)
    if step.caller:
        return await step.caller.run(step.function)
    import asyncio

    work = asyncio.ensure_future(asyncio.to_thread(step.function))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        work.add_done_callback(functools.partial(_discard, step))
        raise


async def _outcome(promise: Promise[_T]) -> _T:
    if not promise.done():
        import asyncio

        loop, done = asyncio.get_running_loop(), asyncio.Event()
        promise.when_done(lambda: wake(done.set, loop.call_soon_threadsafe))
        await done.wait()
    return promise.result()


def _discard(step: Blocking, work: asyncio.Future[Any]) -> None:
    if not work.cancelled() and work.exception() is None and step.discard:
        work.get_loop().run_in_executor(None, step.discard, work.result())
