"""Puts the routes together, behind the API key."""

from __future__ import annotations

import hashlib
import hmac
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import llamaloom as ll
from llamaloom.server import status
from llamaloom.server.errors import Refusal
from llamaloom.server.exchange import Exchange
from llamaloom.server.limits import Limits
from llamaloom.server.metrics import Metrics
from llamaloom.server.routes import ROUTES, Handler, wire_for
from llamaloom.server.service import Queue, Served, Service
from llamaloom.server.store import Store


def create_app(
    llm: ll.AsyncLLM | None = None,
    *,
    embedder: ll.AsyncEmbedder | None = None,
    reranker: ll.AsyncReranker | None = None,
    model_name: str | None = None,
    embedding_model_name: str | None = None,
    rerank_model_name: str | None = None,
    api_key: str | None = None,
    cors_origins: Iterable[str] = (),
    limits: Limits | None = None,
) -> FastAPI:
    """An ASGI app that serves the LLM and the encoders given. Run it, or mount it in your own.

    Its lifespan opens those that are not open, and closes only them. A mounted app has no
    lifespan, so open them yourself: until then their routes answer 503. The names default to those
    of the model files. With `api_key`, every route but `/health` needs it: as a bearer token or,
    from Anthropic's clients, as `x-api-key`.
    """
    _check_engines(llm=llm, embedder=embedder, reranker=reranker)
    if api_key is not None and not (isinstance(api_key, str) and api_key.strip()):
        raise ll.InputError("The API key must be text that is not empty.")
    limits = limits or Limits()
    service = Service(
        Served(llm, model_name, "generating model", limits),
        Served(embedder, embedding_model_name, "embedding model", limits),
        Served(reranker, rerank_model_name, "rerank model", limits),
        Queue(limits.max_queue),
        Store(limits.max_stored_bytes),
        limits,
        Metrics(llm, embedder, reranker),
        int(time.time()),
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for served in service.served:
                if served.loading and served.given is not None:
                    await stack.enter_async_context(served.given)
            yield

    app = FastAPI(title="llamaloom", openapi_url=None, lifespan=lifespan, redirect_slashes=False)
    key = None if api_key is None else _digest(api_key.strip().encode(errors="surrogateescape"))
    for method, path, handler in ROUTES:
        endpoint = _Endpoint(service, path, handler, None if handler is status.health else key)
        app.router.routes.append(Route(path, endpoint, methods=[method], name=path))
    app.add_exception_handler(HTTPException, _no_route)
    origins = [cors_origins] if isinstance(cors_origins, str) else list(cors_origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in origins],
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
    return app


@dataclass(frozen=True, eq=False)
class _Endpoint:
    """One route, as an ASGI app. `key` is the digest of the API key that it needs."""

    service: Service
    path: str
    handler: Handler
    key: bytes | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire = wire_for(self.path, Headers(scope=scope))
        exchange = Exchange(scope, receive, send, self.service.limits, wire)
        metrics, posted = self.service.metrics, scope["method"] == "POST"
        metrics.open_requests.inc(posted)
        try:
            await exchange.run(self._serve(exchange, posted))
        finally:
            metrics.open_requests.dec(posted)
            metrics.answers.labels(self.path, exchange.status).inc()

    async def _serve(self, exchange: Exchange, posted: bool) -> None:
        headers = exchange.headers
        if self.key is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            header = exchange.wire.key_header
            given = [token if scheme.lower() == "bearer" else "", headers.get(header or "", "")]
            digests = (_digest(key.strip().encode("latin-1")) for key in given)
            if not any(hmac.compare_digest(digest, self.key) for digest in digests):
                form = f"{header}: KEY" if header else "Authorization: Bearer KEY"
                message = f"The API key is missing or wrong. Send it as: {form}"
                raise Refusal(message, status=401, code="invalid_api_key")
        # Any web page may post a form or plain text to any address. JSON needs CORS's consent.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if posted and "origin" in headers and media_type != "application/json":
            raise Refusal("A browser must send Content-Type: application/json.", status=415)
        await self.handler(self.service, exchange)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


def _check_engines(**engines: object) -> None:
    if all(engine is None for engine in engines.values()):
        raise ll.InputError("There is nothing to serve. Pass llm, embedder or reranker.")
    kinds = (ll.AsyncLLM, ll.AsyncEmbedder, ll.AsyncReranker)
    for (name, engine), kind in zip(engines.items(), kinds, strict=True):
        if engine is not None and not isinstance(engine, kind):
            raise ll.InputError(f"{name} must be an {kind.__name__}, not {type(engine).__name__}.")


async def _no_route(request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
    if error.status_code == 404:
        routes = ", ".join(f"{method} {path.replace(':path', '')}" for method, path, _ in ROUTES)
        message += (
            f" The routes are {routes}."
            " An OpenAI client's base URL ends in /v1, and an Anthropic client's does not."
        )
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    body = wire_for(path, request.headers).error_body(Refusal(message, status=error.status_code))
    return JSONResponse(body, error.status_code, error.headers)
