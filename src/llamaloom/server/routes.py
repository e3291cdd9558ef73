"""The routes. A new one is a handler and a line of `ROUTES`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from llamaloom.server import status, tokens
from llamaloom.server.anthropic import messages
from llamaloom.server.anthropic.wire import ANTHROPIC
from llamaloom.server.context import RouteContext
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.wire import Wire
from llamaloom.server.models.kinds import Kind
from llamaloom.server.openai import chat, completions, encoders
from llamaloom.server.openai.responses import handlers as responses
from llamaloom.server.openai.wire import OPENAI, RESPONSES


@dataclass(frozen=True)
class Route:
    """The handler of a POST finds a model leased: one of `kind`, or with None one of any."""

    method: str
    path: str
    handler: Callable[[RouteContext, Exchange], Awaitable[None]]
    kind: Kind | None = None


ROUTES = (
    Route("POST", "/v1/chat/completions", chat.chat_completions, Kind.GENERATOR),
    Route("POST", "/v1/completions", completions.completions, Kind.GENERATOR),
    Route("POST", "/v1/responses", responses.create, Kind.GENERATOR),
    Route("GET", "/v1/responses/{id}", responses.retrieve),
    Route("DELETE", "/v1/responses/{id}", responses.delete),
    Route("POST", "/v1/messages", messages.create, Kind.GENERATOR),
    Route("POST", "/v1/messages/count_tokens", messages.count_tokens, Kind.GENERATOR),
    Route("POST", "/v1/embeddings", encoders.embeddings, Kind.EMBEDDER),
    Route("POST", "/v1/rerank", encoders.rerank, Kind.RERANKER),
    Route("POST", "/v2/rerank", encoders.rerank, Kind.RERANKER),
    Route("POST", "/tokenize", tokens.tokenize),
    Route("POST", "/detokenize", tokens.detokenize),
    Route("GET", "/v1/models", status.models),
    Route("GET", "/v1/models/{name:path}", status.model),
    Route("GET", "/health", status.health),
    Route("GET", "/metrics", status.metrics),
)
_WIRES = {"/v1/responses": RESPONSES, "/v1/messages": ANTHROPIC}


def wire_for(path: str, headers: Mapping[str, str]) -> Wire:
    """The protocol of a request. Where the path does not say, Anthropic's clients have a header."""
    default = ANTHROPIC if "anthropic-version" in headers and "completions" not in path else OPENAI
    return next((wire for start, wire in _WIRES.items() if path.startswith(start)), default)
