"""Whom a server's work is for, so that it takes turns with others' and stops when they leave."""

from __future__ import annotations

import contextvars
import itertools
import math
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llamaloom.host.promise import Promise

_T = TypeVar("_T")
_ids = itertools.count()


@dataclass(eq=False)
class Caller:
    """One client's request. `run` takes its pure calls off the event loop."""

    run: Callable[[Callable[[], Any]], Awaitable[Any]]
    id: int = field(default_factory=_ids.__next__)
    left: bool = False
    # The characters past which a prompt cannot fit, and so is not worth finishing.
    longest_prompt: float = math.inf
    # Work that a call was put off for, where the call finds it when it is made again.
    awaited: dict[Hashable, Any] = field(default_factory=dict)


class Left(BaseException):
    """Ends work that nobody waits for any more."""


class NotYet(BaseException):
    """A pure call gives up its thread. It is made again after `promise`, or after `seconds`."""

    def __init__(self, promise: Promise[Any], seconds: float) -> None:
        self.promise, self.seconds = promise, seconds


_current: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)


def current_caller() -> Caller | None:
    """None outside a server's request."""
    return _current.get()


def caller_id() -> int | None:
    """What the jobs of one request have in common."""
    return caller.id if (caller := _current.get()) else None


@contextmanager
def working_for(caller: Caller) -> Iterator[None]:
    """The block, and the tasks and pure calls that it starts, are `caller`'s. Then it has left."""
    token = _current.set(caller)
    try:
        yield
    finally:
        caller.left = True
        _current.reset(token)


def stop_if_left() -> None:
    """For the loops of a long pure call."""
    if (caller := _current.get()) and caller.left:
        raise Left


async def off_loop(function: Callable[[], _T]) -> _T:
    """Make a call that changes nothing on a thread. It may be made again, or not at all."""
    import asyncio

    caller = _current.get()
    result: _T = await (caller.run if caller else asyncio.to_thread)(function)
    return result
