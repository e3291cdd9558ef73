"""Rewrites history for templates that cannot show it as it is."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llamaloom.chat.images import PLACEHOLDER
from llamaloom.chat.message_dicts import MessageDict, Role
from llamaloom.chat.messages import Message, paragraphs, short_id
from llamaloom.chat.parsing.reasoning import ReasoningStyle
from llamaloom.chat.tools.syntax import NUMBER, CallSyntax
from llamaloom.events import ToolCall

_TOOLS = "You can call these functions:\n{tools}"
_CALL_FORM = (
    "To call {what}, reply in this form:\n{call}\nIts result comes back in the next message."
)
# Without this, or with results in tags, a small model goes on calling instead of answering.
_AFTER_RESULTS = "Unless you need more, tell me in plain words what you found."
_SCHEMA = "Give your answer as JSON that fits this JSON Schema:\n{schema}"
_OTHER: dict[Role, Role] = {"user": "assistant", "assistant": "user"}
# Mistral's templates refuse an empty message.
_NO_MESSAGE = "(no message)"


@dataclass(frozen=True)
class Form:
    """How a template wants the dicts of its messages."""

    roles_with_parts: frozenset[Role] = frozenset()
    """The roles whose content must be a list of parts."""
    reasoning_key: str = "reasoning_content"
    arguments_as_text: bool = False
    null_content: bool = False
    """Whether calls are shown only where the content is None."""


def with_schema(messages: Sequence[Message], schema: str) -> list[Message]:
    """Add the schema of the answer to the system message."""
    return _with_instruction(messages, _SCHEMA.format(schema=schema))


def _with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role == "system":
        return [replace(messages[0], content=paragraphs(messages[0].content, text)), *messages[1:]]
    return [Message("system", text), *messages]


def trim_answer(message: Message, gap: str) -> Message:
    """Take from an answer's start the white space that the template will write there again."""
    if message.role != "assistant":
        return message
    return replace(message, content=message.content.removeprefix(gap))


def uses_tools(messages: Sequence[Message]) -> bool:
    """Whether `messages` hold a call or a result."""
    return any(message.role == "tool" or message.tool_calls for message in messages)


def fold_system(messages: Sequence[Message], *, keep_first: bool) -> list[Message]:
    """Make the text of system messages part of the user's message or the result beside them.

    Where it goes does not depend on later turns, so a longer history has the same prefix.
    """
    result: list[Message] = []
    held = ""
    for position, message in enumerate(messages):
        if message.role == "system" and (position > 0 or not keep_first):
            if result and result[-1].role in ("user", "tool"):
                last = result.pop()
                result.append(replace(last, content=paragraphs(last.content, message.content)))
            else:
                held = paragraphs(held, message.content)
            continue
        if held and message.role in ("user", "tool"):
            message = replace(message, content=paragraphs(held, message.content))
        elif held:
            result.append(Message("user", held))
        result.append(message)
        held = ""
    return [*result, Message("user", held)] if held else result


def take_turns(messages: Sequence[Message]) -> list[Message]:
    """Merge or bridge messages until the user's and the assistant's alternate.

    Rounds of calls do not count as the assistant's turn, as in Mistral's templates.
    """
    result: list[Message] = []
    spoke: Role = "assistant"
    for message in messages:
        role = message.role
        if role in _OTHER and result and result[-1].role == role and not result[-1].tool_calls:
            message = _merged(result.pop(), message)
            spoke = _OTHER[role]
        if role in _OTHER and role == spoke:
            spoke = _OTHER[role]
            result.append(Message(spoke, _NO_MESSAGE))
        if role in _OTHER and not message.tool_calls:
            spoke = role
        result.append(message)
    return result


def _merged(first: Message, second: Message) -> Message:
    return replace(
        second,
        content=paragraphs(first.content, second.content),
        reasoning=first.reasoning if second.reasoning is None else second.reasoning,
        extra={**first.extra, **second.extra},
    )


def for_jinja(
    messages: Sequence[Message], form: Form, *, image_parts: bool = False
) -> list[MessageDict]:
    """The dicts that a template gets.

    With `image_parts`, each of a user's images gets a part, followed by its placeholder as text.
    """
    dicts = [message.as_dict() for message in messages]
    for message, shown in zip(messages, dicts, strict=True):
        if image_parts and message.role == "user" and PLACEHOLDER.search(message.content):
            shown["content"] = _with_image_parts(message.content)
        elif message.role in form.roles_with_parts:
            shown["content"] = [{"type": "text", "text": message.content}]
        elif form.null_content and message.tool_calls and not message.content:
            shown["content"] = None
        if message.reasoning:
            shown[form.reasoning_key] = message.reasoning
        for call in shown.get("tool_calls", ()) if form.arguments_as_text else ():
            call["function"]["arguments"] = _dump(call["function"]["arguments"])
    return dicts


