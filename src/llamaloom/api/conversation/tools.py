"""Runs the tool calls of one reply, on the caller's side."""

from __future__ import annotations

import contextvars
import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from llamaloom.api.drivers.flow import Await, Blocking, Flow
from llamaloom.chat.images import embedded
from llamaloom.chat.message_dicts import MessageDict
from llamaloom.chat.tools.definitions import Tool
from llamaloom.events import ToolCall, ToolResultEvent
from llamaloom.host.images import is_pil

Approve = Callable[[ToolCall], bool | Awaitable[bool]]

_logger = logging.getLogger("llamaloom")
_DECLINED = "The user declined this call."
_IMAGE = "(an image)"
_INTERRUPTED = "The call was interrupted and has no result."


def call_user(function: Callable[..., Any], *arguments: Any) -> Flow[Any]:
    """Call a user's function, sync or async."""
    call = partial(function, *arguments)
    value = call() if inspect.iscoroutinefunction(function) else (yield Blocking(call))
    return (yield Await(value)) if inspect.isawaitable(value) else value


class ToolRound:
    """Each call has a result at all times, so that an interruption leaves a valid history."""

    def __init__(self, calls: Sequence[ToolCall], tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self.results = [ToolResultEvent(call, _INTERRUPTED) for call in calls]
        self._images: dict[int, Any] = {}

    def run(self, approve: Approve | None) -> Flow[None]:
        """Ask about each call in turn, then run the approved ones at once."""
        approved = []
        for index, result in enumerate(self.results):
            if approve is None or (yield from call_user(approve, result.call)):
                approved.append(index)
            else:
                self.results[index] = ToolResultEvent(result.call, _DECLINED)
        if len(approved) == 1 and not self._tool(approved[0]).is_async:
            # A lone call stays on the caller's thread, where Ctrl-C and a debugger reach it.
            (index,) = approved
            try:
                self._succeed(index, (yield from call_user(self._bound(index))))
            except Exception as error:
                self._fail(index, error)
        elif approved:
            yield Await(self._together(approved, contextvars.copy_context()))

    def messages(self) -> list[MessageDict]:
        """The results as history."""
        return [
            {
                "role": "tool",
                "tool_call_id": result.call.id,
                "content": self._images.get(index, result.content),
            }
            for index, result in enumerate(self.results)
        ]

    async def _together(self, indices: list[int], context: contextvars.Context) -> None:
        import asyncio

        tasks = [context.run(asyncio.create_task, self._one(index)) for index in indices]
        await asyncio.gather(*tasks)

    async def _one(self, index: int) -> None:
        import asyncio

        call = self._bound(index)
        try:
            value = call() if self._tool(index).is_async else await asyncio.to_thread(call)
            self._succeed(index, await value if inspect.isawaitable(value) else value)
        except Exception as error:
            self._fail(index, error)

    def _tool(self, index: int) -> Tool:
        return self._tools[self.results[index].call.name]

    def _bound(self, index: int) -> Callable[[], Any]:
        function = self._tool(index).function
        assert function is not None
        return partial(function, **self.results[index].call.arguments)

    def _succeed(self, index: int, value: Any) -> None:
        if is_pil(value):
            self._images[index], value = embedded(value, "The result", is_result=True), _IMAGE
        self.results[index] = ToolResultEvent(self.results[index].call, _as_text(value))

    def _fail(self, index: int, error: Exception) -> None:
        call = self.results[index].call
        _logger.info("The tool %s failed.", call.name, exc_info=error)
        self.results[index] = ToolResultEvent(
            call, _as_text(f"{type(error).__name__}: {error}"), error
        )


def _as_text(value: Any) -> str:
    from pydantic_core import to_jsonable_python

    if not isinstance(value, str):
        plain = partial(to_jsonable_python, fallback=_unknown)
        value = json.dumps(plain(value), ensure_ascii=False)
    # A file's name can hold a lone surrogate, which no tokenizer takes.
    return str(value.encode(errors="replace").decode())


def _unknown(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
