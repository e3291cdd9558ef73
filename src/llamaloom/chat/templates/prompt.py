"""Renders a prompt, adapting the history and the tools to what the template can show."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from llamaloom.chat.images import PLACEHOLDER
from llamaloom.chat.messages import Message
from llamaloom.chat.templates import history
from llamaloom.chat.templates.detect import Dialect
from llamaloom.chat.tools import prompt_schemas
from llamaloom.errors import InputError
from llamaloom.host.callers import LOCAL, Caller

_Tools = Sequence[Mapping[str, Any]]


def render_prompt(
    dialect: Dialect,
    messages: list[Message],
    tools: _Tools,
    options: Mapping[str, Any],
    caller: Caller = LOCAL,
    *,
    add_generation_prompt: bool = True,
) -> str:
    """The text of the prompt. If the template refuses every attempt, the first error is raised."""
    has_tools = bool(tools) or history.uses_tools(messages)
    if dialect.answer_gap:
        messages = [history.trim_answer(message, dialect.answer_gap) for message in messages]
    if any(message.role == "system" for message in messages[1:]) and not dialect.shows_later_system:
        messages = history.fold_system(messages, keep_first=True)
    if has_tools:
        messages, tools = _with_tools(dialect, messages, tools)
    if dialect.demands_reasoning:
        messages = list(map(history.with_reasoning, messages))
    if any(message.role == "system" for message in messages):
        moves = has_tools and dialect.shown_syntax and not dialect.shows_system_after_calls
        if moves or not dialect.shows_first_system:
            messages = history.fold_system(messages, keep_first=False)
    failures = []
    for shown, definitions, variables in _attempts(dialect, messages, tools, options):
        render = partial(
            dialect.template.render,
            tools=definitions or dialect.no_tools,
            add_generation_prompt=add_generation_prompt,
            options=variables,
            caller=caller,
        )
        try:
            return _with_images(dialect, shown, render)
        except InputError as error:
            failures.append(error)
    raise failures[0]


def _with_tools(
    dialect: Dialect, messages: list[Message], tools: _Tools
) -> tuple[list[Message], _Tools]:
    """The messages and the tools for the template. What it cannot show becomes their text."""
    syntax = dialect.family.syntaxes[0]
    if dialect.shown_syntax:
        if dialect.needs_short_ids:
            messages = list(map(history.shorten_ids, messages))
        if dialect.prints_python:
            messages = list(map(history.nested_as_json, messages))
        if not dialect.shows_text_before_calls:
            messages = list(map(history.text_as_reasoning, messages))
        if not dialect.keeps_reasoning:
            # Shown in one step and not in the next, it would have each result computed twice.
            messages = [replace(m, reasoning=None) if m.tool_calls else m for m in messages]
        if syntax.separator is None:
            messages = history.separate_calls(messages)
    else:
        if not (dialect.lists_tools and dialect.marks_results):
            messages = history.spell_out_results(messages)
        messages = [history.spell_out_calls(message, syntax) for message in messages]
    if tools and not dialect.lists_tools:
        return history.with_tools(messages, tools, syntax), ()
    if tools and not dialect.family.learned:
        return history.with_tools(messages, (), syntax), tools
    return messages, tools


def _with_images(dialect: Dialect, messages: list[Message], render: Callable[[Any], str]) -> str:
    """Render with image parts, since a template may lay out such a message differently.

    The template's own mark for an image is then removed, because the projector supplies one.
    """
    form = dialect.form
    count = sum(len(PLACEHOLDER.findall(m.content)) for m in messages if m.role == "user")
    if count and dialect.image_mark:
        mark = re.compile(f"{re.escape(dialect.image_mark)}(?={PLACEHOLDER.pattern})")
        text, found = mark.subn("", render(history.for_jinja(messages, form, image_parts=True)))
        if found == count:
            return text
    return render(history.for_jinja(messages, form))


def _attempts(
    dialect: Dialect, messages: list[Message], tools: _Tools, options: Mapping[str, Any]
) -> Iterator[tuple[list[Message], _Tools, Mapping[str, Any]]]:
    """What to render: first as it is, then in the forms that a stricter template may take."""
    if tools and not dialect.shows_definitions:
        tools = [prompt_schemas.changed(tool, prompt_schemas.flattened) for tool in tools]
    # A level of effort is a hint, and some templates raise on one that they do not know.
    plain = {name: value for name, value in options.items() if name != "reasoning_effort"}
    for change in prompt_schemas.FORMS if tools else prompt_schemas.FORMS[:1]:
        shown = [prompt_schemas.changed(tool, change) for tool in tools]
        if tools and not dialect.shows_any_name:
            shown = [prompt_schemas.changed(tool, prompt_schemas.names_apart) for tool in shown]
        for variables in [options] if plain == options else [options, plain]:
            yield messages, shown, variables
            if (alternating := history.take_turns(messages)) != messages:
                yield alternating, shown, variables
