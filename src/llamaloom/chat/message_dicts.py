"""Messages as users give and get them: OpenAI-shaped dicts, which have not been validated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from llamaloom.chat.images import embedded, is_image_part, source_of
from llamaloom.errors import InputError
from llamaloom.host.images import is_image

MessageDict = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}
TEXT_PARTS = ("text", "input_text", "output_text")


def as_dicts(messages: Any) -> list[MessageDict]:
    """A user's text, one message or several as a new list. Dicts among them are not copied."""
    if is_one_message(messages):
        return [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping) or hasattr(messages, "model_dump"):
        messages = [messages]
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise InputError(f"Expected text or messages, not {type(messages).__name__}.")
    found = (as_mapping(given, f"messages[{index}]") for index, given in enumerate(messages))
    return [message if isinstance(message, dict) else dict(message) for message in found]


def with_data_urls(messages: list[MessageDict]) -> list[MessageDict]:
    """`messages`, with copies in OpenAI's form for those that have a path, bytes or a PIL image."""
    return [
        _with_data_urls(message, f"messages[{index}]") if _has_unread_images(message) else message
        for index, message in enumerate(messages)
    ]


def has_images(message: Mapping[str, Any]) -> bool:
    """Whether a message has an image, in any form."""
    return bool(_image_parts(message))


def is_content(content: Any) -> bool:
    """Whether a tool's result is content, and not data to be written as JSON."""
    if not isinstance(content, list | tuple):
        return content is None or isinstance(content, str) or is_image(content)
    return any(map(is_image, content)) or (bool(content) and all(map(_is_part, content)))


def is_one_message(given: Any) -> bool:
    """Whether it is what one message holds, and not a list of messages."""
    if isinstance(given, list | tuple):
        return any(map(is_image_part, given))
    return isinstance(given, str) or is_image(given)


def as_mapping(given: Any, path: str) -> Mapping[str, Any]:
    """`given`, or the fields of a Pydantic model such as the OpenAI client's messages."""
    if hasattr(given, "model_dump"):
        given = given.model_dump(exclude_none=True)
    if not isinstance(given, Mapping):
        raise InputError(f"{path} must be a dict, not {type(given).__name__}.")
    return given


def _with_data_urls(message: MessageDict, path: str) -> MessageDict:
    content = embedded(message["content"], f"{path}.content", is_result=_is_result(message))
    return {**message, "content": content}


def _is_result(message: Mapping[str, Any]) -> bool:
    return ROLES.get(str(message.get("role"))) == "tool"


def _image_parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    if _is_result(message) and not is_content(content):
        return []
    return list(filter(is_image_part, content if isinstance(content, list | tuple) else [content]))


def _has_unread_images(message: Mapping[str, Any]) -> bool:
    return any(is_image(source_of(part)) for part in _image_parts(message))


def _is_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    # Search results and the like also have a type "image".
    holds_image = is_image(part.get("image")) or part.get("type") in ("image_url", "input_image")
    return holds_image or part.get("type") in TEXT_PARTS
