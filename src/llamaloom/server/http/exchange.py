"""One request and its answer, on plain ASGI: a token's chunk passes through nothing else."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from llamaloom.host.callers import LOCAL
from llamaloom.host.json_lines import unbroken
from llamaloom.server.http.errors import Refusal, refusal_for
from llamaloom.server.http.limits import KEEP_ALIVE_SECONDS, Limits
from llamaloom.server.http.wire import Wire

# No status goes out to a client that has left. The metrics count it under nginx's number.
GONE = 499
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class _Gone(Exception):
    """The client has disconnected."""


class Exchange:
    """`run` a handler, which may `read` the body and then either `reply` or `stream`."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, limits: Limits, wire: Wire
    ) -> None:
        self.scope = scope
        self.wire = wire
        self.headers = Headers(scope=scope)
        self.status = GONE
        self.began = time.monotonic()
        # Once they are known: the bytes of the body, its JSON, and the name of its model.
        self.size = 0
        self.fields: dict[str, Any] = {}
        self.model = ""
        # Replaced when a model is leased for it.
        self.caller = LOCAL
        self._receive = receive
        self._send = send
        self._limits = limits
        self._error_frame = wire.error_frame
        self._started = False
        self._ended = False
        self._reading = False
        self._waiting_since: float | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._written_at = 0.0
        self._writing = asyncio.Lock()

    async def run(self, handler: Coroutine[Any, Any, None]) -> None:
        """Run `handler`, answer for its errors, and cancel it if the client leaves or stalls."""
        self._work = work = asyncio.ensure_future(self._answer(handler))
        patience = self._limits.stall_seconds
        try:
            while not work.done() and self._stalled_for() < patience:
                await asyncio.wait([work], timeout=patience - self._stalled_for())
        finally:
            unread = self._reading
            for task in filter(None, (self._watcher, self._keeper)):
                task.cancel()
            if work.cancel():
                await asyncio.wait([work])
            handler.close()
        if not work.cancelled():
            work.result()
        elif unread:
            message = f"Nothing more of the body came for {patience:g} s."
            await self._refuse(Refusal(message, status=408, code="body_timeout"))
        elif not self._ended:
            self.status = GONE

    async def read(self) -> bytes:
        """The whole body. From then on, a disconnect cancels the handler."""
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and len(declared) < 100:
            self._check_size(int(declared))
        body, more = bytearray(), True
        while more:
            self._reading, self._waiting_since = True, time.monotonic()
            message = await self._receive()
            self._reading, self._waiting_since = False, None
            if message["type"] != "http.request":
                raise _Gone
            body += message.get("body", b"")
            self._check_size(len(body))
            more = message.get("more_body", False)
        self._watcher = asyncio.ensure_future(self._watch())
        self.size = len(body)
        return bytes(body)

    async def reply(
        self, content: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a whole answer: bytes as they are, and anything else as JSON."""
        body = content if isinstance(content, bytes) else to_json(content)
        known = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, {**known, **(headers or {})})
        await self._end(body)

    async def stream(
        self,
        error_frame: Callable[[Refusal], bytes] | None = None,
        *,
        keep_alive: Callable[[], bytes] | None = None,
    ) -> None:
        """Send the headers of an event stream, which ends when the handler does.

        `error_frame` takes the place of the wire's, where an error must refer to what was sent.
        `keep_alive` makes the event to send when the stream has been silent for a while.
        """
        self._error_frame = error_frame or self._error_frame
        await self._start(200, {"content-type": self.wire.stream_type, **_STREAM_HEADERS})
        if keep_alive:
            self._keeper = asyncio.ensure_future(self._keep_alive(keep_alive))

    async def event(self, frame: bytes) -> None:
        """Send one event. It waits while the client is behind. Several tasks may call it."""
        body = unbroken(frame)
        async with self._writing:
            await self._write({"type": "http.response.body", "body": body, "more_body": True})
            # A burst of events must leave the loop time for other streams, and to see a disconnect.
            await asyncio.sleep(0)

    async def _answer(self, handler: Coroutine[Any, Any, None]) -> None:
        try:
            try:
                await handler
            except _Gone:
                raise
            except Exception as error:
                await self._refuse(refusal_for(error))
            if not self._ended:
                await self._end(self.wire.end)
        except _Gone:
            self.status = GONE

    async def _refuse(self, refusal: Refusal) -> None:
        if self._started:
            self.status = refusal.status
            await self.event(self._error_frame(refusal))
        else:
            await self.reply(self.wire.error_body(refusal), refusal.status, refusal.headers)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        # ASGI reports a disconnect after a complete answer too.
        if not self._ended:
            self._work.cancel()

    async def _keep_alive(self, make_frame: Callable[[], bytes]) -> None:
        with suppress(_Gone):
            while not self._ended:
                silent = 0.0 if self._writing.locked() else time.monotonic() - self._written_at
                if silent < KEEP_ALIVE_SECONDS:
                    await asyncio.sleep(KEEP_ALIVE_SECONDS - silent)
                else:
                    await self.event(make_frame())

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self._started = status, True
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._write({"type": "http.response.start", "status": status, "headers": raw})

    async def _end(self, body: bytes) -> None:
        self._ended = True
        await self._write({"type": "http.response.body", "body": body})

    async def _write(self, message: Message) -> None:
        self._waiting_since = time.monotonic()
        try:
            await self._send(message)
        except OSError:
            raise _Gone from None
        finally:
            self._waiting_since, self._written_at = None, time.monotonic()

    def _stalled_for(self) -> float:
        return 0.0 if self._waiting_since is None else time.monotonic() - self._waiting_since

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            raise Refusal(
                f"The body has {size:,} bytes or more; the limit is {limit:,}. Split the request.",
                status=413,
                code="body_too_large",
            )
