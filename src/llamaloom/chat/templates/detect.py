"""Learns what a template can show, and in which syntax, by rendering sample conversations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llamaloom.chat.message_dicts import MessageDict, Role
from llamaloom.chat.messages import Message
from llamaloom.chat.parsing.reasoning import STYLES, ReasoningStyle
from llamaloom.chat.parsing.reply_parser import ReplyParser
from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.templates.history import for_jinja
from llamaloom.chat.templates.render import Template
from llamaloom.chat.templates.tokenizer import PromptTokenizer
from llamaloom.chat.tools.definitions import Tool
from llamaloom.chat.tools.families import FAMILIES, GENERIC, ID, Family
from llamaloom.errors import InputError
from llamaloom.events import ToolCall
from llamaloom.host.lazy import cached_property
from llamaloom.vocabulary import Vocabulary

_USER = Message("user", "sample question")
_ANSWER = Message("assistant", "sample answer", reasoning="sample thought")
_SYSTEM = Message("system", "sample instruction")
_TOOL = Tool(
    "sample_tool",
    "sample description",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
)
_SAMPLE_SCHEMA = {"type": "string", "description": "sample parameter"}
_CALL = ToolCall("sample123", _TOOL.name, {"key": "value"})
_TOOL_ROUND = (
    _USER,
    Message("assistant", tool_calls=(_CALL,)),
    Message("tool", "sample result", tool_call_id=_CALL.id),
)


class Dialect:
    """One template on one vocabulary. Each trait is found on first use."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        def spelling(token: int | None) -> str:
            piece = b"" if token is None else vocabulary.piece(token, special=True)
            return piece.decode(errors="replace")

        self._vocabulary = vocabulary
        self.template = Template(
            source, bos_token=spelling(vocabulary.bos), eos_token=spelling(vocabulary.eos)
        )
        self.tokenizer = PromptTokenizer(vocabulary, source)

    @cached_property
    def style(self) -> ReasoningStyle | None:
        """How the model marks its reasoning, if it reasons."""
        text = self.template.source + self._sample([_USER, _ANSWER, _USER])
        tokens = {*self._vocabulary.control_tokens, *self._vocabulary.user_tokens}
        for known in (text, tokens):
            for style in STYLES:
                if style.open in known and style.close in known:
                    return style
        # Some templates only open the reasoning, and some only cut it from earlier answers.
        think = STYLES[-1]
        return think if think.open in text or think.close in text else None

    @cached_property
    def family(self) -> Family:
        """How the model writes tool calls."""
        text = self._sample(_TOOL_ROUND, [_TOOL.definition()])
        if _TOOL.description in text and "sample result" in text:
            for family in FAMILIES:
                if _reads_sample_call(family, text):
                    return family
        return GENERIC

    @cached_property
    def no_tools(self) -> list[Mapping[str, Any]] | None:
        """What stands for no tools. A template that is meant only for tools loops over them."""
        choices: list[set[Role]] = [set(), {"user"}]
        for roles in choices:
            with suppress(InputError):
                self.template.render(for_jinja([_USER], roles))
                return None
        return []

    @cached_property
    def roles_with_parts(self) -> set[Role]:
        """The roles whose text the template shows only if it comes as a list of parts."""
        roles: set[Role] = set()
        chats: dict[Role, Sequence[Message]] = {
            "user": [_USER],
            "assistant": [_USER, _ANSWER, _USER],
            "system": [_SYSTEM, _USER],
            "tool": _TOOL_ROUND,
        }
        for role, chat in chats.items():
            text = next(one.content for one in chat if one.role == role)
            shown = [text in self._try(for_jinja(chat, parts)) for parts in (roles, {*roles, role})]
            if shown == [False, True]:
                roles.add(role)
        return roles

    @cached_property
    def image_mark(self) -> str:
        """What the template writes for an image part, if it takes parts."""
        before, after = ({"type": "text", "text": text} for text in ("sampleA", "sampleB"))
        marks = []
        for parts in ([before, after], [before, {"type": "image"}, after]):
            text = self._try([{"role": "user", "content": parts}])
            marks += re.findall("sampleA(.*)sampleB", text, re.DOTALL)
        return marks[1] if len(marks) == 2 and not marks[0] else ""

    @cached_property
    def shows_definitions(self) -> bool:
        """Whether what a tool's parameters refer to reaches the prompt."""
        schema = {"properties": {"key": {"$ref": "#/$defs/a"}}, "$defs": {"a": _SAMPLE_SCHEMA}}
        return self._shows(schema)

    @cached_property
    def shows_any_name(self) -> bool:
        """Whether a parameter is shown even if it is named like a keyword of JSON Schema."""
        return self._shows({"properties": {"description": _SAMPLE_SCHEMA}})

    def _shows(self, schema: Mapping[str, Any]) -> bool:
        tool = replace(_TOOL, parameters={"type": "object", **schema})
        return _SAMPLE_SCHEMA["description"] in self._sample([_USER], [tool.definition()])

    @cached_property
    def demands_reasoning(self) -> bool:
        """Whether the template fails on an answer that has no reasoning."""
        return not self._sample([_USER, replace(_ANSWER, reasoning=None), _USER])

    @cached_property
    def shows_first_system(self) -> bool:
        """Whether a system message at the start reaches the prompt."""
        return _SYSTEM.content in self._sample([_SYSTEM, _USER])

    @cached_property
    def shows_later_system(self) -> bool:
        """Whether a system message further on reaches the prompt."""
        return _SYSTEM.content in self._sample([_USER, _ANSWER, _SYSTEM, _USER])

    def _sample(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str:
        return self._try(for_jinja(messages, self.roles_with_parts), tools)

    def _try(
        self, messages: list[MessageDict], tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str:
        try:
            return self.template.render(messages, tools=tools or self.no_tools)
        except InputError:
            return ""


def _reads_sample_call(family: Family, text: str) -> bool:
    for syntax in family.syntaxes:
        head = syntax.open + syntax.before_name + _TOOL.name + syntax.after_name
        if (start := text.find(head.replace(ID, _CALL.id))) >= 0:
            parser = ReplyParser(ReplyShape(family=family, tools={_TOOL.name: _TOOL}))
            parser.feed(text[start:])
            return [call.arguments for call in parser.tool_calls] == [_CALL.arguments]
    return False
