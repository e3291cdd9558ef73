"""`/api/chat` and `/api/generate`. With nothing to answer, they load or unload the model."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import llamaloom as ll
from llamaloom.chat.overflow import drop_oldest
from llamaloom.server.context import RouteContext
from llamaloom.server.generation.chat_fields import check_prompt
from llamaloom.server.generation.reply import relay, rendered
from llamaloom.server.http.bodies import check_length, off_loop_if_large
from llamaloom.server.http.errors import Refusal, unsupported
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.wire import Json
from llamaloom.server.models.kinds import Kind
from llamaloom.server.ollama.body import ChatRequest, GenerateRequest, OllamaBody
from llamaloom.server.ollama.history import as_messages
from llamaloom.server.ollama.keep_alive import keep_seconds
from llamaloom.server.ollama.writer import ChunkWriter, chunk

_Answer = Callable[[RouteContext, Exchange], Awaitable[None]]


async def chat(context: RouteContext, exchange: Exchange) -> None:
    """Answer a conversation."""
    await _serve(context, exchange, _chat, ("messages",))


async def generate(context: RouteContext, exchange: Exchange) -> None:
    """Answer one prompt, continue it as it is, or fill in the text before a suffix."""
    await _serve(context, exchange, _generate, ("prompt", "suffix", "images"))


async def _serve(
    context: RouteContext, exchange: Exchange, answer: _Answer, inputs: tuple[str, ...]
) -> None:
    keep = keep_seconds(exchange.fields)
    empty = all(exchange.fields.get(name) in (None, "", []) for name in inputs)
    if empty and keep == 0:
        # Ollama's clients unload an embedding model through these routes too.
        await context.pool.dismiss(context.find(exchange, None))
        return await exchange.reply(chunk(exchange) | {"done": True, "done_reason": "unload"})
    async with context.lease(exchange, Kind.GENERATOR, keep) as leased:
        if empty:
            return await exchange.reply(chunk(exchange) | {"done": True, "done_reason": "load"})
        return await answer(leased, exchange)


async def _chat(context: RouteContext, exchange: Exchange) -> None:
    body = await ChatRequest.read_for(context, exchange)
    messages = await off_loop_if_large(exchange, partial(as_messages, body.messages))
    await _reply(context, exchange, body, messages)


async def _generate(context: RouteContext, exchange: Exchange) -> None:
    llm = context.llm
    body = await GenerateRequest.read_for(context, exchange)
    if body.templated:
        messages = await off_loop_if_large(exchange, partial(body.messages, context.limits))
        return await _reply(context, exchange, body, messages)
    check_length("prompt", len(body.prompt.encode()) + len(body.suffix.encode()), llm.context_size)
    if body.raw:
        start = partial(llm.stream_complete, body.prompt, parse_special=True, **body.keywords(0))
    elif llm.model.special_tokens.infill_middle is None:
        raise unsupported("suffix", "This model has no fill-in-the-middle tokens.")
    else:
        start = partial(llm.stream_infill, body.prompt, body.suffix, **body.keywords(0))
    return await relay(context, exchange, start, ChunkWriter(context, exchange), stream=body.stream)


async def _reply(
    context: RouteContext, exchange: Exchange, body: OllamaBody, messages: list[Json]
) -> None:
    keywords = context.model.presets.for_chat(messages, body.chat_keywords(messages))
    with context.model.queue.place(sequences=context.llm.sequences):
        fit = partial(_fitted, context.llm, body, messages, keywords)
        kept, prompt = await context.caller.run(fit)
    history = kept if isinstance(body, GenerateRequest) else None
    writer = ChunkWriter(context, exchange, history, len(messages) - len(kept))
    start = partial(context.llm.stream_chat, prompt, **keywords)
    await relay(context, exchange, start, writer, stream=body.stream)


def _fitted(
    llm: ll.AsyncLLM, body: OllamaBody, messages: list[Json], keywords: Json
) -> tuple[list[Json], Any]:
    """Refuse what the model cannot honour, and drop the oldest turns that do not fit, as Ollama.

    Also gives the prompt of what is kept, which `stream_chat` takes in place of messages.
    """
    size = llm.context_size
    check_prompt("messages", messages, keywords, size)
    if body.think and not llm._open._requests.chat_format.reasons:
        raise unsupported("think", "This model does not reason.")
    turns = sum(message["role"] == "user" for message in messages)
    prompt = rendered(llm, messages, keywords)
    tokens, limit = len(prompt.tokens), min(size, body.num_ctx) if body.num_ctx > 0 else size
    if tokens < limit or (body.num_ctx <= size and (turns < 2 or not body.truncate)):
        return messages, prompt
    if body.num_ctx > size:
        raise Refusal(
            f"num_ctx is {body.num_ctx:,} and the prompt has {tokens:,} tokens, but this model is "
            f"served with a context of {size:,}. Start the server with a larger --context-size.",
            "num_ctx",
            code="context_length_exceeded",
        )
    kept = drop_oldest(messages, lambda some: len(rendered(llm, some, keywords).tokens), limit - 1)
    return kept, rendered(llm, kept, keywords)
