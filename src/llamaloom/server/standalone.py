"""Runs the app under uvicorn: listen, load, serve, and finish what is running on a signal."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

import llamaloom as ll
from llamaloom.server.models.pool import ModelPool

# Once the engines have closed, the time that their errors get to reach the clients.
_LAST_WORDS_SECONDS = 2
# Longer than clients keep an idle connection, so that it is not closed under a new request.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    """Take the address, so that a port in use is reported before any model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = "it is in use. Choose another --port" if taken else str(error)
        raise ll.InputError(f"Cannot listen on port {port} of {host!r}: {cause}.") from None
    # Connections inherit this. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(
    app: ASGIApp,
    pool: ModelPool,
    listener: socket.socket,
    *,
    on_ready: Callable[[], object],
    shutdown_seconds: float,
    access_log: bool,
) -> None:
    """Serve until SIGTERM or SIGINT. The app answers 503 while its first models load."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        # Unlike httptools, it limits the size of headers.
        http="h11",
        ws="none",
        access_log=access_log,
        log_config=None,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)

    async def load() -> None:
        await pool.start()
        on_ready()

    serving = asyncio.ensure_future(server.serve([listener]))
    loading = asyncio.ensure_future(load())
    signalled = asyncio.ensure_future(server.signalled.wait())
    try:
        await _first(None, loading, signalled, serving)
        if loading.done():
            loading.result()
            await _first(None, signalled, serving)
    finally:
        loading.cancel()
        signalled.cancel()
        server.should_exit = True
        hurried = asyncio.ensure_future(server.hurried.wait())
        await _first(shutdown_seconds, serving, hurried)
        hurried.cancel()
        # Requests that are still running end with a 503, or with an error event in their stream.
        await pool.stop()
        await _first(_LAST_WORDS_SECONDS, serving)
        # Those left belong to clients that do not read or do not write.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(serving, _LAST_WORDS_SECONDS)


class _Server(uvicorn.Server):
    """A signal is an orderly way to stop, so it is not raised again afterwards."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.signalled = asyncio.Event()
        self.hurried = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        event = self.hurried if self.should_exit else self.signalled
        self.should_exit = True
        self._loop.call_soon_threadsafe(event.set)


async def _first(timeout: float | None, *tasks: asyncio.Future[Any]) -> None:
    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