def _with_image_parts(content: str) -> list[dict[str, str]]:
    parts = []
    for text in filter(None, PLACEHOLDER.split(content)):
        if PLACEHOLDER.fullmatch(text):
            parts.append({"type": "image"})
        parts.append({"type": "text", "text": text})
    return parts


def shorten_ids(message: Message) -> Message:
    """Replace the ids of calls and results with `short_id`s."""
    if message.role == "tool":
        return replace(message, tool_call_id=short_id(message.tool_call_id))
    if not message.tool_calls:
        return message
    calls = (replace(call, id=short_id(call.id)) for call in message.tool_calls)
    return replace(message, tool_calls=tuple(calls))


def nested_as_json(message: Message) -> Message:
    """Replace each argument that is a list, an object or null with its JSON text."""

    def flattened(call: ToolCall) -> ToolCall:
        arguments = {
            name: _dump(value) if isinstance(value, list | dict | None) else value
            for name, value in call.arguments.items()
        }
        return replace(call, arguments=arguments)

    calls = tuple(map(flattened, message.tool_calls))
    return replace(message, tool_calls=calls) if calls else message


def separate_calls(messages: Sequence[Message]) -> list[Message]:
    """Turn a message with several calls into one message for each, followed by its result."""
    result: list[Message] = []
    later: dict[str, Message] = {}
    for message in messages:
        if message.role != "tool":
            result += later.values()
            later = {}
        elif message.tool_call_id in later:
            result.append(later.pop(message.tool_call_id))
        if calls := message.tool_calls:
            single = [replace(message, tool_calls=calls[:1])]
            single += [Message("assistant", tool_calls=(call,)) for call in calls[1:]]
            later = {call.id: one for call, one in zip(calls, single, strict=True)}
            if len(later) < len(calls):
                result += single
                later = {}
        else:
            result.append(message)
    return result + list(later.values())


def text_as_reasoning(message: Message) -> Message:
    """Move the text beside calls to the reasoning, which templates show before the calls."""
    if not (message.tool_calls and message.content):
        return message
    return replace(
        message, content="", reasoning=paragraphs(message.reasoning or "", message.content)
    )


def with_reasoning(message: Message) -> Message:
    """Give empty reasoning to an assistant message that has none."""
    lacks = message.role == "assistant" and message.reasoning is None
    return replace(message, reasoning="") if lacks else message


def with_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], syntax: CallSyntax
) -> list[Message]:
    """Add `tools`, which may be none, and the form of a call to the system message."""
    name = syntax.open + "<function name>" + syntax.after_name
    call = name.replace('"<function name>"', "<function name>").replace(NUMBER, "0")
    call += f"<JSON object>{syntax.after_arguments}{syntax.close}"
    listed = "\n".join(_dump(tool["function"]) for tool in tools)
    form = _CALL_FORM.format(what="one" if tools else "a function", call=call)
    return _with_instruction(messages, paragraphs(listed and _TOOLS.format(tools=listed), form))


def spell_out_calls(message: Message, syntax: CallSyntax) -> Message:
    """Write calls as part of the assistant's text."""
    if not message.tool_calls:
        return message
    text = "\n".join(filter(None, [message.content, syntax.written(message.tool_calls)]))
    return replace(message, content=text, tool_calls=())


def spell_out_results(messages: Sequence[Message]) -> list[Message]:
    """Write results as the user's text."""
    result: list[Message] = []
    names: dict[str, str] = {}
    after_result = False
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        plain = message
        if message.tool_calls:
            names = {call.id: call.name for call in message.tool_calls}
        elif message.role == "tool":
            text = f"{names.get(message.tool_call_id, 'The function')} returned: {message.content}"
            if following is None or following.role not in ("tool", "user"):
                text = paragraphs(text, _AFTER_RESULTS)
            plain = Message("user", text)
        if after_result and plain.role == "user":
            # Many templates insist that user and assistant take turns.
            result[-1] = replace(result[-1], content=f"{result[-1].content}\n\n{plain.content}")
        else:
            result.append(plain)
        after_result = message.role == "tool"
    return result


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def split_reasoning(message: Message, style: ReasoningStyle) -> Message:
    """Move reasoning that was left in an assistant's content to `reasoning`."""
    content = message.content.lstrip()
    if message.role == "assistant" and content.startswith(style.open):
        thought, closed, answer = content[len(style.open) :].partition(style.close)
        if closed:
            return replace(message, reasoning=thought.strip(), content=answer.lstrip("\n"))
    return message
