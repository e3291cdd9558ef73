"""The requests of `/api/chat` and `/api/generate`, as the library's messages and keywords."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PlainValidator
from typing_extensions import Self

from llamaloom.server.generation.chat_fields import ChatBody, ends_in_begun_answer
from llamaloom.server.generation.sampling_fields import REFUSED
from llamaloom.server.http.bodies import TokenIds, check_count, check_schema
from llamaloom.server.http.errors import Refusal, unsupported
from llamaloom.server.http.limits import MAX_LOGPROBS, Limits
from llamaloom.server.http.wire import Json
from llamaloom.server.models.presets import EFFORTS
from llamaloom.server.ollama.history import Message, as_messages, from_context

_WINDOW = 64
_MOST = (1 << 31) - 1


def _format(value: Any) -> Json | None:
    if isinstance(value, dict):
        return value
    if value not in ("", "json"):
        raise ValueError('Input should be "json" or a JSON Schema')
    return {"type": "object"} if value else None


class OllamaBody(ChatBody):
    """What the two have in common. The members of `options` are read as fields of the body."""

    stream: bool = True
    format: Annotated[Json | None, PlainValidator(_format)] = None
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    truncate: bool = True

    temperature: float | None = Field(None, ge=0, le=100)
    num_predict: int = Field(-1, le=_MOST)
    num_ctx: int = 0
    repeat_last_n: int = Field(_WINDOW, ge=-1, le=_MOST)

    aliases = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}  # noqa: RUF012
    refused = {  # noqa: RUF012
        **REFUSED,
        **dict.fromkeys(("shift", "_debug_render_only"), (False,)),
        **dict.fromkeys(("width", "height", "steps"), (0,)),
        **dict.fromkeys(("response_format", "grammar", "regex"), ()),
        "template": ("",),
        "tool_choice": ("auto",),
    }

    @classmethod
    def _checked(cls, fields: Mapping[str, Any], limits: Limits) -> Self:
        outer = {name: value for name, value in fields.items() if value is not None}
        options = outer.pop("options", {})
        if not isinstance(options, dict):
            raise Refusal("options must be an object.", "options")
        if outer.get("think") in EFFORTS:
            outer |= {"think": True, "reasoning_effort": outer["think"]}
        # JSON has one type of number, and some clients write 40 as 40.0.
        whole = {k: int(v) for k, v in options.items() if type(v) is float and v.is_integer()}
        return super()._checked(options | whole | outer, limits)

    def check(self, limits: Limits) -> None:
        super().check(limits)
        check_schema("format", self.format, limits)
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")

    def keywords(self, choice: int) -> Json:
        return {
            **super().keywords(choice),
            "penalty_window": _MOST if self.repeat_last_n == -1 else self.repeat_last_n,
            "max_tokens": self.num_predict if self.num_predict > 0 else None,
            "schema": self.format,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def chat_keywords(self, messages: list[Json]) -> Json:
        """All that `chat` takes besides `messages`. A last one of the assistant's is continued."""
        return {
            **self.keywords(0),
            **self.reasoning_keywords(self.reasoning_effort),
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "show_schema": self.show_schema,
            "continue_final": ends_in_begun_answer(messages),
        }


class ChatRequest(OllamaBody):
    """The fields of `POST /api/chat`."""

    messages: list[Message] = Field([], fail_fast=True)

    @classmethod
    def _checked(cls, fields: Mapping[str, Any], limits: Limits) -> Self:
        if isinstance(messages := fields.get("messages"), list):
            check_count("messages", len(messages), limits.max_inputs)
        return super()._checked(fields, limits)


class GenerateRequest(OllamaBody):
    """The fields of `POST /api/generate`."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = Field([], fail_fast=True)
    context: TokenIds = Field([])
    raw: bool = False

    refused = {**OllamaBody.refused, "messages": ([],)}  # noqa: RUF012

    @property
    def templated(self) -> bool:
        """Whether the prompt goes through the chat template."""
        return not (self.raw or self.suffix)

    def check(self, limits: Limits) -> None:
        super().check(limits)
        if self.tools:
            raise unsupported("tools", "Use /api/chat.")
        if self.raw and self.suffix:
            raise Refusal("suffix does not go with raw.", "suffix")
        for name in () if self.templated else ("system", "images", "context", "think"):
            if getattr(self, name):
                raise Refusal(f"{name} does not go with {'raw' if self.raw else 'suffix'}.", name)

    def messages(self, limits: Limits) -> list[Json]:
        """The conversation of `context`, and the prompt as its next turn."""
        earlier = from_context(self.context, limits)
        if self.system:
            kept = (one for one in earlier if one.role != "system")
            earlier = [Message(role="system", content=self.system), *kept]
        asked = Message(role="user", content=self.prompt, images=self.images)
        return as_messages([*earlier, asked])
