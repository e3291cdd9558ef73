"""One replica: the server's ASGI app, called through a deployment handle."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from typing import Any

from ray import serve
from starlette.types import Message

import llamaloom as ll
from llamaloom.integrations.ray.affinity import home_of
from llamaloom.integrations.ray.resources import with_threads
from llamaloom.integrations.ray.settings import Settings
from llamaloom.server import create_app
from llamaloom.server.store import HOME

REPLICA_HEADER = b"x-llamaloom-replica"


class Replica:
    """Ray awaits both the constructor and the destructor of a deployment."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._stack = AsyncExitStack()
        self._name: str = serve.get_replica_context().replica_id.unique_id
        options = with_threads(settings.options)
        for_all = ("threads", "gpu_layers", "kernels")
        common = {name: options[name] for name in for_all if name in options}
        source, embedding, rerank = settings.model, settings.embedding_model, settings.rerank_model
        llm = ll.AsyncLLM(source, **options) if source else None
        embedder = ll.AsyncEmbedder(embedding, **common) if embedding else None
        reranker = ll.AsyncReranker(rerank, **common) if rerank else None
        self._engines = [engine for engine in (llm, embedder, reranker) if engine is not None]
        if isinstance(options["threads"], int):
            # The engines share the replica's CPUs, rather than each taking that many.
            ll.set_thread_limit(options["threads"])
        self._app = create_app(
            llm,
            embedder=embedder,
            reranker=reranker,
            model_name=settings.model_name or _hub_name(source),
            embedding_model_name=_hub_name(embedding),
            rerank_model_name=_hub_name(rerank),
            api_key=settings.api_key,
            cors_origins=settings.cors_origins,
            allowed_hosts=settings.allowed_hosts,
            limits=settings.limits,
        )
        await self._stack.enter_async_context(self._app.router.lifespan_context(self._app))

    async def __del__(self) -> None:
        await self._stack.aclose()

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if any(engine.closed for engine in self._engines):
            raise ll.ClosedError("An engine of this replica has closed.")

    async def answer(self, scope: Mapping[str, Any], body: bytes) -> list[Message]:
        """All the ASGI messages of an answer."""
        return [message async for ready in self.stream(scope, body) for message in ready]

    async def stream(
        self, scope: Mapping[str, Any], body: bytes, prefix: object = None, home: object = None
    ) -> AsyncIterator[list[Message]]:
        """The ASGI messages of an answer, as many at a time as are ready.

        `prefix` and `home` are for the router. Cancelling the call cancels the generation.
        """
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        ready: list[Message] = []
        news = asyncio.Event()

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (REPLICA_HEADER, self._name.encode())]
            ready.append(message)
            news.set()

        own = {**scope, HOME: home_of(self._name)}
        work = asyncio.ensure_future(self._app(own, incoming.get, send))
        work.add_done_callback(lambda _: news.set())
        try:
            while ready or not work.done():
                await news.wait()
                news.clear()
                if ready:
                    taken, ready[:] = ready[:], []
                    yield taken
            work.result()
        finally:
            work.cancel()


def _hub_name(source: str | None) -> str | None:
    """A repository goes by its name. Clients never see a path."""
    return None if source is None or os.path.isabs(source) or source[0] == "~" else source
