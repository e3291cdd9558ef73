"""One turn of a conversation: replies and rounds of tool calls, up to the answer."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from llamaloom.api.conversation.tools import Approve, ToolRound, call_user
from llamaloom.api.drivers.flow import STARTED, Blocking, Emit, Flow, StreamFlow
from llamaloom.api.parsing import RequestConfig
from llamaloom.api.requests import PreparedRequest, Requests
from llamaloom.api.results import Result
from llamaloom.chat.message_dicts import MessageDict
from llamaloom.chat.overflow import Strategy, drop_oldest, is_instruction
from llamaloom.chat.tools.definitions import as_tools
from llamaloom.errors import ContextOverflowError, InputError
from llamaloom.events import Event, ShiftEvent, ToolCall, ToolResultEvent
from llamaloom.host import checks
from llamaloom.host.checks import option

TurnEvent = Event | ToolResultEvent


def _strategy(name: str, value: Any) -> Any:
    return drop_oldest if value is True else checks.function(name, value or None)


@dataclass(frozen=True)
class ConversationConfig:
    """How a conversation runs its turns."""

    max_rounds: int = option(8, checks.integer, 1)
    run_tools: bool = option(True, checks.flag)
    approve: Approve | None = option(None, checks.function)
    trim: Strategy | None = option(drop_oldest, _strategy)


class Turn:
    """Works on its own `messages`. Once `kept` is set, they belong in the conversation."""

    def __init__(
        self,
        requests: Requests,
        rules: ConversationConfig,
        messages: list[MessageDict],
        config: RequestConfig,
    ) -> None:
        self.messages = messages
        self.dropped: list[MessageDict] = []
        self.kept = False
        self._requests = requests
        self._rules = rules
        self._config = config
        self._dropped_tokens = 0

    def run(self, *, streaming: bool) -> StreamFlow[TurnEvent, Result]:
        """Reply, and go on replying for as long as there are calls to run."""
        rules, tools = self._rules, as_tools(self._config.chat.tools)
        self._set(tools=list(tools.values()))
        rounds = 0
        while True:
            result = yield from self._reply(streaming)
            calls = result.tool_calls
            if not (calls and rules.run_tools and all(tools[c.name].function for c in calls)):
                shifted = result.usage.shifted_tokens + self._dropped_tokens
                return replace(result, usage=replace(result.usage, shifted_tokens=shifted))
            tool_round = ToolRound(calls, tools)
            try:
                yield from tool_round.run(rules.approve)
            finally:
                self.messages += tool_round.messages()
            if streaming:
                yield from map(Emit, tool_round.results)
            # A failed tool's traceback refers to the round, and that cycle would hold the LLM.
            tool_round.results.clear()
            rounds += 1
            self._set(tool_choice="auto" if rounds < rules.max_rounds else "none")

    def _set(self, **changes: Any) -> None:
        self._config = replace(self._config, chat=replace(self._config.chat, **changes))

    def _reply(self, streaming: bool) -> StreamFlow[TurnEvent, Result]:
        prepared, shift = yield from self._fitted()
        if shift and streaming:
            yield STARTED
            yield Emit(shift)
        flow: StreamFlow[Any, Result] = self._requests.run(prepared, streaming=streaming)
        try:
            result = yield from flow
        except Exception:
            raise
        except BaseException:
            # The reader has stopped the stream, and what it saw is part of the conversation.
            if (parser := prepared.parser) and (parser.text or parser.reasoning):
                self._record(parser.text, parser.reasoning, ())
            raise
        self._record(result.text, result.reasoning, result.tool_calls)
        return result

    def _fitted(self) -> Flow[tuple[PreparedRequest, ShiftEvent | None]]:
        """Prepare the reply, first making room for it if need be."""
        requests, config, trim = self._requests, self._config, self._rules.trim

        def count(messages: list[MessageDict]) -> int:
            return len(requests.chat_prompt(messages, config).tokens)

        try:
            prepared = yield from requests.drive(requests.prepare_chat(self.messages, config))
            if trim is None or len(prepared.tokens) <= self._limit(0):
                return prepared, None
        except ContextOverflowError:
            if trim is None:
                raise
        before = yield Blocking(partial(count, self.messages))
        limit = self._limit((yield Blocking(self._fixed_tokens)))
        kept = list(self.messages)
        if before > limit:
            kept = yield from call_user(trim, kept, count, limit)
        if not isinstance(kept, list):
            raise InputError(f"trim must return a list of messages, not {type(kept).__name__}.")
        prepared = yield from requests.drive(requests.prepare_chat(kept, config))
        staying = set(map(id, kept))
        dropped = [message for message in self.messages if id(message) not in staying]
        tokens = before - len(prepared.tokens)
        self.messages = kept
        self.dropped += dropped
        self._dropped_tokens += tokens
        return prepared, ShiftEvent(tokens, len(dropped)) if tokens or dropped else None

    def _limit(self, fixed_tokens: int) -> int:
        """The longest prompt that leaves the reply its share of the room that turns have."""
        size = self._requests.runtime.context_size
        room = size - fixed_tokens
        wanted = self._config.generation.max_tokens
        return size - max(1, min(room // 4 if wanted is None else wanted, room // 2))

    def _fixed_tokens(self) -> int:
        """What the system messages and the tools take."""
        fixed = [*filter(is_instruction, self.messages), {"role": "user", "content": ""}]
        chat = replace(self._config.chat, continue_final=False)
        return len(self._requests.chat_prompt(fixed, replace(self._config, chat=chat)).tokens)

    def _record(self, text: str, reasoning: str, calls: tuple[ToolCall, ...]) -> None:
        message: MessageDict = {"role": "assistant", "content": text}
        if reasoning:
            message["reasoning_content"] = reasoning
        if self._config.chat.continue_final:
            self._set(continue_final=False)
            message = self._requests.chat_format.continued(self.messages.pop(), text, reasoning)
        if calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_as_history(call) for call in calls]
        self.messages.append(message)
        self.kept = True


def _as_history(call: ToolCall) -> MessageDict:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
