"""The requests of an `LLM`, written once for its sync and its async front."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from typing_extensions import Unpack

from llamaloom.api.drivers.flow import Flow, StreamFlow
from llamaloom.api.llm.mapping import map_prompts
from llamaloom.api.llm.scoring import Prompt, Score, Scorer
from llamaloom.api.options import (
    ChatOptions,
    CompleteOptions,
    MapOptions,
    RequestOptions,
    ScoreOptions,
    check_keywords,
)
from llamaloom.api.requests import Requests
from llamaloom.api.results import Result
from llamaloom.errors import InputError
from llamaloom.events import Event
from llamaloom.stats import Stats

if TYPE_CHECKING:
    from llamaloom.api.llm.llm import LLM

_T = TypeVar("_T")
_R = TypeVar("_R")
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]


class LLMFlows:
    """What `LLM` and `AsyncLLM` have in common."""

    @property
    def _llm(self) -> LLM:
        raise NotImplementedError

    @property
    def context_size(self) -> int:
        """The most tokens that one request holds, prompt and output together."""
        return self._llm._requests.runtime.context_size

    @property
    def sequences(self) -> int:
        """The most requests that are computed at once."""
        return self._llm._requests.runtime.sequences

    def stats(self) -> Stats:
        """The work done so far, and the load now."""
        return self._llm._requests.runtime.stats()

    def dispatch(self) -> None:
        """Run the work that `dispatch=` holds back, or else the next work to come."""
        self._open_requests().runtime.engine.dispatch()

    def _chat(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> StreamFlow[Event, Result]:
        """Answer one message, or OpenAI-style messages, through the model's chat template."""
        requests, given = self._open_requests(), check_keywords(options, ChatOptions)
        return self._alive(requests.run(lambda: requests.chat(messages, given), streaming=False))

    def _stream_chat(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> StreamFlow[Event, Result]:
        """`chat`, as a stream of text, reasoning, tool-call and shift events."""
        requests, given = self._open_requests(), check_keywords(options, ChatOptions)
        return self._alive(requests.run(lambda: requests.chat(messages, given), streaming=True))

    def _complete(
        self, prompt: Prompt, **options: Unpack[CompleteOptions]
    ) -> StreamFlow[Event, Result]:
        """Continue text or token ids, with no template."""
        requests, given = self._open_requests(), check_keywords(options, CompleteOptions)
        return self._alive(requests.run(lambda: requests.complete(prompt, given), streaming=False))

    def _stream_complete(
        self, prompt: Prompt, **options: Unpack[CompleteOptions]
    ) -> StreamFlow[Event, Result]:
        """`complete`, as a stream of text and shift events."""
        requests, given = self._open_requests(), check_keywords(options, CompleteOptions)
        return self._alive(requests.run(lambda: requests.complete(prompt, given), streaming=True))

    def _infill(
        self, prefix: str, suffix: str, **options: Unpack[RequestOptions]
    ) -> StreamFlow[Event, Result]:
        """Write what belongs between `prefix` and `suffix`, on a model with infill tokens."""
        requests, given = self._open_requests(), check_keywords(options, RequestOptions)
        return self._alive(
            requests.run(lambda: requests.infill(prefix, suffix, given), streaming=False)
        )

    def _stream_infill(
        self, prefix: str, suffix: str, **options: Unpack[RequestOptions]
    ) -> StreamFlow[Event, Result]:
        """`infill`, as a stream of text and shift events."""
        requests, given = self._open_requests(), check_keywords(options, RequestOptions)
        return self._alive(
            requests.run(lambda: requests.infill(prefix, suffix, given), streaming=True)
        )

    def _map(
        self,
        prompts: Iterable[Any] | AsyncIterable[Any],
        *,
        template: bool = True,
        **options: Unpack[MapOptions],
    ) -> StreamFlow[Result, None]:
        """`chat` for each prompt, or `complete` with `template=False`: lazy, batched and in order.

        A row that fails has its exception in `error`. A `Request` gives a row its own keywords.
        """
        check_keywords(options, ChatOptions if template else CompleteOptions)
        # Each item would get an event loop of its own, whose end closes a nested async generator.
        if isinstance(prompts, AsyncIterable) and self._llm is self:
            if not isinstance(prompts, Iterable):
                raise InputError("LLM.map cannot read an async iterable. Use AsyncLLM.map.")
            prompts = iter(prompts)
        return self._alive(map_prompts(self._open_requests(), prompts, template, options))

    def _score(
        self, context: Prompt, continuations: Iterable[Prompt], **options: Unpack[ScoreOptions]
    ) -> StreamFlow[None, list[Score]]:
        """The raw log-probabilities of each continuation. The context is computed once."""
        return (yield from self._scorer(options).score([(context, continuations)]))[0]

    def _score_many(
        self, items: Iterable[tuple[Prompt, Iterable[Prompt]]], **options: Unpack[ScoreOptions]
    ) -> StreamFlow[None, list[list[Score]]]:
        """`score` for many (context, continuations) pairs, in shared batches."""
        return self._alive(self._scorer(options).score(items))

    def _choose(
        self, prompt: Prompt, labels: Iterable[str], **options: Unpack[ScoreOptions]
    ) -> StreamFlow[None, str]:
        """The label that is the likeliest continuation of `prompt`, by total log-probability."""
        listed = [] if isinstance(labels, str) or not isinstance(labels, Iterable) else list(labels)
        if not listed or not all(isinstance(label, str) and label for label in listed):
            raise InputError(f"labels must be a list of non-empty strings, not {labels!r:.80}.")
        totals = [score.total for score in (yield from self._score(prompt, listed, **options))]
        return listed[totals.index(max(totals))]

    def _perplexity(
        self,
        text: Prompt,
        *,
        window: int | None = None,
        stride: int | None = None,
        **options: Unpack[ScoreOptions],
    ) -> StreamFlow[None, float]:
        """The perplexity of a text of any length.

        Past `window` tokens (the context size), it rolls on by `stride` (half a window) at a time.
        """
        return self._alive(self._scorer(options).perplexity(text, window, stride))

    def _clear_cache(self) -> Flow[None]:
        """Forget every cached prefix, and the earlier outputs that drafts are taken from."""
        runtime = self._open_requests().runtime
        yield runtime.engine.call(runtime.batcher.forget)

    def _alive(self, flow: StreamFlow[_T, _R]) -> StreamFlow[_T, _R]:
        """This frame refers to `self`, so a stream keeps its `LLM` from being collected."""
        return (yield from flow)

    def _scorer(self, options: Mapping[str, Any]) -> Scorer:
        return Scorer(self._open_requests().runtime, check_keywords(options, ScoreOptions))

    def _open_requests(self) -> Requests:
        self._llm._check_open()
        return self._llm._requests
