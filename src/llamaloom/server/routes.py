"""The routes. A new one is a handler and a line of `ROUTES`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping

from llamaloom.server import status, tokens
from llamaloom.server.anthropic import messages
from llamaloom.server.anthropic.wire import ANTHROPIC
from llamaloom.server.exchange import Exchange
from llamaloom.server.openai import chat, completions, encoders
from llamaloom.server.openai.responses import handlers as responses
from llamaloom.server.openai.wire import OPENAI, RESPONSES
from llamaloom.server.service import Service
from llamaloom.server.wire import Wire

Handler = Callable[[Service, Exchange], Awaitable[None]]

ROUTES: tuple[tuple[str, str, Handler], ...] = (
    ("POST", "/v1/chat/completions", chat.chat_completions),
    ("POST", "/v1/completions", completions.completions),
    ("POST", "/v1/responses", responses.create),
    ("GET", "/v1/responses/{id}", responses.retrieve),
    ("DELETE", "/v1/responses/{id}", responses.delete),
    ("POST", "/v1/messages", messages.create),
    ("POST", "/v1/messages/count_tokens", messages.count_tokens),
    ("POST", "/v1/embeddings", encoders.embeddings),
    ("POST", "/v1/rerank", encoders.rerank),
    ("POST", "/v2/rerank", encoders.rerank),
    ("POST", "/tokenize", tokens.tokenize),
    ("POST", "/detokenize", tokens.detokenize),
    ("GET", "/v1/models", status.models),
    ("GET", "/v1/models/{name:path}", status.model),
    ("GET", "/health", status.health),
    ("GET", "/metrics", status.metrics),
)
_WIRES = {"/v1/responses": RESPONSES, "/v1/messages": ANTHROPIC}


def wire_for(path: str, headers: Mapping[str, str]) -> Wire:
    """The protocol of a request. Where the path does not say, Anthropic's clients have a header."""
    default = ANTHROPIC if "anthropic-version" in headers and "completions" not in path else OPENAI
    return next((wire for start, wire in _WIRES.items() if path.startswith(start)), default)
