"""`Conversation` and `AsyncConversation`: a history that grows by turns."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from typing_extensions import Self, Unpack

from llamaloom.api.conversation import saving
from llamaloom.api.conversation.tools import Approve
from llamaloom.api.conversation.turn import ConversationConfig, Turn, TurnEvent
from llamaloom.api.drivers.exclusive import Exclusive
from llamaloom.api.drivers.flow import Blocking, StreamFlow, run, run_async
from llamaloom.api.drivers.streams import AsyncStream, Stream
from llamaloom.api.options import ChatOptions, check_keywords
from llamaloom.api.requests import Requests
from llamaloom.api.results import Result
from llamaloom.chat.message_dicts import MessageDict, as_dicts, with_data_urls
from llamaloom.chat.overflow import Strategy
from llamaloom.chat.tools.definitions import as_tools
from llamaloom.errors import InputError, StateError
from llamaloom.host import checks

Input: TypeAlias = str | Mapping[str, Any] | Sequence[Any]
_BUSY = (
    "The conversation is in the middle of a turn.",
    "Finish or close its stream, or use fork() for turns that run side by side.",
)


class ConversationOptions(ChatOptions, total=False):
    """The options of `LLM.conversation`. Those of `chat` are the defaults of every turn."""

    max_rounds: int | None
    run_tools: bool | None
    approve: Approve | None
    trim: Strategy | bool | None


class _Conversation:
    def __init__(
        self, requests: Callable[[], Requests], messages: Input, options: Mapping[str, Any]
    ) -> None:
        given = check_keywords(options, ConversationOptions)
        self._rules = checks.parse(ConversationConfig(), given)
        system = given.pop("system", None)
        if not isinstance(system, str | None):
            raise InputError(f"system must be text, not {type(system).__name__}.")
        self.messages: list[MessageDict] = copy.deepcopy(with_data_urls(as_dicts(messages)))
        """The history that the model sees, as OpenAI-shaped dicts. Edit it between turns."""
        if system is not None:
            self.messages.insert(0, {"role": "system", "content": system})
        self.dropped: list[MessageDict] = []
        """The messages that were taken out to fit the context, oldest first."""
        given["tools"] = list(as_tools(given.get("tools")).values())
        self._defaults = {k: v for k, v in given.items() if k in ChatOptions.__optional_keys__}
        self._requests = requests
        self._busy = Exclusive(*_BUSY)

    def fork(self) -> Self:
        """A conversation that goes its own way from here. The two share computed tokens."""
        other = copy.copy(self)
        other.messages, other.dropped = copy.deepcopy((self.messages, self.dropped))
        other._busy = Exclusive(*_BUSY)
        return other

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.messages)} messages>"

    def _send(self, message: Input, options: Any, streams: bool) -> StreamFlow[TurnEvent, Result]:
        return self._turn(lambda history: history + as_dicts(message), options, streams=streams)

    def _save(self, path: object, state: bool) -> StreamFlow[Any, None]:
        requests = self._requests() if checks.flag("state", state) else None
        with self._busy.held():
            messages, dropped = as_dicts(self.messages), as_dicts(self.dropped)
            yield from saving.save(checks.path(path), messages, dropped, self._defaults, requests)

    def _load(self, path: object, state: bool) -> StreamFlow[Any, None]:
        requests = self._requests() if checks.flag("state", state) else None
        with self._busy.held():
            loading = saving.load(checks.path(path), self._defaults, requests)
            self.messages, self.dropped = yield from loading

    def _turn(
        self, start: Callable[[list[MessageDict]], list[MessageDict]], options: Any, streams: bool
    ) -> StreamFlow[TurnEvent, Result]:
        merged = check_keywords({**self._defaults, **options}, ChatOptions)
        with self._busy.held():
            requests, messages = self._requests(), start(as_dicts(self.messages))
            config, messages = yield Blocking(
                lambda: (requests.read(merged), with_data_urls(messages))
            )
            turn = Turn(requests, self._rules, messages, config)
            try:
                return (yield from turn.run(streaming=streams))
            finally:
                if turn.kept:
                    self.messages[:] = turn.messages
                    self.dropped += turn.dropped


class Conversation(_Conversation):
    """A history that grows by turns. `LLM.conversation` makes one.

    It holds no native memory: the `LLM`'s prefix cache spares each turn the earlier ones.
    """

    def send(self, message: Input = (), **options: Unpack[ChatOptions]) -> Result:
        """Add a user's text, or messages, and answer, running tools on the way.

        With no message it answers the history as it stands. It takes the keywords of `chat`.
        """
        return run(self._send(message, options, streams=False))

    def stream(
        self, message: Input = (), **options: Unpack[ChatOptions]
    ) -> Stream[TurnEvent, Result]:
        """`send`, as a stream of events. Closing it early keeps the answer so far."""
        return Stream(self._send(message, options, streams=True))

    def regenerate(self, **options: Unpack[ChatOptions]) -> Result:
        """Answer the last user message anew, in place of all that follows it."""
        return run(self._turn(_up_to_question, options, streams=False))

    def stream_regenerate(self, **options: Unpack[ChatOptions]) -> Stream[TurnEvent, Result]:
        """`regenerate`, as a stream of events."""
        return Stream(self._turn(_up_to_question, options, streams=True))

    def save(self, path: str | os.PathLike[str], *, state: bool = False) -> None:
        """Write the history and, with `state=True`, what the model has computed of it."""
        run(self._save(path, state))

    def load(self, path: str | os.PathLike[str], *, state: bool = True) -> None:
        """Replace the history with a saved one. `state=False` ignores any state in the file."""
        run(self._load(path, state))


class AsyncConversation(_Conversation):
    """A `Conversation` for asyncio. `AsyncLLM.conversation` makes one."""

    async def send(self, message: Input = (), **options: Unpack[ChatOptions]) -> Result:
        """Add a user's text, or messages, and answer, running tools on the way."""
        return await run_async(self._send(message, options, streams=False))

    def stream(
        self, message: Input = (), **options: Unpack[ChatOptions]
    ) -> AsyncStream[TurnEvent, Result]:
        """`send`, as a stream of events. Closing it early keeps the answer so far."""
        return AsyncStream(self._send(message, options, streams=True))

    async def regenerate(self, **options: Unpack[ChatOptions]) -> Result:
        """Answer the last user message anew, in place of all that follows it."""
        return await run_async(self._turn(_up_to_question, options, streams=False))

    def stream_regenerate(self, **options: Unpack[ChatOptions]) -> AsyncStream[TurnEvent, Result]:
        """`regenerate`, as a stream of events."""
        return AsyncStream(self._turn(_up_to_question, options, streams=True))

    async def save(self, path: str | os.PathLike[str], *, state: bool = False) -> None:
        """Write the history and, with `state=True`, what the model has computed of it."""
        await run_async(self._save(path, state))

    async def load(self, path: str | os.PathLike[str], *, state: bool = True) -> None:
        """Replace the history with a saved one. `state=False` ignores any state in the file."""
        await run_async(self._load(path, state))


def _up_to_question(history: list[MessageDict]) -> list[MessageDict]:
    asked = [index for index, message in enumerate(history) if message.get("role") == "user"]
    if not asked:
        raise StateError("There is no user message to answer again.", remedy="Send one first.")
    return history[: asked[-1] + 1]
