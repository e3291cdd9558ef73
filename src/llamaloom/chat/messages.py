"""Brings OpenAI-shaped history, in all its usual forms, into the one form that templates get."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from llamaloom.chat.images import (
    LEFT_OUT,
    ImageHook,
    embedded,
    is_image_part,
    placeholder_of,
    source_of,
    unread,
)
from llamaloom.errors import InputError
from llamaloom.grammar.partial import partial_value
from llamaloom.host.images import ImageError, is_image

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_NO_RESULT = "(no result)"


def normalize(messages: Any, system: str | None, images: ImageHook = unread) -> list[Message]:
    """Copy `messages` so that content is text, arguments are dicts, and every call has an id.

    `system` and the system messages at the start become one message. Results follow their calls,
    in the same order. `images` gives the text that stands for each image.
    """
    if _is_one_message(messages):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise InputError(
            f"messages must be text or a list of messages, not {type(messages).__name__}."
        )
    if not messages:
        raise InputError("messages is empty. Give at least one message.")
    if system is not None and not isinstance(system, str):
        raise InputError(f"system must be text, not {type(system).__name__}.")
    result = [] if system is None else [{"role": "system", "content": system}]
    for index, given in enumerate(messages):
        message = normalize_message(given, f"messages[{index}]", images)
        if message["role"] == "system" and len(result) == 1 and result[0]["role"] == "system":
            result[0]["content"] += "\n\n" + message["content"]
        elif "tool_calls" in message and result and "tool_calls" in result[-1]:
            result[-1]["tool_calls"] += message["tool_calls"]
            result[-1]["content"] = "\n\n".join(
                filter(None, [result[-1]["content"], message["content"]])
            )
        else:
            result.append(message)
    _link_results(result)
    return _in_order_of_calls(result)


def normalize_message(given: Any, path: str, images: ImageHook = unread) -> Message:
    """One message of `normalize`. `path` names it in errors."""
    given = _mapping(given, path)
    role = given.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        # Templates build control tokens from the role, so it cannot be free text.
        raise InputError(
            f"{path} has the role {role!r}. Use system, developer, user, assistant or tool."
        )
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = role = _ROLES[role]
    content = given.get("content")
    if role == "tool" and not is_content(content):
        content = _dump(content, f"{path}.content")
    message["content"], thought = _text(content, f"{path}.content", role, images)
    for key in _REASONING_KEYS:
        if isinstance(value := message.pop(key, None), str):
            thought = thought or value
    if thought:
        message["reasoning_content"] = thought
    calls = message.pop("tool_calls", None) or []
    if not isinstance(calls, list | tuple):
        raise InputError(f"{path}.tool_calls must be a list, not {type(calls).__name__}.")
    if legacy := message.pop("function_call", None):
        calls = [*calls, legacy]
    if calls:
        message["tool_calls"] = [
            _call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    return message


def as_dicts(messages: Any) -> list[Message]:
    """A user's text, one message or several as a new list. Dicts among them are not copied."""
    if _is_one_message(messages):
        return [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping) or hasattr(messages, "model_dump"):
        messages = [messages]
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise InputError(f"Expected text or messages, not {type(messages).__name__}.")
    found = (_mapping(given, f"messages[{index}]") for index, given in enumerate(messages))
    return [message if isinstance(message, dict) else dict(message) for message in found]


def with_data_urls(messages: list[Message]) -> list[Message]:
    """`messages`, with copies in OpenAI's form for those that have a path, bytes or a PIL image."""
    return [
        _with_data_urls(message, f"messages[{index}]") if _has_unread_images(message) else message
        for index, message in enumerate(messages)
    ]


def has_images(message: Mapping[str, Any]) -> bool:
    """Whether a message has an image, in any form."""
    return bool(_image_parts(message))


def short_id(text: str) -> str:
    """An id of nine letters and digits, the only kind that Mistral's templates accept."""
    if len(text) == 9 and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _with_data_urls(message: Message, path: str) -> Message:
    content = embedded(message["content"], f"{path}.content", is_result=_is_result(message))
    return {**message, "content": content}


def _is_result(message: Mapping[str, Any]) -> bool:
    return _ROLES.get(str(message.get("role"))) == "tool"


def _image_parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    if _is_result(message) and not is_content(content):
        return []
    return list(filter(is_image_part, content if isinstance(content, list | tuple) else [content]))


def _has_unread_images(message: Mapping[str, Any]) -> bool:
    return any(is_image(source_of(part)) for part in _image_parts(message))


def _mapping(given: Any, path: str) -> Mapping[str, Any]:
    if hasattr(given, "model_dump"):
        given = given.model_dump(exclude_none=True)
    if not isinstance(given, Mapping):
        raise InputError(f"{path} must be a dict, not {type(given).__name__}.")
    return given


