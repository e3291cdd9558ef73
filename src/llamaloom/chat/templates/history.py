"""Changes to normalised history for templates that cannot show it as it is.

Each function returns new messages and leaves those it was given unchanged.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence, Set
from typing import Any

from llamaloom.chat.images import PLACEHOLDER
from llamaloom.chat.messages import Message, short_id
from llamaloom.chat.parsing.reasoning import ReasoningStyle

_TOOL_INSTRUCTIONS = """\
You can call these functions:
{tools}

To call one, reply in this form:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>
Its result comes back in the next message."""
# Without this, or with results in tags, a small model goes on calling instead of answering.
_AFTER_RESULTS = "Unless you need more, tell me in plain words what you found."
_SCHEMA = "Give your answer as JSON that fits this JSON Schema:\n{schema}"
_OTHER = {"user": "assistant", "assistant": "user"}
# Mistral's templates refuse an empty message.
_NO_MESSAGE = "(no message)"


def _join(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def with_schema(messages: Sequence[Message], schema: str) -> list[Message]:
    """Add the schema of the answer to the system message."""
    return _with_instruction(messages, _SCHEMA.format(schema=schema))


def _with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": _join(messages[0]["content"], text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def fold_system(messages: Sequence[Message], *, keep_first: bool) -> list[Message]:
    """Put the text of each system message in front of the next user message."""
    result: list[Message] = []
    held = ""
    for position, message in enumerate(messages):
        if message["role"] == "system" and (position > 0 or not keep_first):
            held = _join(held, message["content"])
        elif message["role"] == "user":
            result.append({**message, "content": _join(held, message["content"])})
            held = ""
        else:
            result.append(message)
    if held and result and result[-1]["role"] == "user":
        result[-1] = {**result[-1], "content": _join(result[-1]["content"], held)}
    elif held:
        result.append({"role": "user", "content": held})
    return result


def take_turns(messages: Sequence[Message]) -> list[Message]:
    """Merge or bridge messages until the user's and the assistant's alternate.

    Rounds of calls do not count as the assistant's turn, as in Mistral's templates.
    """
    result: list[Message] = []
    spoke = "assistant"
    for message in messages:
        role, last = message["role"], result[-1] if result else {}
        if role in ("user", "assistant") and last.get("role") == role and "tool_calls" not in last:
            result.pop()
            message = {**last, **message, "content": _join(last["content"], message["content"])}
            spoke = _OTHER[role]
        if role in _OTHER and role == spoke:
            spoke = _OTHER[role]
            result.append({"role": spoke, "content": _NO_MESSAGE})
        if role in _OTHER and "tool_calls" not in message:
            spoke = role
        result.append(message)
    return result


def content_as_parts(messages: Sequence[Mapping[str, Any]], roles: Set[str]) -> list[Message]:
    """Turn the content of the messages of `roles` into a list of one text part."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if message["role"] in roles
        else dict(message)
        for message in messages
    ]


def images_as_parts(messages: Sequence[Message]) -> list[Message]:
    """Give each of the users' images a part, with its placeholder in a text part behind it."""

    def parts(text: str) -> list[dict[str, str]]:
        found: list[dict[str, str]] = []
        for piece in filter(None, PLACEHOLDER.split(text)):
            found += [{"type": "image"}] if PLACEHOLDER.fullmatch(piece) else []
            found.append({"type": "text", "text": piece})
        return found

    result = list(messages)
    for position, message in enumerate(messages):
        content = message["content"]
        text = content if isinstance(content, str) else content[0]["text"]
        if message["role"] == "user" and PLACEHOLDER.search(text):
            result[position] = {**message, "content": parts(text)}
    return result


def shorten_ids(messages: Sequence[Message]) -> list[Message]:
    """Replace the ids of calls and results with `short_id`s."""
    result = [dict(message) for message in messages]
    for message in result:
        if message["role"] == "tool":
            message["tool_call_id"] = short_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**call, "id": short_id(call["id"])} for call in calls]
    return result


def nested_as_json(messages: Sequence[Message]) -> list[Message]:
    """Replace each argument that is a list, an object or null with its JSON text."""

    def flattened(function: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {
            name: _dump(value) if isinstance(value, list | dict | None) else value
            for name, value in function["arguments"].items()
        }
        return {**function, "arguments": arguments}

    result = [dict(message) for message in messages]
    for message in result:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**c, "function": flattened(c["function"])} for c in calls]
    return result


def separate_calls(messages: Sequence[Message]) -> list[Message]:
    """Turn a message with several calls into one message for each, followed by its result."""
    result: list[Message] = []
    later: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            result += later.values()
            later = {}
        elif message["tool_call_id"] in later:
            result.append(later.pop(message["tool_call_id"]))
        if calls := message.get("tool_calls"):
            single = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            single[0] = {**message, "tool_calls": calls[:1]}
            later = {call["id"]: one for call, one in zip(calls, single, strict=True)}
            if len(later) < len(calls):
                result += single
                later = {}
        else:
            result.append(message)
    return result + list(later.values())


def reasoning_as_thinking(messages: Sequence[Message]) -> list[Message]:
    """Move reasoning to `thinking`, where gpt-oss's template looks for it."""
    result = [dict(message) for message in messages]
    for message in result:
        if thought := message.get("reasoning_content"):
            message["thinking"] = thought
            if "tool_calls" in message:
                # The template refuses a call that comes with both.
                message.update(thinking=_join(thought, message["content"]), content="")
    return result


def with_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Give empty reasoning to each assistant message that has none."""
    return [
        {"reasoning_content": "", **message} if message["role"] == "assistant" else message
        for message in messages
    ]


def spell_out_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    """Write tools, calls and results as ordinary system, assistant and user text."""
    result: list[Message] = []
    names: dict[str, str] = {}
    after_result = False
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        if calls := message.get("tool_calls"):
            blocks = [f"<tool_call>\n{_dump(call['function'])}\n</tool_call>" for call in calls]
            plain["content"] = "\n".join(filter(None, [message["content"], *blocks]))
            names = {call["id"]: call["function"]["name"] for call in calls}
        elif message["role"] == "tool":
            name = names.get(message["tool_call_id"], "The function")
            text = f"{name} returned: {message['content']}"
            if following is None or following["role"] not in ("tool", "user"):
                text = _join(text, _AFTER_RESULTS)
            plain = {"role": "user", "content": text}
        if after_result and plain["role"] == "user":
            # Many templates insist that user and assistant take turns.
            result[-1]["content"] += "\n\n" + plain["content"]
        else:
            result.append(plain)
        after_result = message["role"] == "tool"
    if tools:
        listed = "\n".join(_dump(tool["function"]) for tool in tools)
        return _with_instruction(result, _TOOL_INSTRUCTIONS.format(tools=listed))
    return result


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def split_reasoning(messages: Sequence[Message], style: ReasoningStyle) -> list[Message]:
    """Move reasoning that was left in an assistant's content to `reasoning_content`."""
    result = list(messages)
    for position, message in enumerate(messages):
        content = message["content"].lstrip()
        if message["role"] == "assistant" and content.startswith(style.open):
            thought, closed, answer = content[len(style.open) :].partition(style.close)
            if closed:
                parts = {"reasoning_content": thought.strip(), "content": answer.lstrip("\n")}
                result[position] = {**message, **parts}
    return result
