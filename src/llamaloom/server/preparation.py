"""The threads that parse, render, tokenize and write for requests, so that the loop need not."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar, get_args

from llamaloom.host.callers import Runner
from llamaloom.host.cpus import usable_cpus
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.limits import SMALL_BODY

_T = TypeVar("_T")
Cost = Literal["plain", "grammar", "large"]

_MOST_THREADS = 8
_GRAMMAR_FIELDS = (
    *("tools", "response_format", "grammar", "regex"),
    *("text", "output_config", "output_format", "format"),
)


class Preparation:
    """A thread pool for each class of request, so a plain one never waits behind a costly one."""

    def __init__(self) -> None:
        threads = max(2, min(usable_cpus(), _MOST_THREADS))
        self._pools = {
            cost: ThreadPoolExecutor(threads, f"llamaloom-{cost}") for cost in get_args(Cost)
        }

    def runner(self, cost: Cost) -> Runner:
        """`run` for one request, which has one thread at a time however many choices it has."""
        turn = asyncio.Lock()

        async def run(function: Callable[[], _T]) -> _T:
            async with turn:
                return await self.run(cost, function)

        return run

    async def run(self, cost: Cost, function: Callable[[], _T]) -> _T:
        """Make a call on one of the threads for `cost`."""
        return await asyncio.wrap_future(self._pools[cost].submit(function))


def cost_of(exchange: Exchange) -> Cost:
    """Which threads prepare a request, judged by its body."""
    if any(map(exchange.fields.get, _GRAMMAR_FIELDS)):
        return "grammar"
    large = exchange.size > SMALL_BODY or exchange.fields.get("previous_response_id")
    return "large" if large else "plain"