def _is_one_message(given: Any) -> bool:
    """Whether it is what one message holds, and not a list of messages."""
    if isinstance(given, list | tuple):
        return any(map(is_image_part, given))
    return isinstance(given, str) or is_image(given)


def is_content(content: Any) -> bool:
    """Whether a tool's result is content, and not data to be written as JSON."""
    if not isinstance(content, list | tuple):
        return content is None or isinstance(content, str) or is_image(content)
    return any(map(is_image, content)) or (bool(content) and all(map(_is_part, content)))


def _is_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    # Search results and the like also have a type "image".
    holds_image = is_image(part.get("image")) or part.get("type") in ("image_url", "input_image")
    return holds_image or part.get("type") in _TEXT_PARTS


def _text(content: Any, path: str, role: str, images: ImageHook) -> tuple[str, str]:
    """The text and the reasoning in a message's content."""
    if content is None or isinstance(content, str):
        return content or "", ""
    content = [content] if is_image(content) else content
    if not isinstance(content, list | tuple):
        raise InputError(f"{path} must be text or a list of parts, not {type(content).__name__}.")
    texts: list[str] = []
    thoughts: list[str] = []
    gap = ""
    for index, given in enumerate(content):
        place = f"{path}[{index}]"
        part = {"text": given} if isinstance(given, str) else given
        part = part if is_image(part) else _mapping(part, place)
        if is_image_part(part):
            if (placeholder := _placeholder(part, place, role, images)) is not None:
                texts.append(placeholder)
                gap = ""
                continue
            part = {"text": LEFT_OUT}
        kind = part.get("type", "text")
        if kind not in (*_TEXT_PARTS, "refusal", "thinking"):
            raise InputError(f"{place} has the type {kind!r}, but only text and images are read.")
        key = "text" if kind in _TEXT_PARTS else kind
        if not isinstance(part.get(key), str):
            raise InputError(f"{place} needs text under the key {key!r}.")
        if kind == "thinking":
            thoughts.append(part[key])
        else:
            texts += gap, part[key]
            gap = "\n"
    return "".join(texts), "\n".join(thoughts)


def _placeholder(part: Any, path: str, role: str, images: ImageHook) -> str | None:
    """None for an unreadable image in a tool's result, which a client cannot take back."""
    try:
        placeholder = placeholder_of(part, path, images)
    except ImageError:
        if role == "tool":
            return None
        raise
    if placeholder is None and role != "tool":
        raise InputError(
            f"{path} is an image, but the model reads only text.",
            remedy="Use a vision model, or name this one's mmproj file as the projector.",
        )
    return placeholder


def _dump(value: Any, path: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be written as JSON: {error}.") from error


def _call(given: Any, path: str) -> Message:
    call = _mapping(given, path)
    function = _mapping(call.get("function", call), f"{path}.function")
    name, arguments = function.get("name"), function.get("arguments") or {}
    if not isinstance(name, str) or not name:
        raise InputError(f"{path} needs the name of the function that was called.")
    text = arguments if isinstance(arguments, str) else _dump(arguments, path)
    try:
        arguments = {} if text.strip() in ("", "null") else json.loads(text)
    except (ValueError, RecursionError) as error:
        if not text.lstrip().startswith("{"):
            raise InputError(f"The arguments of {path} are not valid JSON: {error}.") from error
        # A call that was cut off stays in a client's history, and must not end the chat.
        arguments = partial_value(text) or {}
    if not isinstance(arguments, dict):
        raise InputError(f"The arguments of {path} must be a JSON object.")
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _link_results(messages: list[Message]) -> None:
    """Give ids to calls and results that lack them, pairing the two in order."""
    waiting: list[str] = []
    for position, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                call["id"] = call["id"] or short_id(f"{position}.{index}")
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool":
            default = waiting[0] if waiting else short_id(f"{position}.")
            message["tool_call_id"] = answered = str(message.get("tool_call_id") or default)
            waiting = [pending for pending in waiting if pending != answered]


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place says which call a result answers."""
    starts = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    ordered = messages[: starts[0]] if starts else messages
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        asking, *following = messages[start:end]
        results: dict[str, list[Message]] = {}
        for message in following:
            if message["role"] == "tool":
                results.setdefault(message["tool_call_id"], []).append(message)
        ordered.append(asking)
        placed: set[int] = set()
        skipped: list[Message] = []
        for call in asking.get("tool_calls", ()):
            if waiting := results.get(call["id"]):
                ordered += [*skipped, waiting.pop(0)]
                placed.add(id(ordered[-1]))
                skipped = []
            else:
                skipped.append({"role": "tool", "tool_call_id": call["id"], "content": _NO_RESULT})
        ordered += [message for message in following if id(message) not in placed]
    return ordered
