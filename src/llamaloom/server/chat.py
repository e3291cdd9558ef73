"""`/v1/chat/completions`."""

from __future__ import annotations

import json
from collections.abc import Coroutine, Iterable
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_json

import llamaloom as ll
from llamaloom.server.bodies import check_count, check_length, check_schema
from llamaloom.server.errors import Refusal, unsupported
from llamaloom.server.exchange import Exchange
from llamaloom.server.generation import Choice, Events, Json, answer
from llamaloom.server.limits import MAX_LOGPROBS, Limits
from llamaloom.server.logprobs import chat_logprobs
from llamaloom.server.sampling import REFUSED, SamplingBody
from llamaloom.server.service import Service

_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _ChatBody(SamplingBody):
    messages: list[Any] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: _Effort | None = None

    reasoning_budget: int | None = Field(None, ge=0)
    thinking_token_budget: int | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    refused = {**REFUSED, "echo": (False,), "best_of": (1,), "suffix": ("",)}  # noqa: RUF012

    def check(self, limits: Limits) -> None:
        super().check(limits)
        check_count("messages", len(self.messages), limits.max_inputs)
        for index, message in enumerate(self.messages):
            name = f"messages[{index}]"
            if not isinstance(message, dict):
                raise Refusal(f"{name} must be an object with a role and content.", name)
            if message.get("content") is None and message.get("role") in ("user", "system"):
                raise Refusal(f"{name}.content is required.", f"{name}.content")
        check_count("tools", len(self.tools or ()), limits.max_inputs)
        for index, tool in enumerate(self.tools or ()):
            check_schema(f"tools[{index}]", tool, limits)
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise unsupported("add_generation_prompt", "Use continue_final_message.")

    def chat_keywords(self, model: ll.Model) -> Json:
        """What only a chat takes."""
        tools, tool_choice = _allowed(self.tools or None, self.tool_choice)
        variables: Json = {}
        budget = self.reasoning_budget
        if budget is None and (self.thinking_token_budget or 0) >= 0:
            budget = self.thinking_token_budget
        effort = self.reasoning_effort
        if effort == "none":
            variables, budget = {"enable_thinking": False}, 0
        elif effort and "reasoning_effort" in (model.info.chat_template or ""):
            variables = {"reasoning_effort": effort}
        elif effort not in (None, "medium"):
            remedy = 'This model has no such levels: use "none", "medium" or reasoning_budget.'
            raise unsupported("reasoning_effort", remedy)
        if self.enable_thinking is not None:
            variables.setdefault("enable_thinking", self.enable_thinking)
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_budget": budget,
            "template_options": {**variables, **(self.chat_template_kwargs or {})} or None,
            "continue_final": self.continue_final_message,
        }


async def chat_completions(service: Service, exchange: Exchange) -> None:
    """Answer a conversation."""
    llm = service.llm.engine
    body = await _ChatBody.read(exchange, service.limits)
    check_length("messages", len(to_json(body.messages)), llm.context_size)
    shared = body.chat_keywords(llm.model)
    choices = [_Reply(llm, body.messages, {**body.keywords(i), **shared}) for i in range(body.n)]
    with service.llm.queue.place(exchange, len(choices), seats=llm.sequences) as place:
        await answer(service, place, body, choices)


class _Reply(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, llm: ll.AsyncLLM, messages: list[Any], keywords: Json) -> None:
        self._llm = llm
        self._messages = messages
        self._keywords = keywords
        self._announced = 0

    def call(self) -> Coroutine[Any, Any, ll.Result]:
        return self._llm.chat(self._messages, **self._keywords)

    def events(self) -> Events:
        return self._llm.stream_chat(self._messages, **self._keywords)

    def whole(self, result: ll.Result) -> Json:
        content = result.text or (None if result.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message["tool_calls"] = [
                _call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
                for call in result.tool_calls
            ]
        logprobs = None if result.logprobs is None else self._logprobs(result.logprobs)
        return {"message": message, "logprobs": logprobs, "finish_reason": result.finish_reason}

    def opening(self) -> Json:
        # With tools, the content stays null unless some comes, as in a whole answer.
        return _chunk({"role": "assistant", "content": None if self._keywords["tools"] else ""})

    def delta(self, event: ll.Event) -> Json | None:
        if isinstance(event, ll.TextEvent):
            logprobs = self._logprobs(event.logprobs) if event.logprobs else None
            return _chunk({"content": event.text} if event.text else {}, logprobs)
        if isinstance(event, ll.ReasoningEvent):
            return _chunk({"reasoning_content": event.text})
        if not isinstance(event, ll.ToolCallEvent):
            return None
        # Clients join every string of a call's deltas, so its id and name go out only once.
        call: Json = {"function": {"arguments": event.arguments}}
        if event.index == self._announced:
            self._announced += 1
            call = _call(event.id, event.name, event.arguments)
        return _chunk({"tool_calls": [{"index": event.index, **call}]})

    def closing(self, result: ll.Result) -> Json:
        return {"delta": {}, "logprobs": None, "finish_reason": result.finish_reason}

    def _logprobs(self, entries: Iterable[ll.TokenLogprob]) -> Json:
        return chat_logprobs(self._llm.model, entries)


def _chunk(delta: Json, logprobs: Json | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": None}


def _call(identifier: str, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def _allowed(tools: list[Any] | None, choice: Any) -> tuple[list[Any] | None, Any]:
    """Turn an `allowed_tools` choice into a shorter list of tools."""
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return tools, choice
    match choice.get("allowed_tools"):
        case {"mode": "auto" | "required" as mode, "tools": [*listed]}:
            names = set(map(_name, listed))
            if None not in names and names <= set(map(_name, tools or ())):
                return [tool for tool in tools or () if _name(tool) in names] or None, mode
    raise Refusal(
        'allowed_tools needs a mode, "auto" or "required", and functions that are among tools.',
        "tool_choice",
    )


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
