"""One generation on an `LLM`: from a prompt and keywords to events and a result."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from llamaloom.api.drivers.flow import (
    Await,
    Blocking,
    Emit,
    Flow,
    Started,
    StreamFlow,
    run_async,
    wait_for,
)
from llamaloom.api.parsing import GRAMMAR_KEYWORDS, RequestConfig, read_request
from llamaloom.api.results import Result, result_of
from llamaloom.chat.format import ChatFormat, Prompt
from llamaloom.chat.parsing.reply_parser import ReplyParser
from llamaloom.engine.jobs.completion import WINDOW, Completion
from llamaloom.engine.jobs.job import overflow_error
from llamaloom.engine.sampling.constraint import Constraint
from llamaloom.errors import ContextOverflowError, InputError, ModelError
from llamaloom.events import Event, TextEvent, TokenLogprob
from llamaloom.grammar import Grammar
from llamaloom.grammar.builds import Build, Preparing, prepare_here, resume
from llamaloom.grammar.partial import partial_value
from llamaloom.grammar.renewal import start_request
from llamaloom.grammar.request import from_keywords, schema_of
from llamaloom.grammar.worker import Task, building
from llamaloom.host.callers import LOCAL, Caller
from llamaloom.runtime.runtime import Runtime

_T = TypeVar("_T")


@dataclass(frozen=True)
class PreparedRequest:
    """A prompt that fits, how to go on from it, and how to read the text that comes."""

    tokens: list[int]
    config: RequestConfig
    parser: ReplyParser | None


Prepare = Callable[[Any, RequestConfig], PreparedRequest | Preparing[PreparedRequest]]


@dataclass(frozen=True)
class Requests:
    """Makes and runs an `LLM`'s generations.

    `read` and the `prepare` methods load, tokenize and compile, so no event loop may call them.
    """

    runtime: Runtime
    chat_format: ChatFormat
    defaults: RequestConfig
    caller: Caller = LOCAL

    def for_caller(self, caller: Caller) -> Requests:
        """The same, under the limits of `caller` and in its share of the engine."""
        if caller is self.caller:
            return self
        return replace(self.with_job(caller=caller.id), caller=caller)

    def with_job(self, **changes: Any) -> Requests:
        """The same, with these defaults for the fields of `JobConfig`."""
        job = replace(self.defaults.job, **changes)
        return replace(self, defaults=replace(self.defaults, job=job))

    def generate(
        self, prepare: Prepare, prompt: Any, options: Mapping[str, Any], streaming: bool
    ) -> StreamFlow[Event, Result]:
        """The whole of one request."""
        prepared = yield from self.drive(self._preparing(prepare, prompt, options))
        return (yield from self.run(prepared, streaming=streaming))

    def drive(self, preparing: Preparing[PreparedRequest]) -> Flow[PreparedRequest]:
        """Prepare on the caller's threads. A server's request holds none while a build runs."""
        caller, grammar = self.caller, None
        if caller is LOCAL:
            prepared = yield Blocking(partial(prepare_here, preparing), caller=caller)
            return cast(PreparedRequest, prepared)
        deadline = time.monotonic() + caller.grammar_seconds
        while True:
            step = yield Blocking(partial(resume, preparing, grammar), caller=caller)
            if isinstance(step, PreparedRequest):
                return step
            with building((step.key, id(step.vocabulary)), step.run, step.size) as task:
                grammar = yield Await(_built(task, deadline, caller.grammar_seconds))

    def read(self, options: Mapping[str, Any]) -> RequestConfig:
        """A call's keywords, over the `LLM`'s defaults."""
        return read_request(options, self.defaults, self.runtime)

    def prepare_chat(self, messages: Any, config: RequestConfig) -> Preparing[PreparedRequest]:
        """For a reply to one user's message or to a list of messages."""
        chat = yield from self.chat_format.prepare(
            messages, config.chat, config.grammar, config.job.key.salt, self.caller
        )
        generation = replace(config.generation, special=chat.special, preamble=chat.preamble)
        config = replace(config, generation=generation, job=replace(config.job, chunks=chat.chunks))
        return self._prepared(chat.tokens, config, chat.constraint, chat.parser)

    def chat_prompt(self, messages: Any, config: RequestConfig) -> Prompt:
        """The prompt that `prepare_chat` would make, fitting or not."""
        schema, salt = schema_of(config.grammar), config.job.key.salt
        return self.chat_format.prompt(messages, config.chat, schema, salt, self.caller)

    def prepare_completion(self, prompt: Any, config: RequestConfig) -> PreparedRequest:
        """For a continuation of text or token ids."""
        vocabulary = self.runtime.vocabulary
        if isinstance(prompt, str):
            bos = vocabulary.adds_bos or not prompt
            tokens = vocabulary.tokenize(prompt, add_bos=bos, parse_special=config.parse_special)
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
            tokens = vocabulary.checked(prompt)
        else:
            raise InputError(f"A prompt is text or a list of token ids, not {prompt!r:.80}.")
        state = start_request(config.grammar, vocabulary) if config.grammar else None
        return self._prepared(tokens, config, state)

    def prepare_infill(self, around: tuple[str, str], config: RequestConfig) -> PreparedRequest:
        """For the text between a prefix and a suffix."""
        vocabulary = self.runtime.vocabulary
        names = ("fim_pre", "fim_suf", "fim_mid")
        if not all(name in vocabulary.special for name in names):
            raise ModelError(
                f"{self.runtime.weights.info.path.name} has no fill-in-the-middle tokens.",
                remedy="Use a code model that was trained for infill, or use complete.",
            )
        before, after, middle = (vocabulary.special[name] for name in names)
        start = vocabulary.tokenize("", add_bos=vocabulary.adds_bos)
        prefix, suffix = map(vocabulary.tokenize, around)
        return self.prepare_completion([*start, before, *prefix, after, *suffix, middle], config)

    def run(self, prepared: PreparedRequest, *, streaming: bool) -> StreamFlow[Event, Result]:
        """Queue and follow one generation. It emits events only if `streaming`."""
        job = self.job(prepared, streaming=streaming)
        try:
            self.runtime.engine.submit(job)
            if streaming:
                yield Started(len(prepared.tokens))
                yield from self._relay(job, prepared)
            else:
                yield job.mailbox.outcome
        finally:
            self.runtime.engine.cancel(job)
        finish = partial(self.result, prepared, job)
        return (yield from self._parse(finish, may_compile=bool(prepared.config.chat.tools)))

    def job(self, prepared: PreparedRequest, *, streaming: bool = False) -> Completion:
        """The job, not yet queued."""
        runtime, config = self.runtime, prepared.config
        return Completion(
            runtime.workspace,
            prepared.tokens,
            config.job,
            config.generation,
            proposers=runtime.engine.proposers(config.speculate),
            streaming=streaming,
        )

    def result(self, prepared: PreparedRequest, job: Completion) -> Result:
        """The result of a job that has ended."""
        if (parser := prepared.parser) and not job.streaming:
            parser.feed(job.mailbox.outcome.result().text)
            parser.finish(stopped=_ended_by_model(job))
        # With no limit given, the context's end is the limit.
        asked_for_more = job.generation.max_tokens is not None
        return result_of(job, prepared.config.grammar, parser, full_is_error=asked_for_more)

    def _preparing(
        self, prepare: Prepare, prompt: Any, options: Mapping[str, Any]
    ) -> Preparing[PreparedRequest]:
        given = {name: options[name] for name in GRAMMAR_KEYWORDS if name in options}
        # A program's schema may be a type, which has no text to share a build by.
        if given and self.caller is not LOCAL:
            text = json.dumps(given)
            write = cast(Callable[[], Grammar], partial(from_keywords, **given))
            grammar = yield Build(text, len(text), write, self.runtime.vocabulary)
            options = {**options, **dict.fromkeys(given), "grammar": grammar}
        prepared = prepare(prompt, self.read(options))
        return prepared if isinstance(prepared, PreparedRequest) else (yield from prepared)

    def _prepared(
        self,
        tokens: list[int],
        config: RequestConfig,
        constraint: Constraint | None,
        parser: ReplyParser | None = None,
    ) -> PreparedRequest:
        if not tokens:
            raise InputError("The prompt is empty.", remedy="Give at least one token.")
        size = self.runtime.context_size
        if config.job.overflow is None and len(tokens) >= size:
            raise overflow_error(len(tokens), size, generating=True)
        # A shift drops a chunk whole or not at all, and keeps at least a token on either side.
        if (chunk := max((c.shape.size for c in config.job.chunks.values()), default=0)) > size - 2:
            raise ContextOverflowError(
                f"An image takes {chunk:,} tokens in one piece, but the context holds {size:,}.",
                remedy="Raise context_size, or scale the image down.",
            )
        ask = None if constraint is None else lambda: constraint
        generation = replace(config.generation, constraint=ask)
        return PreparedRequest(tokens, replace(config, generation=generation), parser)

    def _relay(self, job: Completion, prepared: PreparedRequest) -> StreamFlow[Event, None]:
        mailbox, parser = job.mailbox, prepared.parser
        texts = _Texts(is_json=schema_of(prepared.config.grammar) is not None)
        while mailbox.active:
            if not mailbox.items:
                yield mailbox.news()
                continue
            event: Event = mailbox.items.popleft()
            if len(mailbox.items) == WINDOW // 2:
                self.runtime.engine.wake()
            if isinstance(event, TextEvent):
                texts.logprobs += event.logprobs
                events: list[Event] = [event]
                if parser:
                    feed = partial(parser.feed, event.text)
                    events = yield from self._parse(feed, may_compile=parser.in_call)
                yield from texts.emit(events)
            else:
                yield Emit(event)
        if parser and not mailbox.outcome.exception():
            finish = partial(parser.finish, stopped=_ended_by_model(job))
            events = yield from self._parse(finish, may_compile=bool(prepared.config.chat.tools))
            yield from texts.emit(events)
            yield from texts.emit([TextEvent("")] if texts.logprobs else [])

    def _parse(self, parse: Callable[[], _T], *, may_compile: bool) -> Flow[_T]:
        """llguidance checks a call's arguments, and a server's event loop must not wait for it."""
        parsed: _T = (
            (yield Blocking(parse)) if may_compile and self.caller is not LOCAL else parse()
        )
        return parsed


async def _built(task: Task, deadline: float, limit: float) -> Any:
    import asyncio

    try:
        return await asyncio.wait_for(run_async(wait_for(task.result)), deadline - time.monotonic())
    except asyncio.TimeoutError:
        raise task.timed_out(limit) from None


def _ended_by_model(job: Completion) -> bool:
    outcome = job.mailbox.outcome.result()
    return outcome.reason == "stop" and outcome.stop is None


class _Texts:
    """Gives each text event the log-probabilities since the last, and the JSON written so far."""

    def __init__(self, *, is_json: bool) -> None:
        self.logprobs: list[TokenLogprob] = []
        self._pieces: list[str] | None = [] if is_json else None

    def emit(self, events: Iterable[Event]) -> StreamFlow[Event, None]:
        for event in events:
            if isinstance(event, TextEvent):
                if self.logprobs:
                    event, self.logprobs = TextEvent(event.text, tuple(self.logprobs)), []
                if self._pieces is not None:
                    self._pieces.append(event.text)
                    vars(event)["_read"] = partial(_value, self._pieces, len(self._pieces))
            yield Emit(event)


def _value(pieces: list[str], count: int) -> Any:
    return partial_value("".join(pieces[:count]))
