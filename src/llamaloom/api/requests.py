"""One generation on an `LLM`: from a prompt and keywords to events and a result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from llamaloom.api.drivers.flow import STARTED, Blocking, Emit, StreamFlow
from llamaloom.api.options import flag, read_plan, read_speculate
from llamaloom.api.results import Result, read_grammar, result_of
from llamaloom.api.runtime import Runtime
from llamaloom.chat.format import ChatFormat
from llamaloom.chat.parser import ReplyParser
from llamaloom.engine.jobs.completion import WINDOW, Completion
from llamaloom.engine.jobs.job import overflow_error
from llamaloom.engine.sampling.constraint import Constraint
from llamaloom.errors import InputError, ModelError
from llamaloom.events import Event, TextEvent, TokenLogprob
from llamaloom.grammar import Grammar

_CHAT_KEYWORDS = (
    "system",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_budget",
    "template_options",
    "continue_final",
)


@dataclass(frozen=True)
class Prepared:
    """A job that has not been queued yet, and how to read its text."""

    job: Completion
    speculate: Any
    grammar: Grammar | None
    parser: ReplyParser | None


class Requests:
    """Makes and runs an `LLM`'s generations. `options` have been through `check_keywords`.

    The three methods that return `Prepared` tokenize and compile, so they must not run on an
    event loop.
    """

    def __init__(
        self, runtime: Runtime, chat_format: ChatFormat, defaults: Mapping[str, Any]
    ) -> None:
        self.runtime = runtime
        self.chat_format = chat_format
        self.defaults = defaults

    def chat(self, messages: Any, options: Mapping[str, Any]) -> Prepared:
        """A reply to one user's message or to a list of messages."""
        grammar = read_grammar(options)
        keywords = {name: options[name] for name in _CHAT_KEYWORDS if name in options}
        chat = self.chat_format.prepare(messages, answer=grammar, **keywords)
        return self._prepared(
            chat.tokens, options, grammar, chat.constraint, chat.parser, chat.special
        )

    def complete(self, prompt: Any, options: Mapping[str, Any]) -> Prepared:
        """A continuation of text or token ids."""
        vocabulary = self.runtime.vocabulary
        if isinstance(prompt, str):
            add_bos = vocabulary.adds_bos or not prompt
            special = flag(options, "parse_special")
            tokens = vocabulary.tokenize(prompt, add_bos=add_bos, parse_special=special)
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
            tokens = vocabulary.checked(prompt)
        else:
            raise InputError(f"A prompt is text or a list of token ids, not {prompt!r:.80}.")
        return self._raw(tokens, options)

    def infill(self, prefix: str, suffix: str, options: Mapping[str, Any]) -> Prepared:
        """The text between `prefix` and `suffix`."""
        vocabulary = self.runtime.vocabulary
        names = ("fim_pre", "fim_suf", "fim_mid")
        if not all(name in vocabulary.special for name in names):
            raise ModelError(
                f"{self.runtime.model.info.path.name} has no fill-in-the-middle tokens. "
                "Use a code model that was trained for infill, or use complete."
            )
        before, after, middle = (vocabulary.special[name] for name in names)
        start = vocabulary.tokenize("", add_bos=vocabulary.adds_bos)
        tokens = [before, *vocabulary.tokenize(prefix), after, *vocabulary.tokenize(suffix), middle]
        return self._raw(start + tokens, options)

    def run(self, prepare: Callable[[], Prepared], *, streaming: bool) -> StreamFlow[Event, Result]:
        """Prepare, queue and follow one generation. It emits events only if `streaming`."""
        prepared: Prepared = yield Blocking(prepare, pure=True)
        job = prepared.job
        job.streaming = streaming
        try:
            self.submit(prepared)
            if streaming:
                yield STARTED
                yield from self._relay(prepared)
            else:
                yield job.mailbox.outcome
        finally:
            self.runtime.abandon(job)
        return self.result(prepared)

    def submit(self, prepared: Prepared) -> None:
        """Queue the job."""
        self.runtime.generate(prepared.job, prepared.speculate)

    def result(self, prepared: Prepared) -> Result:
        """The result of a job that has ended."""
        job, parser = prepared.job, prepared.parser
        outcome = job.mailbox.outcome.result()
        if parser and not job.streaming:
            parser.feed(outcome.text)
            parser.finish()
        # With no limit given, the context's end is the limit.
        asked_for_more = job.plan.max_tokens is not None
        return result_of(
            outcome,
            job.plan,
            prepared.grammar,
            self.runtime,
            parser=parser,
            full_is_error=asked_for_more,
        )

    def _raw(self, tokens: list[int], options: Mapping[str, Any]) -> Prepared:
        grammar = read_grammar(options)
        state = grammar.start(self.runtime.vocabulary) if grammar else None
        return self._prepared(tokens, options, grammar, state)

    def _prepared(
        self,
        tokens: list[int],
        options: Mapping[str, Any],
        grammar: Grammar | None,
        constraint: Constraint | None,
        parser: ReplyParser | None = None,
        special: bool = False,
    ) -> Prepared:
        runtime, options = self.runtime, {**self.defaults, **options}
        terms = runtime.terms(options)
        plan = replace(read_plan(options, runtime.vocabulary), special=special)
        if constraint is not None:
            plan = replace(plan, constraint=lambda: constraint)
        if not tokens:
            raise InputError("The prompt is empty. Give at least one token.")
        if terms.shift is None and len(tokens) >= runtime.context_size:
            raise overflow_error(len(tokens), runtime.context_size, generating=True)
        job = Completion(runtime.setting, tokens, terms, plan)
        return Prepared(job, read_speculate(options["speculate"]), grammar, parser)

    def _relay(self, prepared: Prepared) -> StreamFlow[Event, None]:
        mailbox, parser = prepared.job.mailbox, prepared.parser
        held: list[TokenLogprob] = []
        while mailbox.active:
            if not mailbox.items:
                yield mailbox.news()
                continue
            event: Event = mailbox.items.popleft()
            if len(mailbox.items) == WINDOW // 2:
                self.runtime.engine.wake()
            if parser and isinstance(event, TextEvent):
                held += event.logprobs
                yield from _with_logprobs(parser.feed(event.text), held)
            else:
                yield Emit(event)
        if parser and not mailbox.outcome.exception():
            yield from _with_logprobs(parser.finish(), held)
            yield from _with_logprobs([TextEvent("")] if held else [], held)


def _with_logprobs(events: Iterable[Event], held: list[TokenLogprob]) -> StreamFlow[Event, None]:
    for event in events:
        if held and isinstance(event, TextEvent):
            event = TextEvent(event.text, tuple(held))
            held.clear()
        yield Emit(event)
