"""Saves and loads a conversation, with the part of the prefix cache that belongs to it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from llamaloom.api.conversation import file as conversation_file
from llamaloom.api.drivers.flow import Blocking, StreamFlow
from llamaloom.api.parsing import GRAMMAR_KEYWORDS, RequestConfig, read_job
from llamaloom.api.requests import PreparedRequest, Requests
from llamaloom.chat.format import ChatConfig
from llamaloom.chat.message_dicts import MessageDict, with_data_urls
from llamaloom.engine.jobs.generation import GenerationConfig
from llamaloom.engine.jobs.images import Chunk
from llamaloom.engine.kv import statefile
from llamaloom.engine.kv.media import edge_before
from llamaloom.engine.kv.tape import Tape
from llamaloom.engine.kv.trie import common_length
from llamaloom.errors import StateError
from llamaloom.grammar.request import from_keywords
from llamaloom.host import checks
from llamaloom.host.files import PRIVATE, written_atomically


def save(
    path: Path,
    messages: list[MessageDict],
    dropped: list[MessageDict],
    options: Mapping[str, Any],
    requests: Requests | None,
) -> StreamFlow[Any, None]:
    """Write the file whole or not at all. It gets the model's state if `requests` is given."""
    messages, dropped = yield Blocking(lambda: (with_data_urls(messages), with_data_urls(dropped)))
    document = yield Blocking(lambda: conversation_file.document(messages, dropped))
    tokens: list[int] = []
    if requests and messages:
        config: RequestConfig = yield Blocking(lambda: _config(requests, options))
        tokens = yield from _computed(requests, messages, config)
    try:
        with ExitStack() as stack:
            writing = written_atomically(path, mode=PRIVATE)
            temporary = yield Blocking(lambda: stack.enter_context(writing))
            file = yield Blocking(lambda: stack.enter_context(temporary.open("wb")))
            yield Blocking(lambda: file.write(document))
            if requests and tokens:
                file.write(conversation_file.STATE_FOLLOWS)
                runtime, key = requests.runtime, config.job.key
                tape = yield runtime.engine.export_prefix(tokens, key)
                yield Blocking(lambda: statefile.dump(file, tape, runtime.identity(key)))
            yield Blocking(stack.close)
    except OSError as error:
        raise StateError(f"{path} cannot be written: {error.strerror}.") from error


def load(
    path: Path, options: Mapping[str, Any], requests: Requests | None
) -> StreamFlow[Any, tuple[list[MessageDict], list[MessageDict]]]:
    """The messages and the dropped ones. Any state goes into the cache of `requests`, if given."""
    try:
        with (yield Blocking(lambda: path.open("rb"), discard=lambda file: file.close())) as file:
            messages, dropped, more = yield Blocking(lambda: conversation_file.read(file, path))
            if requests and more:
                tape = yield Blocking(lambda: _import(requests, options, file, path))
                yield requests.runtime.engine.import_prefix(tape)
    except OSError as error:
        raise StateError(f"{path} cannot be read: {error.strerror}.") from error
    return messages, dropped


def _config(requests: Requests, options: Mapping[str, Any]) -> RequestConfig:
    """For a request that only computes its prompt. It may load an adapter."""
    return RequestConfig(
        job=replace(read_job(options, requests.defaults.job, requests.runtime), timeout=None),
        generation=GenerationConfig(max_tokens=0),
        chat=checks.parse(ChatConfig(), options),
        grammar=from_keywords(**{name: options.get(name) for name in GRAMMAR_KEYWORDS}),
    )


def _import(requests: Requests, options: Mapping[str, Any], file: BinaryIO, path: Path) -> Tape:
    key = _config(requests, options).job.key
    try:
        tape = statefile.parse(file, str(path), requests.runtime.identity(key), images=True)
        return replace(tape, key=key)
    except StateError as error:
        remedy = f"{error.remedy} state=False loads the messages alone.".lstrip()
        raise StateError(error.cause, remedy=remedy) from error


def _computed(
    requests: Requests, messages: list[MessageDict], config: RequestConfig
) -> StreamFlow[Any, list[int]]:
    """The tokens that the next prompt will start with, after bringing them into the cache."""
    prefix, chunks = yield Blocking(lambda: _next_prefix(requests, messages, config))
    tokens: list[int] = prefix[: edge_before(prefix, requests.runtime.context_size - 1)]
    if tokens:
        config = replace(config, grammar=None, job=replace(config.job, chunks=chunks))
        yield from requests.run(PreparedRequest(tokens, config, None), streaming=False)
    return tokens


def _next_prefix(
    requests: Requests, messages: list[MessageDict], config: RequestConfig
) -> tuple[list[int], dict[int, Chunk]]:
    last = messages[-1]
    if last["role"] in ("user", "tool"):
        prompt = requests.chat_prompt(messages, config)
        return prompt.tokens, prompt.chunks
    role = "tool" if last.get("tool_calls") else "user"
    one, other = (
        requests.chat_prompt([*messages, {"role": role, "content": text}], config)
        for text in ("a", "0")
    )
    return one.tokens[: common_length(one.tokens, other.tokens)], one.chunks
