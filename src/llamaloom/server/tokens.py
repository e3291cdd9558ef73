"""`/tokenize` and `/detokenize`, for clients of llama-server and of vLLM."""

from __future__ import annotations

import asyncio

import llamaloom as ll
from llamaloom.server.bodies import Body, TokenIds
from llamaloom.server.exchange import Exchange
from llamaloom.server.service import Service


class _TokenizeBody(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True

    aliases = {  # noqa: RUF012
        "prompt": "content",
        "text": "content",
        "add_special_tokens": "add_special",
    }
    refused = {"messages": (), "with_pieces": (False,), "return_token_strs": (False,)}  # noqa: RUF012


class _DetokenizeBody(Body):
    tokens: TokenIds


async def tokenize(service: Service, exchange: Exchange) -> None:
    """Split text into token ids."""
    body = await _TokenizeBody.read(exchange, service.limits)
    model = _model(service, body.model)
    add_bos = body.add_special and model.special_tokens.adds_bos
    with service.tokenizing.place(exchange):
        tokens = await asyncio.to_thread(
            model.tokenize, body.content, add_bos=add_bos, parse_special=body.parse_special
        )
    await exchange.reply({"tokens": tokens, "count": len(tokens)})


async def detokenize(service: Service, exchange: Exchange) -> None:
    """Join token ids into text, with their control tokens."""
    body = await _DetokenizeBody.read(exchange, service.limits)
    model = _model(service, body.model)
    with service.tokenizing.place(exchange):
        text = await asyncio.to_thread(model.detokenize, body.tokens, special=True)
    await exchange.reply({"content": text, "prompt": text})


def _model(service: Service, name: str) -> ll.Model:
    """The model of that name, or else the first."""
    served = next((one for one in service.served if one.name == name), service.served[0])
    model: ll.Model = served.engine.model
    return model
