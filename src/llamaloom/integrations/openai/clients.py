"""Makes clients whose requests go straight to the server's routes."""

from __future__ import annotations

from typing import Any, TypeVar

import httpx2
import openai
from starlette.types import ASGIApp

import llamaloom as ll
from llamaloom.api.drivers.resource import AsyncResource
from llamaloom.integrations.openai.transport import AsyncTransport, Transport
from llamaloom.server import Limits, create_app

_View = TypeVar("_View", bound=AsyncResource[Any])

# The name can never resolve, so a framework that only copies the address reaches nobody.
_SETTINGS: dict[str, Any] = {
    "base_url": "http://llamaloom.invalid/v1",
    "api_key": "unused",
    "max_retries": 0,
    "timeout": None,
}
# Your own program is no stranger: it may pause between reads, and queue as much as the LLM takes.
_LIMITS = Limits(stall_seconds=365 * 86_400, max_queue=16_384, max_answer_bytes=1 << 40)


def client(
    llm: ll.LLM | ll.AsyncLLM | None = None,
    *,
    embedder: ll.Embedder | ll.AsyncEmbedder | None = None,
) -> openai.OpenAI:
    """An `openai.OpenAI` that is answered by `llm` and `embedder`, which stay yours to close."""
    http = httpx2.Client(transport=Transport(_app(llm, embedder)), trust_env=False)
    return openai.OpenAI(http_client=http, **_SETTINGS)


def async_client(
    llm: ll.LLM | ll.AsyncLLM | None = None,
    *,
    embedder: ll.Embedder | ll.AsyncEmbedder | None = None,
) -> openai.AsyncOpenAI:
    """`client`, as an `openai.AsyncOpenAI`. Its requests run on the caller's event loop."""
    http = httpx2.AsyncClient(transport=AsyncTransport(_app(llm, embedder)), trust_env=False)
    return openai.AsyncOpenAI(http_client=http, **_SETTINGS)


def _app(llm: object, embedder: object) -> ASGIApp:
    return create_app(
        _view("llm", llm, ll.LLM, ll.AsyncLLM),
        embedder=_view("embedder", embedder, ll.Embedder, ll.AsyncEmbedder),
        limits=_LIMITS,
    )


def _view(name: str, given: object, kind: type[Any], view: type[_View]) -> _View | None:
    if given is None or isinstance(given, view):
        return given
    if not isinstance(given, kind):
        raise ll.InputError(
            f"{name} must be an {kind.__name__} or an {view.__name__}, not {type(given).__name__}."
        )
    return view._over(given)
