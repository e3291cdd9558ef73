"""`Conversation` and `AsyncConversation`: a history that grows by turns."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from typing_extensions import Self, Unpack

from llamaloom import checks
from llamaloom.api.conversation import saving
from llamaloom.api.conversation.tools import Approve
from llamaloom.api.conversation.turn import Rules, Turn, TurnEvent
from llamaloom.api.drivers.exclusive import Exclusive
from llamaloom.api.drivers.flow import StreamFlow, awaitable, blocking
from llamaloom.api.drivers.streams import streaming, streaming_async
from llamaloom.api.options import ChatOptions, check_keywords, flag
from llamaloom.api.requests import Requests
from llamaloom.api.results import Result
from llamaloom.api.sequence.flows import checked_path
from llamaloom.chat.history import Message, as_dicts
from llamaloom.chat.overflow import Strategy, drop_oldest
from llamaloom.chat.tools import as_tools
from llamaloom.errors import InputError, StateError

Input: TypeAlias = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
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
        trim = given.get("trim", True)
        self._rules = Rules(
            checks.integer("max_rounds", given.get("max_rounds", 8), 1),
            flag(given, "run_tools", True),
            checks.function("approve", given.get("approve")),
            drop_oldest if trim is True else checks.function("trim", trim or None),
        )
        system = given.pop("system", None)
        if not isinstance(system, str | None):
            raise InputError(f"system must be text, not {type(system).__name__}.")
        self.messages: list[Message] = copy.deepcopy(as_dicts(messages))
        """The history that the model sees, as OpenAI-shaped dicts. Edit it between turns."""
        if system is not None:
            self.messages.insert(0, {"role": "system", "content": system})
        self.dropped: list[Message] = []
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

    def _send(
        self, message: Input = (), **options: Unpack[ChatOptions]
    ) -> StreamFlow[TurnEvent, Result]:
        """Add a user's text, or messages, and answer, running tools on the way.

        With no message it answers the history as it stands. It takes the keywords of `chat`.
        """
        return self._turn(lambda history: history + as_dicts(message), options, streams=False)

    def _stream(
        self, message: Input = (), **options: Unpack[ChatOptions]
    ) -> StreamFlow[TurnEvent, Result]:
        """`send`, as a stream of events. Closing it early keeps the answer so far."""
        return self._turn(lambda history: history + as_dicts(message), options, streams=True)

    def _regenerate(self, **options: Unpack[ChatOptions]) -> StreamFlow[TurnEvent, Result]:
        """Answer the last user message anew, in place of all that follows it."""
        return self._turn(_up_to_question, options, streams=False)

    def _stream_regenerate(self, **options: Unpack[ChatOptions]) -> StreamFlow[TurnEvent, Result]:
        """`regenerate`, as a stream of events."""
        return self._turn(_up_to_question, options, streams=True)

    def _save(self, path: str | os.PathLike[str], *, state: bool = False) -> StreamFlow[Any, None]:
        """Write the history and, with `state=True`, what the model has computed of it."""
        requests = self._requests() if flag({"state": state}, "state") else None
        with self._busy.held():
            messages, dropped = as_dicts(self.messages), as_dicts(self.dropped)
            yield from saving.save(checked_path(path), messages, dropped, self._defaults, requests)

    def _load(self, path: str | os.PathLike[str], *, state: bool = True) -> StreamFlow[Any, None]:
        """Replace the history with a saved one. `state=False` ignores any state in the file."""
        requests = self._requests() if flag({"state": state}, "state") else None
        with self._busy.held():
            self.messages, self.dropped = yield from saving.load(
                checked_path(path), self._defaults, requests
            )

    def _turn(
        self,
        start: Callable[[list[Message]], list[Message]],
        options: Mapping[str, Any],
        *,
        streams: bool,
    ) -> StreamFlow[TurnEvent, Result]:
        merged = check_keywords({**self._defaults, **options}, ChatOptions)
        with self._busy.held():
            turn = Turn(self._requests(), self._rules, start(as_dicts(self.messages)), merged)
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

    send = blocking(_Conversation._send)
    stream = streaming(_Conversation._stream)
    regenerate = blocking(_Conversation._regenerate)
    stream_regenerate = streaming(_Conversation._stream_regenerate)
    save = blocking(_Conversation._save)
    load = blocking(_Conversation._load)


class AsyncConversation(_Conversation):
    """A `Conversation` for asyncio. `AsyncLLM.conversation` makes one."""

    send = awaitable(_Conversation._send)
    stream = streaming_async(_Conversation._stream)
    regenerate = awaitable(_Conversation._regenerate)
    stream_regenerate = streaming_async(_Conversation._stream_regenerate)
    save = awaitable(_Conversation._save)
    load = awaitable(_Conversation._load)


def _up_to_question(history: list[Message]) -> list[Message]:
    asked = [index for index, message in enumerate(history) if message.get("role") == "user"]
    if not asked:
        raise StateError("There is no user message to answer again. Send one first.")
    return history[: asked[-1] + 1]
