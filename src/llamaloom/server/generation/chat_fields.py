"""What a conversation's request has in every protocol: tools, reasoning and content in parts."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from llamaloom.chat.images import LEFT_OUT, is_image_part
from llamaloom.chat.message_dicts import is_content
from llamaloom.server.generation.sampling_fields import SamplingBody
from llamaloom.server.http.bodies import check_count, check_length, check_schema
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.limits import Limits
from llamaloom.server.http.wire import Json

_logger = logging.getLogger("llamaloom")


class ChatBody(SamplingBody):
    """A request that goes through the chat template."""

    tools: list[Any] | None = None
    tool_choice: Any = None

    reasoning_budget: int | None = Field(None, ge=0)
    thinking_token_budget: int | None = None
    think: bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    show_schema: bool | None = None

    def check(self, limits: Limits) -> None:
        super().check(limits)
        check_tools("tools", self.tools or (), limits)

    def reasoning_keywords(self, effort: str | None) -> Json:
        """The switch, the budget and the template's variables. `effort` is only a hint."""
        budget = self.reasoning_budget
        if budget is None and (self.thinking_token_budget or 0) >= 0:
            budget = self.thinking_token_budget
        variables: Json = {"reasoning_effort": effort} if effort else {}
        think = self.think
        if effort == "none":
            variables, think = {}, False
        elif self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        variables.update(self.chat_template_kwargs or {})
        return {"think": think, "reasoning_budget": budget, "template_options": variables or None}


def ends_in_begun_answer(messages: Sequence[Json]) -> bool:
    """Whether the last message is the assistant's text, which Anthropic and Ollama continue."""
    return messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def check_tools(name: str, tools: Sequence[Any], limits: Limits) -> None:
    """Refuse too many tools, or one that is too large. Those of a namespace count one by one."""
    count = 0
    for index, tool in enumerate(tools):
        inner = tool.get("tools") if isinstance(tool, dict) else None
        members = inner if isinstance(inner, list) else [tool]
        count += len(members)
        check_count(name, max(count, len(tools)), limits.max_inputs)
        for one in members:
            check_schema(f"{name}[{index}]", one, limits)


def check_prompt(name: str, messages: list[Any], keywords: Json, context_size: int) -> None:
    """Refuse messages and tools that would take seconds to tokenize and cannot fit."""
    texts = [_without_images(message) for message in messages]
    shown = filter(None, (texts, keywords["tools"], keywords.get("template_options")))
    check_length(name, sum(len(to_json(part)) for part in shown), context_size)


def _without_images(message: Json) -> Json:
    parts = message.get("content")
    if not isinstance(parts, list) or (message.get("role") != "user" and not is_content(parts)):
        return message
    return {**message, "content": [part for part in parts if not is_image_part(part)]}


def leave_out(tool_types: Iterable[object]) -> None:
    """Note tools that a provider would run. Agents send them to any server."""
    if kinds := ", ".join(sorted({repr(kind)[:60] for kind in tool_types})):
        _log_once(kinds[:500])


@lru_cache(maxsize=64)
def _log_once(kinds: str) -> None:
    _logger.warning("Only tools that the client runs are shown to the model. Left out: %s.", kinds)


def content_of(content: Any, path: str, *, is_result: bool = False) -> str | list[Json]:
    """`text_of`, or the library's parts if there is an image."""
    if not isinstance(content, list):
        return text_of(content, path, is_result=is_result)
    return joined(
        [part_of(part, f"{path}[{at}]", is_result=is_result) for at, part in enumerate(content)]
    )


def joined(parts: list[Json]) -> str | list[Json]:
    """The content that the results of `part_of` make."""
    return parts if any(map(is_image_part, parts)) else "\n".join(part["text"] for part in parts)


def part_of(part: Any, path: str, *, is_result: bool = False) -> Json:
    """One part of any protocol, as the library's text or image part."""
    if not is_image_part(part):
        return {"type": "text", "text": part_text(part, path, is_result=is_result)}
    if _is_data_url(url := _url_of(part)):
        return {"type": "image_url", "image_url": {"url": url}}
    if is_result:
        return {"type": "text", "text": LEFT_OUT}
    raise Refusal(
        f"{path} must hold the image itself, as a data URL or a base64 source. The server fetches "
        "no address and opens no file.",
        path,
    )


def _url_of(part: Json) -> object:
    match part:
        case {"image_url": {"url": url}} | {"image_url": url}:
            return url
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
    return None


def _is_data_url(url: object) -> bool:
    return isinstance(url, str) and url[:5].lower() == "data:"


def text_of(content: Any, path: str, *, is_result: bool = False) -> str:
    """The text of a string or of a list of parts.

    A client cannot take back a tool's result, so there a part that is not text becomes a note.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise Refusal(f"{path} must be text or a list of parts.", path)
    return "\n".join(
        part_text(part, f"{path}[{index}]", is_result=is_result)
        for index, part in enumerate(content)
    )


def part_text(part: Any, path: str, *, is_result: bool = False) -> str:
    """The text of one part."""
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"source": {"type": "text", "data": str(text)}}:
            pass
        case {"source": {"type": "content", "content": inner}} | {
            "type": "search_result",
            "content": inner,
        }:
            text = text_of(inner, path, is_result=is_result)
        case {"type": str(kind)} if not kind.endswith("text"):
            if is_result:
                return f"({kind[:40]} left out: only text can be read)"
            raise Refusal(f"{path} has the type {kind!r:.60}, which cannot be read here.", path)
        case _:
            raise Refusal(f"{path} must be an object with a type and text.", path)
    about = (part.get(key) for key in ("title", "source", "context"))
    return "\n".join([*(line for line in about if isinstance(line, str)), text])
