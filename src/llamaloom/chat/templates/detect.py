"""Learns what a template can show, and in which syntax, by rendering sample conversations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from llamaloom.chat.message_dicts import MessageDict, Role
from llamaloom.chat.messages import Message
from llamaloom.chat.parsing.reasoning import KNOWN_STYLES, THINK, AnswerFrame, ReasoningStyle
from llamaloom.chat.parsing.reply_parser import ReplyParser
from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.templates.history import Form, for_jinja, with_reasoning
from llamaloom.chat.templates.learn_calls import learn_syntax
from llamaloom.chat.templates.learn_reply import learn_frame, learn_style
from llamaloom.chat.templates.render import THINK_SWITCHES, Template
from llamaloom.chat.templates.samples import (
    ANSWER,
    ARGUMENTS,
    CALL,
    CALLING,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOL,
    TOOL_ROUND,
    USER,
    Replies,
)
from llamaloom.chat.templates.tokenizer import PromptTokenizer
from llamaloom.chat.tools.syntax import GENERIC, ID, UNSHOWN, CallSyntax, Family
from llamaloom.errors import InputError
from llamaloom.host.lazy import cached_property
from llamaloom.vocabulary import Vocabulary

_SAMPLE_SCHEMA = {"type": "string", "description": "sample parameter"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THOUGHTFUL = replace(ANSWER, reasoning=THOUGHT)
_TOOLS = (TOOL.definition(),)


class Dialect:
    """One template, on a vocabulary if the model is loaded. Each trait is found on first use."""

    def __init__(self, vocabulary: Vocabulary | None, source: str) -> None:
        self._vocabulary = vocabulary
        bos, eos = map(
            self._spelling, (vocabulary.bos, vocabulary.eos) if vocabulary else [None] * 2
        )
        self.template = Template(source, bos_token=bos, eos_token=eos)

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        """What turns this template's prompts into tokens."""
        assert self._vocabulary
        return PromptTokenizer(self._vocabulary, self.template.source)

    @cached_property
    def style(self) -> ReasoningStyle | None:
        """How the model marks its reasoning, if it reasons."""
        if learned := learn_style(self._replies()):
            return learned
        text = self.template.source + self._sample([USER, _THOUGHTFUL, USER])
        vocabulary = self._vocabulary
        tokens = {*vocabulary.control_tokens, *vocabulary.user_tokens} if vocabulary else ()
        for known, style in product((text, tokens), KNOWN_STYLES):
            if style.open in known and style.close in known:
                return style
        # Some templates only open the reasoning, and some only cut it from earlier answers.
        return THINK if THINK.open in text or THINK.close in text else None

    @cached_property
    def frame(self) -> AnswerFrame:
        """What the model writes around its answer."""
        return learn_frame(self._replies(), self.style)

    @cached_property
    def answer_gap(self) -> str:
        """The white space that the template puts before an answer, but leaves out of a prompt."""
        replies = self._replies()
        gap = replies.reply(ANSWER).partition(ANSWER.content)[0].removeprefix(replies.prompt)
        return gap if gap.isspace() else ""

    @cached_property
    def shown_syntax(self) -> CallSyntax | None:
        """The syntax in which the template shows past calls, if they can be read back."""
        replies = self._replies()
        syntax = learn_syntax(replies, self.style, self.frame)
        if syntax is None or not self.shows_results:
            return None
        family, text = Family.of(syntax), replies.calls([CALL])
        shape = ReplyShape(family=family, tools={TOOL.name: TOOL})
        parser = ReplyParser(shape)
        parser.feed(text[min(text.find(trigger) for trigger in shape.triggers_of(syntax)) :])
        parser.finish()
        return syntax if [call.arguments for call in parser.tool_calls] == [ARGUMENTS] else None

    @cached_property
    def family(self) -> Family:
        """How the model writes tool calls."""
        if self.shown_syntax:
            return Family.of(self.shown_syntax)
        known = (syntax for sign, syntax in UNSHOWN.items() if sign in self.template.source)
        return next(map(Family.of, known), GENERIC) if self.lists_tools else GENERIC

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template shows tools, and asks for no syntax that we cannot read."""
        unread = not self.shown_syntax and CALL.arguments["key_one"] in self._sample(TOOL_ROUND)
        return TOOL.description in self._sample([USER], _TOOLS) and not unread

    @cached_property
    def shows_results(self) -> bool:
        """Whether a tool's result reaches the prompt."""
        return RESULT.content in self._sample(TOOL_ROUND, _TOOLS)

    @cached_property
    def marks_results(self) -> bool:
        """Whether a model can tell a result from the user's words."""
        as_user = (USER, CALLING, replace(USER, content=RESULT.content))
        return self.shows_results and self._sample(TOOL_ROUND) != self._sample(as_user)

    @cached_property
    def shows_text_before_calls(self) -> bool:
        """Whether what the model said before a call stays before it."""
        both = replace(CALLING, content=ANSWER.content, reasoning=THOUGHT)
        text = self._sample([USER, both, RESULT], _TOOLS)
        return ARGUMENTS["key_one"] in text.partition(ANSWER.content)[2]

    @cached_property
    def keeps_reasoning(self) -> bool:
        """Whether the reasoning before a call is still shown a round later."""
        first = replace(CALLING, reasoning=THOUGHT)
        return THOUGHT in self._sample([USER, first, RESULT, CALLING, RESULT], _TOOLS)

    @cached_property
    def needs_short_ids(self) -> bool:
        """Whether ids must be nine letters and digits: the model writes them, or others fail."""
        call = replace(CALL, id="call_1")
        calling, result = (
            replace(CALLING, tool_calls=(call,)),
            replace(RESULT, tool_call_id=call.id),
        )
        syntax = self.family.syntaxes[0]
        written = ID in syntax.open + syntax.after_name + syntax.after_arguments
        return written or not self._sample([USER, calling, result], _TOOLS)

    @cached_property
    def prints_python(self) -> bool:
        """Whether the template would show JSON arguments in Python's notation."""
        call = replace(CALL, arguments={"key_one": ["nested"]})
        return re.search(r"[^=]\['nested'\]", self._replies().calls([call])) is not None

    @cached_property
    def no_tools(self) -> list[Mapping[str, Any]] | None:
        """What stands for no tools. A template that is meant only for tools loops over them."""
        for roles in (frozenset[Role](), frozenset[Role](["user"])):
            with suppress(InputError):
                self.template.render(for_jinja([USER], Form(roles)))
                return None
        return []

    @cached_property
    def form(self) -> Form:
        """The form in which the template takes messages. The plainest that works is chosen."""

        def showing(text: str, chats: Sequence[Sequence[Message]], *forms: Form) -> Form:
            works = (f for f in forms for c in chats if text in self._try(for_jinja(c, f), False))
            return next(works, forms[0])

        form = Form()
        chats: dict[Role, Sequence[Message]] = {
            "user": [USER],
            "assistant": [USER, _THOUGHTFUL, USER],
            "system": [SYSTEM, USER],
            "tool": TOOL_ROUND,
        }
        for role, chat in chats.items():
            text = next(one.content for one in chat if one.role == role)
            parts = replace(form, roles_with_parts=form.roles_with_parts | {role})
            form = showing(text, [chat], form, parts)
        ways = product((False, True), repeat=2)
        forms = (replace(form, null_content=null, arguments_as_text=text) for null, text in ways)
        form = showing(ARGUMENTS["key_one"], [TOOL_ROUND], *forms)
        thoughts = [[USER, _THOUGHTFUL], [USER, replace(CALLING, reasoning=THOUGHT), RESULT]]
        return showing(
            THOUGHT, thoughts, *(replace(form, reasoning_key=k) for k in _REASONING_KEYS)
        )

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
        tool = replace(TOOL, parameters={"type": "object", **schema})
        return _SAMPLE_SCHEMA["description"] in self._sample([USER], [tool.definition()])

    @cached_property
    def demands_reasoning(self) -> bool:
        """Whether the template fails on an answer that has no reasoning."""
        return not self._try(for_jinja([USER, ANSWER, USER], self.form))

    @cached_property
    def shows_first_system(self) -> bool:
        """Whether a system message at the start reaches the prompt."""
        return SYSTEM.content in self._sample([SYSTEM, USER])

    @cached_property
    def shows_system_after_calls(self) -> bool:
        """Whether it still does when a result is the last message."""
        return SYSTEM.content in self._sample([SYSTEM, *TOOL_ROUND], _TOOLS)

    @cached_property
    def shows_later_system(self) -> bool:
        """Whether a system message further on is shown where it stands."""
        text = self._sample([USER, ANSWER, SYSTEM, USER])
        return SYSTEM.content in text.partition(ANSWER.content)[2]

    def _replies(self) -> Replies:
        def after_question(messages: list[Message], prompted: bool = False) -> str:
            return self._sample(messages, prompted=prompted).rpartition(USER.content)[2]

        ends = set(map(self._spelling, self._vocabulary.end_tokens if self._vocabulary else ()))
        return Replies(after_question([USER], True), lambda m: after_question([USER, m]), ends)

    def _spelling(self, token: int | None) -> str:
        if token is None or self._vocabulary is None:
            return ""
        return self._vocabulary.piece(token, special=True).decode(errors="replace")

    def _sample(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        prompted: bool = True,
    ) -> str:
        shown = list(map(with_reasoning, messages)) if self.demands_reasoning else messages
        return self._try(for_jinja(shown, self.form), prompted, tools)

    def _try(
        self,
        messages: list[MessageDict],
        prompted: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        try:
            return self.template.render(
                messages,
                tools=tools or self.no_tools,
                add_generation_prompt=prompted,
                options=dict.fromkeys(THINK_SWITCHES, True),
            )
        except InputError:
            return ""
