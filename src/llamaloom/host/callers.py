"""The client behind a request, for fair scheduling and for cancellation."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

_T = TypeVar("_T")


class Runner(Protocol):
    """Makes a call on a thread. If its task is cancelled before that, it is never made."""

    def __call__(self, function: Callable[[], _T], /) -> Awaitable[_T]: ...


class Left(BaseException):
    """Stops the work of a client that has disconnected."""


def _to_thread(function: Callable[[], _T], /) -> Awaitable[_T]:
    import asyncio

    return asyncio.to_thread(function)


@dataclass(eq=False)
class Caller:
    """One request to the server. The scheduler groups its jobs by `id`."""

    id: int | None = None
    run: Runner = _to_thread
    # In characters. A longer prompt cannot fit, so its rendering is stopped.
    longest_prompt: float = math.inf
    # How long it may wait for all its grammars.
    grammar_seconds: float = math.inf
    left: bool = False

    def stop_if_left(self) -> None:
        """Raise `Left` if the client has gone."""
        if self.left:
            raise Left

    def each(self, items: Iterable[_T]) -> Iterator[_T]:
        """`items`, with `stop_if_left` before each."""
        for item in items:
            self.stop_if_left()
            yield item


LOCAL = Caller()
"""A program that calls the library itself. It has no limits, and never disconnects."""
