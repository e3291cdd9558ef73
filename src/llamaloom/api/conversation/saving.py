"""Saves and loads a conversation, with the part of the prefix cache that belongs to it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llamaloom.api.conversation import file as conversation_file
from llamaloom.api.conversation.turn import prompt_tokens
from llamaloom.api.drivers.flow import Blocking, StreamFlow
from llamaloom.api.prefixes import export_prefix, import_prefix
from llamaloom.api.requests import Requests
from llamaloom.chat.history import Message
from llamaloom.engine.kv.trie import common_length
from llamaloom.errors import StateError
from llamaloom.host.files import written_atomically


def save(
    path: Path,
    messages: list[Message],
    dropped: list[Message],
    options: Mapping[str, Any],
    requests: Requests | None,
) -> StreamFlow[Any, None]:
    """Write the file whole or not at all. It gets the model's state if `requests` is given."""
    document = yield Blocking(lambda: conversation_file.document(messages, dropped))
    tokens: list[int] = []
    if requests and messages:
        tokens = yield from _computed(requests, messages, options)
    try:
        with ExitStack() as stack:
            temporary = yield Blocking(lambda: stack.enter_context(written_atomically(path)))
            file = yield Blocking(lambda: stack.enter_context(temporary.open("wb")))
            yield Blocking(lambda: file.write(document))
            if requests and tokens:
                file.write(conversation_file.STATE_FOLLOWS)
                yield from export_prefix(requests.runtime, tokens, options, file)
            yield Blocking(stack.close)
    except OSError as error:
        raise StateError(f"{path} cannot be written: {error.strerror}.") from error


def load(
    path: Path, options: Mapping[str, Any], requests: Requests | None
) -> StreamFlow[Any, tuple[list[Message], list[Message]]]:
    """The messages and the dropped ones. Any state goes into the cache of `requests`, if given."""
    try:
        with (yield Blocking(lambda: path.open("rb"), discard=lambda file: file.close())) as file:
            messages, dropped, more = yield Blocking(lambda: conversation_file.read(file, path))
            if requests and more:
                try:
                    yield from import_prefix(requests.runtime, options, file, str(path))
                except StateError as error:
                    raise StateError(f"{error} state=False loads the messages alone.") from error
    except OSError as error:
        raise StateError(f"{path} cannot be read: {error.strerror}.") from error
    return messages, dropped


def _computed(
    requests: Requests, messages: list[Message], options: Mapping[str, Any]
) -> StreamFlow[Any, list[int]]:
    """The tokens that the next prompt will start with, after bringing them into the cache."""
    tokens: list[int] = yield Blocking(lambda: _next_prefix(requests, messages, options))
    tokens = tokens[: requests.runtime.context_size - 1]
    terms = {name: options[name] for name in ("lora", "cache_salt", "priority") if name in options}
    if tokens:
        keywords = {**terms, "max_tokens": 0}
        yield from requests.run(lambda: requests.complete(tokens, keywords), streaming=False)
    return tokens


def _next_prefix(
    requests: Requests, messages: list[Message], options: Mapping[str, Any]
) -> list[int]:
    last = messages[-1]
    if last["role"] in ("user", "tool"):
        return prompt_tokens(requests, messages, options)
    role = "tool" if last.get("tool_calls") else "user"
    one, other = (
        prompt_tokens(requests, [*messages, {"role": role, "content": text}], options)
        for text in ("a", "0")
    )
    return one[: common_length(one, other)]
