"""`/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

from functools import partial

from llamaloom.server.anthropic.body import MessagesBody
from llamaloom.server.anthropic.writer import MessageWriter
from llamaloom.server.context import RouteContext
from llamaloom.server.generation.chat_fields import check_prompt, check_tools
from llamaloom.server.generation.reply import rendered, reply
from llamaloom.server.http.bodies import off_loop_if_large
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.wire import Json


async def create(context: RouteContext, exchange: Exchange) -> None:
    """Answer a conversation."""
    llm = context.llm
    body = await MessagesBody.read_for(context, exchange)
    messages, keywords = await off_loop_if_large(exchange, partial(_chat, body, context))
    writer = MessageWriter(llm.model, context.model.name, body.max_tokens)
    await reply(context, exchange, messages, keywords, writer, stream=body.stream)


async def count_tokens(context: RouteContext, exchange: Exchange) -> None:
    """Count the tokens of the prompt that `create` would make. Nothing is computed."""
    llm = context.llm
    body = await MessagesBody.read(exchange, context.limits)
    messages, keywords = await off_loop_if_large(exchange, partial(_chat, body, context))
    keywords = context.model.presets.for_chat(messages, keywords)
    with context.tokenizing.place():
        prompt = await context.caller.run(partial(rendered, llm, messages, keywords))
    await exchange.reply({"input_tokens": len(prompt.tokens)})


def _chat(body: MessagesBody, context: RouteContext) -> tuple[list[Json], Json]:
    messages, keywords = body.chat()
    # Messages may have added tools.
    check_tools("tools", keywords["tools"] or (), context.limits)
    check_prompt("messages", messages, keywords, context.llm.context_size)
    return messages, keywords
