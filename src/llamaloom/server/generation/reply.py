"""Runs one reply to a conversation, for a protocol whose answer is a list of typed parts."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import llamaloom as ll
from llamaloom.chat.format import ChatConfig, Prompt
from llamaloom.grammar.schema.convert import serialize
from llamaloom.host import checks
from llamaloom.server.context import RouteContext
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.wire import Json


class Writer(Protocol):
    """Builds an answer from the library's events, and yields the protocol's events as it goes.

    Each is sent before the next is asked for, so it may hold a part that is still growing.
    """

    def opening(self, prompt_tokens: int) -> Iterator[Json]:
        """Before the first token."""

    def keep_alive(self) -> Json:
        """An event that adds nothing, and that clients count as a sign of life."""

    def add(self, event: ll.Event) -> Iterator[Json]:
        """For more of the reply."""

    def closing(self, result: ll.Result) -> Iterator[Json]:
        """After the last token."""

    def failure(self, refusal: Refusal) -> Iterator[Json]:
        """In place of `closing`."""

    def whole(self) -> Json:
        """The answer to a request that is not streamed."""


async def reply(
    context: RouteContext,
    exchange: Exchange,
    messages: list[Json],
    keywords: Json,
    writer: Writer,
    *,
    stream: bool,
) -> None:
    """Answer a conversation, and send what `writer` makes of it."""
    keywords = context.model.presets.for_chat(messages, keywords)
    start = partial(context.llm.stream_chat, messages, **keywords)
    await relay(context, exchange, start, writer, stream=stream)


async def relay(
    context: RouteContext,
    exchange: Exchange,
    start: Callable[[], ll.AsyncStream[ll.Event, ll.Result]],
    writer: Writer,
    *,
    stream: bool,
) -> None:
    """`reply` for any generation."""
    frame = exchange.wire.frame

    async def send(events: Iterator[Json]) -> None:
        for event in events:
            if stream:
                await exchange.event(frame(event))

    async def follow(events: ll.AsyncStream[ll.Event, ll.Result]) -> ll.Result:
        async for event in events:
            await send(writer.add(event))
        return events.result

    with context.model.queue.place(sequences=context.llm.sequences):
        async with start() as events:
            if stream:
                await exchange.stream(
                    lambda error: b"".join(map(frame, writer.failure(error))),
                    keep_alive=lambda: frame(writer.keep_alive()),
                )
            await send(writer.opening(events._started.prompt_tokens))
            result = await even_if_cut_off(follow(events))
        context.observe(result)
        await send(writer.closing(result))
        if not stream:
            await exchange.reply(writer.whole())


async def even_if_cut_off(generation: Coroutine[Any, Any, ll.Result]) -> ll.Result:
    """Output that was cut off is an error in the library, and an answer over HTTP."""
    try:
        return await generation
    except (ll.IncompleteError, ll.ContextOverflowError) as error:
        if not isinstance(error.result, ll.Result):
            raise
        return replace(error.result, finish_reason="length")


def rendered(llm: ll.AsyncLLM, messages: list[Json], keywords: Json) -> Prompt:
    """A chat's prompt, whether or not it fits. No event loop may call this."""
    given = {name: value for name, value in keywords.items() if value is not None}
    config, salt = checks.parse(ChatConfig(), given), given.get("cache_salt", "")
    # The schema's text is all that a prompt shows, so its grammar is not made.
    schema = serialize(given["schema"]) if "schema" in given else None
    return llm._open._requests.chat_format.prompt(messages, config, schema, salt, llm._caller)


def reasoning_tokens(model: ll.Model, result: ll.Result) -> int:
    """How many of the tokens were written by the end of the reasoning."""
    if not result.reasoning:
        return 0
    pieces = [model.token_bytes(token, special=True) for token in result.tokens]
    thought = result.reasoning.encode()
    end = max(0, b"".join(pieces).find(thought)) + len(thought)
    return min(len(pieces), bisect_left(list(accumulate(map(len, pieces))), end) + 1)
