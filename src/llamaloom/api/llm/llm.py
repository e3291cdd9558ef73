"""`LLM` and `AsyncLLM`: requests from any number of threads or tasks, woven into shared batches."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

from typing_extensions import Unpack

from llamaloom import checks
from llamaloom.api.conversation.conversation import (
    AsyncConversation,
    Conversation,
    ConversationOptions,
    Input,
)
from llamaloom.api.drivers.flow import awaitable, blocking
from llamaloom.api.drivers.resource import AsyncResource, Resource
from llamaloom.api.drivers.streams import streaming, streaming_async
from llamaloom.api.llm.flows import LLMFlows
from llamaloom.api.model import AsyncModel, LoadOptions, Model, Source, model_for
from llamaloom.api.options import Overflow, Speculate, check_keywords, read_speculate
from llamaloom.api.requests import Requests
from llamaloom.api.runtime import Runtime
from llamaloom.api.sizing import ContextOptions, slots_for
from llamaloom.chat.format import ChatFormat
from llamaloom.engine.kv.shift import shift_policy
from llamaloom.engine.speculation.drafters import call_hook
from llamaloom.errors import InputError
from llamaloom.host.reservations import available_ram

MAX_SEQUENCES = 192
_MOST_CACHE_BYTES = 1 << 30


class LLMOptions(ContextOptions, LoadOptions, total=False):
    """The options of a model and a context, and five more. docs/requests.md describes them."""

    overflow: Overflow
    speculate: Speculate
    cache_bytes: int
    max_queue: int
    chat_template: str


class LLM(LLMFlows, Resource):
    """Runs requests on one model. Safe to share between threads.

    `source` is a GGUF file, a folder, a hub repository or a `Model`. A model that it opened
    itself closes with it.
    """

    def __init__(self, source: Source | Model | AsyncModel, **options: Unpack[LLMOptions]) -> None:
        given = check_keywords(options, LLMOptions)
        defaults = {
            "overflow": given.get("overflow", "raise"),
            "speculate": given.get("speculate", "auto"),
        }
        shift_policy(defaults["overflow"])
        read_speculate(defaults["speculate"])
        sequences = checks.integer("sequences", given.get("sequences", 16), 1, MAX_SEQUENCES)
        max_queue = checks.integer("max_queue", given.get("max_queue", 16_384), 0)
        cache_bytes = given.get("cache_bytes", min(_MOST_CACHE_BYTES, available_ram() // 8))
        checks.integer("cache_bytes", cache_bytes, 0)
        template = given.get("chat_template")
        if not isinstance(template, str | None):
            raise InputError(f"chat_template must be Jinja source, not {template!r:.80}.")
        model, owned = model_for(source, given)
        with ExitStack() as undo:
            if owned:
                undo.callback(model.close)
            runtime = Runtime(
                model,
                given,
                sequences=sequences,
                slots=slots_for(model, sequences),
                max_queue=max_queue,
                cache_bytes=cache_bytes,
            )
            undo.pop_all()
        self._owned = model if owned else None
        self._requests = Requests(runtime, _chat_format(model, template), defaults)
        release, on_close = runtime.engine.close, given.get("on_close")
        Resource.__init__(self, "LLM", release, parent=model, on_close=on_close)
        self.on_close(functools.partial(call_hook, defaults["speculate"], "close"))

    @property
    def model(self) -> Model:
        """The model that it runs."""
        return self._requests.runtime.model

    @property
    def closed(self) -> bool:
        """Whether it or its model has been closed, or its engine has failed for good."""
        return self._closed or self._requests.runtime.engine.stopped

    chat = blocking(LLMFlows._chat)
    stream_chat = streaming(LLMFlows._stream_chat)
    complete = blocking(LLMFlows._complete)
    stream_complete = streaming(LLMFlows._stream_complete)
    infill = blocking(LLMFlows._infill)
    stream_infill = streaming(LLMFlows._stream_infill)
    map = streaming(LLMFlows._map)
    score = blocking(LLMFlows._score)
    score_many = blocking(LLMFlows._score_many)
    choose = blocking(LLMFlows._choose)
    perplexity = blocking(LLMFlows._perplexity)
    clear_cache = blocking(LLMFlows._clear_cache)

    def conversation(
        self, messages: Input = (), **options: Unpack[ConversationOptions]
    ) -> Conversation:
        """Start a conversation, perhaps from `messages`. `chat`'s keywords hold for every turn."""
        return Conversation(self._open_requests, messages, options)

    @property
    def _llm(self) -> LLM:
        return self

    def _settle(self) -> None:
        self._requests.runtime.engine.join()
        if self._owned and not self._owned.closed:
            self._owned.close()


class AsyncLLM(LLMFlows, AsyncResource[LLM]):
    """An `LLM` for asyncio. It loads in `async with` or `await AsyncLLM.open(...)`."""

    def __init__(self, source: Source | Model | AsyncModel, **options: Unpack[LLMOptions]) -> None:
        given: Any = check_keywords(options, LLMOptions)
        on_progress = given.pop("on_progress", None)
        super().__init__(lambda report: LLM(source, on_progress=report, **given), on_progress)

    @property
    def model(self) -> Model:
        """The model that it runs."""
        return self._inner.model

    chat = awaitable(LLMFlows._chat)
    stream_chat = streaming_async(LLMFlows._stream_chat)
    complete = awaitable(LLMFlows._complete)
    stream_complete = streaming_async(LLMFlows._stream_complete)
    infill = awaitable(LLMFlows._infill)
    stream_infill = streaming_async(LLMFlows._stream_infill)
    map = streaming_async(LLMFlows._map)
    score = awaitable(LLMFlows._score)
    score_many = awaitable(LLMFlows._score_many)
    choose = awaitable(LLMFlows._choose)
    perplexity = awaitable(LLMFlows._perplexity)
    clear_cache = awaitable(LLMFlows._clear_cache)

    def conversation(
        self, messages: Input = (), **options: Unpack[ConversationOptions]
    ) -> AsyncConversation:
        """Start a conversation, perhaps from `messages`. `chat`'s keywords hold for every turn."""
        return AsyncConversation(self._open_requests, messages, options)

    @property
    def _llm(self) -> LLM:
        return self._inner


def _chat_format(model: Model, template: str | None) -> ChatFormat:
    for_tools = model.info.metadata.get("tokenizer.chat_template.tool_use")
    return ChatFormat(
        model._native.vocabulary,
        template or model.info.chat_template,
        tool_template=for_tools if isinstance(for_tools, str) and not template else None,
    )
