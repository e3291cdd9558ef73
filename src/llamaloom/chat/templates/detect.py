"""Learns what a template can show, and in which syntax, by rendering sample conversations."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from llamaloom.chat.images import PLACEHOLDER
from llamaloom.chat.messages import Message
from llamaloom.chat.parsing.reasoning import HARMONY, STYLES, ReasoningStyle
from llamaloom.chat.parsing.reply_parser import ReplyParser
from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.templates import history as rewrites
from llamaloom.chat.templates.render import Template
from llamaloom.chat.templates.tokenizer import PromptTokenizer
from llamaloom.chat.tools import prompt_schemas
from llamaloom.chat.tools.definitions import Tool
from llamaloom.chat.tools.families import FAMILIES, GENERIC, ID, Family
from llamaloom.errors import InputError
from llamaloom.lazy import cached_property
from llamaloom.vocabulary import Vocabulary

_USER = {"role": "user", "content": "sample question"}
_ANSWER = {"role": "assistant", "content": "sample answer", "reasoning_content": "sample thought"}
_SYSTEM = {"role": "system", "content": "sample instruction"}
_TOOL = Tool(
    "sample_tool",
    "sample description",
    {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
)
_SAMPLE_SCHEMA = {"type": "string", "description": "sample parameter"}
_CALL_ID = "sample123"
_ARGUMENTS = {"key": "value"}
_CALL = {"name": _TOOL.name, "arguments": _ARGUMENTS}
_TOOL_ROUND = (
    _USER,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": _CALL_ID, "content": "sample result"},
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
    def _no_tools(self) -> list[Mapping[str, Any]] | None:
        """What stands for no tools. A template that is meant only for tools loops over them."""
        for roles in (set(), {"user"}):
            with suppress(InputError):
                self.template.render(rewrites.content_as_parts([_USER], roles))
                return None
        return []

    @cached_property
    def _wants_parts(self) -> set[str]:
        """The roles whose text the template shows only if it comes as a list of parts."""
        roles: set[str] = set()
        chats: dict[str, Sequence[Any]] = {
            "user": [_USER],
            "assistant": [_USER, _ANSWER, _USER],
            "system": [_SYSTEM, _USER],
            "tool": _TOOL_ROUND,
        }
        for role, chat in chats.items():
            text = next(one["content"] for one in chat if one["role"] == role)
            shown = [text in self._try(chat, None, parts) for parts in (roles, {*roles, role})]
            if shown == [False, True]:
                roles.add(role)
        return roles

    @cached_property
    def _image_mark(self) -> str:
        """What the template writes for an image part, if it takes parts."""
        before, after = ({"type": "text", "text": text} for text in ("sampleA", "sampleB"))
        marks = []
        for parts in ([before, after], [before, {"type": "image"}, after]):
            text = self._try([{"role": "user", "content": parts}], None, set())
            marks += re.findall("sampleA(.*)sampleB", text, re.DOTALL)
        return marks[1] if len(marks) == 2 and not marks[0] else ""

    @cached_property
    def _shows_definitions(self) -> bool:
        """Whether what a tool's parameters refer to reaches the prompt."""
        schema = {"properties": {"key": {"$ref": "#/$defs/a"}}, "$defs": {"a": _SAMPLE_SCHEMA}}
        return self._shows(schema)

    @cached_property
    def _shows_any_name(self) -> bool:
        """Whether a parameter is shown even if it is named like a keyword of JSON Schema."""
        return self._shows({"properties": {"description": _SAMPLE_SCHEMA}})

    def _shows(self, schema: Mapping[str, Any]) -> bool:
        tool = replace(_TOOL, parameters={"type": "object", **schema})
        return _SAMPLE_SCHEMA["description"] in self._sample([_USER], [tool.definition()])

    @cached_property
    def _demands_reasoning(self) -> bool:
        plain = {"role": "assistant", "content": _ANSWER["content"]}
        return not self._sample([_USER, plain, _USER])

    @cached_property
    def _shows_first_system(self) -> bool:
        return _SYSTEM["content"] in self._sample([_SYSTEM, _USER])

    @cached_property
    def _shows_later_system(self) -> bool:
        return _SYSTEM["content"] in self._sample([_USER, _ANSWER, _SYSTEM, _USER])

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Render normalised `messages`, rewritten where the template would fail or omit some."""
        if tools or uses_tools(messages):
            if self.family is GENERIC:
                messages, tools = rewrites.spell_out_tools(messages, tools), ()
            if self.family.short_ids:
                messages = rewrites.shorten_ids(messages)
            if self.family.prints_python:
                messages = rewrites.nested_as_json(messages)
            if not self.family.parallel:
                messages = rewrites.separate_calls(messages)
        if self.style is HARMONY:
            messages = rewrites.reasoning_as_thinking(messages)
        if self._demands_reasoning:
            messages = rewrites.with_reasoning(messages)
        systems = [index for index, one in enumerate(messages) if one["role"] == "system"]
        if systems and not self._shows_first_system:
            messages = rewrites.fold_system(messages, keep_first=False)
        elif any(systems) and not self._shows_later_system:
            messages = rewrites.fold_system(messages, keep_first=True)
        failures = []
        for shown, definitions, variables in self._forms(messages, tools, options):
            render = partial(
                self.template.render,
                tools=definitions or self._no_tools,
                add_generation_prompt=add_generation_prompt,
                options=variables,
            )
            try:
                return self._with_images(shown, render)
            except InputError as error:
                failures.append(error)
        raise failures[0]

    def _with_images(self, messages: list[Message], render: Callable[[Any], str]) -> str:
        """A template may lay a message out differently if it has an image, so it is shown one.

        Its own mark for the image then goes, because the projector gives the model's.
        """
        count = sum(len(PLACEHOLDER.findall(m["content"])) for m in messages if m["role"] == "user")
        messages = rewrites.content_as_parts(messages, self._wants_parts)
        if count and self._image_mark:
            marked = re.compile(f"{re.escape(self._image_mark)}(?={PLACEHOLDER.pattern})")
            text, found = marked.subn("", render(rewrites.images_as_parts(messages)))
            if found == count:
                return text
        return render(messages)

    def _forms(
        self,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> Iterator[tuple[list[Message], list[Any], Mapping[str, Any]]]:
        """What to render, as it is and then in the forms that a stricter template may take."""
        if tools and not self._shows_definitions:
            tools = [prompt_schemas.changed(tool, prompt_schemas.flattened) for tool in tools]
        # A level of effort is a hint, and some templates raise on one that they do not know.
        plain = {name: value for name, value in options.items() if name != "reasoning_effort"}
        for change in prompt_schemas.FORMS if tools else prompt_schemas.FORMS[:1]:
            shown = [prompt_schemas.changed(tool, change) for tool in tools]
            if tools and not self._shows_any_name:
                shown = [prompt_schemas.changed(tool, prompt_schemas.names_apart) for tool in shown]
            for variables in [options] if plain == options else [options, plain]:
                yield messages, shown, variables
                if (alternating := rewrites.take_turns(messages)) != messages:
                    yield alternating, shown, variables

    def _sample(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        return self._try(messages, tools, self._wants_parts)

    def _try(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        parts: set[str],
    ) -> str:
        try:
            shown = rewrites.content_as_parts(messages, parts)
            return self.template.render(shown, tools=tools or self._no_tools)
        except InputError:
            return ""


def uses_tools(messages: Sequence[Message]) -> bool:
    """Whether normalised `messages` hold a call or a result."""
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _reads_sample_call(family: Family, text: str) -> bool:
    for syntax in family.syntaxes:
        head = syntax.open + syntax.before_name + _TOOL.name + syntax.after_name
        if (start := text.find(head.replace(ID, _CALL_ID))) >= 0:
            parser = ReplyParser(ReplyShape(family=family, tools={_TOOL.name: _TOOL}))
            parser.feed(text[start:])
            return [call.arguments for call in parser.tool_calls] == [_ARGUMENTS]
    return False
