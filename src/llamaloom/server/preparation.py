"""The threads that parse, render, tokenize and write for requests, so that the loop need not."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal, TypeVar, get_args

from llamaloom.api.drivers.flow import run_async, wait_for
from llamaloom.host.callers import NotYet
from llamaloom.host.cpus import usable_cpus
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.limits import MAX_PREPARATION_SECONDS, SMALL_BODY

_T = TypeVar("_T")
Lane = Literal["plain", "grammar", "large"]

_MOST_THREADS = 8
_GRAMMAR_FIELDS = (
    *("tools", "response_format", "grammar", "regex"),
    *("text", "output_config", "output_format"),
)


class Preparation:
    """Each lane has threads of its own, so a plain request never waits behind a costly one."""

    def __init__(self) -> None:
        threads = max(2, min(usable_cpus(), _MOST_THREADS))
        self._pools = {
            lane: ThreadPoolExecutor(threads, f"llamaloom-{lane}") for lane in get_args(Lane)
        }

    def runner(self, lane: Lane) -> Callable[[Callable[[], _T]], Awaitable[_T]]:
        """`run` for one request, which has one thread at a time however many choices it has."""
        turn = asyncio.Lock()

        async def run(function: Callable[[], _T]) -> _T:
            async with turn:
                return await self.run(lane, function)

        return run

    async def run(self, lane: Lane, function: Callable[[], _T]) -> _T:
        """Make a call that changes nothing. While it waits for a grammar, it holds no thread."""
        loop, pool = asyncio.get_running_loop(), self._pools[lane]
        deadline = time.monotonic() + MAX_PREPARATION_SECONDS
        while True:
            try:
                return await loop.run_in_executor(pool, contextvars.copy_context().run, function)
            except NotYet as wait:
                promise, seconds = wait.promise, wait.seconds
            if time.monotonic() > deadline:
                raise Refusal(
                    f"The request's grammars did not compile within {MAX_PREPARATION_SECONDS} "
                    "seconds in all, which is the limit. Send fewer or simpler ones.",
                    code="invalid_grammar",
                )
            # The call meets the outcome when it is made again.
            with suppress(Exception):
                await asyncio.wait_for(run_async(wait_for(promise)), seconds)


def lane_for(exchange: Exchange) -> Lane:
    """The lane of a request whose body has been read."""
    if any(map(exchange.fields.get, _GRAMMAR_FIELDS)):
        return "grammar"
    large = exchange.size > SMALL_BODY or exchange.fields.get("previous_response_id")
    return "large" if large else "plain"
