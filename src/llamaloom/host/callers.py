"""The client behind a request, for fair scheduling and for cancellation.

It is a context variable because the server calls the library through its public methods, and the
readers lie deep below those: in the engine's jobs, the template's sandbox and the grammar compiler.
"""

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
    """One client's request. `run` makes its pure calls, those that change nothing, on a thread."""

    run: Callable[[Callable[[], Any]], Awaitable[Any]]
    id: int = field(default_factory=_ids.__next__)
    left: bool = False
    # In characters. A longer prompt cannot fit, so its rendering is stopped.
    longest_prompt: float = math.inf
    # The compiles for which `NotYet` was raised. The repeated call finds their results here.
    awaited: dict[Hashable, Any] = field(default_factory=dict)


class Left(BaseException):
    """Stops the work of a client that has disconnected."""


class NotYet(BaseException):
    """Frees a pure call's thread during a slow compile.

    The server repeats the call once `promise` is done, or after `seconds`.
    """

    def __init__(self, promise: Promise[Any], seconds: float) -> None:
        self.promise, self.seconds = promise, seconds


_current: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)


def current_caller() -> Caller | None:
    """None outside a server's request."""
    return _current.get()


def caller_id() -> int | None:
    """The id by which the scheduler groups the jobs of one request."""
    return caller.id if (caller := _current.get()) else None


@contextmanager
def working_for(caller: Caller) -> Iterator[None]:
    """Make `caller` current for the block and all that it starts. Afterwards it counts as gone."""
    token = _current.set(caller)
    try:
        yield
    finally:
        caller.left = True
        _current.reset(token)


def stop_if_left() -> None:
    """Raise `Left` if the client has gone. A long pure call checks this in its loops."""
    if (caller := _current.get()) and caller.left:
        raise Left


async def off_loop(function: Callable[[], _T]) -> _T:
    """Make a pure call on a thread. It may be repeated, or dropped if the client leaves first."""
    import asyncio

    caller = _current.get()
    result: _T = await (caller.run if caller else asyncio.to_thread)(function)
    return result
