"""The request for a message, as the library's messages and keywords."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from llamaloom.server.anthropic.blocks import as_messages
from llamaloom.server.anthropic.tools import Tools
from llamaloom.server.generation.chat_fields import ChatBody, ends_in_begun_answer
from llamaloom.server.generation.sampling_fields import REFUSED, token_limit
from llamaloom.server.http.bodies import Fields, check_count, check_schema
from llamaloom.server.http.errors import unsupported
from llamaloom.server.http.limits import Limits
from llamaloom.server.http.wire import Json

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class _Format(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _Output(Fields):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(ChatBody):
    """The fields of `POST /v1/messages`, and of counting its tokens."""

    messages: list[Any] = Field(min_length=1)
    system: Any = None
    max_tokens: Annotated[int | None, token_limit(0)] = None
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: _Format | None = None

    aliases = {**ChatBody.aliases, "stop_sequences": "stop"}  # noqa: RUF012
    refused = {  # noqa: RUF012
        **REFUSED,
        **dict.fromkeys(("container", "response_format", "grammar", "regex"), ()),
        "mcp_servers": ([],),
        "n": (1,),
    }

    def check(self, limits: Limits) -> None:
        super().check(limits)
        check_count("messages", len(self.messages), limits.max_inputs)
        check_schema("output_config.format", self._schema(), limits)

    def chat(self) -> tuple[list[Json], Json]:
        """The messages, and all that `chat` takes besides."""
        tools, choice = Tools(self.tools or ()), self.tool_choice
        for tool in tools.left_out:
            if choice.type == "tool" and choice.name == tool.get("name"):
                remedy = f"A tool of the type {tool['type']!r:.60} is not offered to the model."
                raise unsupported("tool_choice", remedy)
        messages = as_messages(self.system, self.messages, tools)
        parallel = choice.disable_parallel_tool_use
        return messages, {
            **self.keywords(0),
            **self._reasoning(),
            "max_tokens": self.max_tokens,
            "schema": self._schema(),
            "show_schema": self.show_schema,
            "tools": tools.functions or None,
            "tool_choice": _CHOICES.get(choice.type) or {"name": choice.name},
            "parallel_tool_calls": None if parallel is None else not parallel,
            "continue_final": ends_in_begun_answer(messages),
        }

    def _reasoning(self) -> Json:
        """Unless a client asks for thinking, it takes the first block for the answer."""
        thinking = self.thinking
        if not (thinking.type != "disabled" if thinking else self.think or self.enable_thinking):
            return self.reasoning_keywords("none")
        keywords = {**self.reasoning_keywords(self.output_config.effort), "think": True}
        if thinking and thinking.budget_tokens is not None:
            keywords["reasoning_budget"] = thinking.budget_tokens
        return keywords

    def _schema(self) -> Json | None:
        shape = self.output_config.format or self.output_format
        return shape.definition if shape else None
