"""A conversation on disk: a JSON document and, after a zero byte, perhaps the model's state."""

from __future__ import annotations

import json
from pathlib import Path
from typing import BinaryIO

from llamaloom.chat.message_dicts import MessageDict, has_images
from llamaloom.chat.messages import parse_message
from llamaloom.errors import InputError, StateError

# Version 2 may hold images. A conversation without any is still written as version 1.
VERSION = 2
STATE_FOLLOWS = b"\0"
_FORMAT = "llamaloom-conversation"
_BLOCK = 1 << 16


def document(messages: list[MessageDict], dropped: list[MessageDict]) -> bytes:
    """The JSON document. What `read` would refuse is refused here."""
    _check(messages, "messages")
    _check(dropped, "dropped")
    version = VERSION if any(map(has_images, [*messages, *dropped])) else 1
    content = {"format": _FORMAT, "version": version, "messages": messages, "dropped": dropped}
    try:
        return json.dumps(content, ensure_ascii=False, indent=1).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The messages cannot be written as JSON: {error}.") from error


def read(file: BinaryIO, path: Path) -> tuple[list[MessageDict], list[MessageDict], bool]:
    """The messages, the dropped messages, and whether `file` now stands at the start of state."""
    text, found = bytearray(), b""
    while not found and (block := file.read(_BLOCK)):
        before, found, _ = block.partition(STATE_FOLLOWS)
        text += before
    file.seek(len(text) + len(found))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise StateError(f"{path} is not a saved conversation, or is damaged.")
    if content.get("version") not in range(1, VERSION + 1):
        raise StateError(
            f"{path} has format version {content.get('version')!r}, and this llamaloom reads"
            f" up to version {VERSION}.",
            remedy="Upgrade llamaloom.",
        )
    try:
        messages = _check(content.get("messages"), "messages")
        return messages, _check(content.get("dropped", []), "dropped"), bool(found)
    except InputError as error:
        raise StateError(f"{path} is damaged: {error}") from error


def _check(messages: object, name: str) -> list[MessageDict]:
    if not isinstance(messages, list):
        raise InputError(f"{name} must be a list, not {type(messages).__name__}.")
    for index, message in enumerate(messages):
        parse_message(message, f"{name}[{index}]")
    return messages
