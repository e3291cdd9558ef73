"""The stream of `Sequence.generate`, which can be steered."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llamaloom.api.drivers.flow import STARTED, Blocking, Emit, Flow, StreamFlow, run_async
from llamaloom.api.drivers.streams import AsyncStream, Stream, StreamBase
from llamaloom.api.parsing import GRAMMAR_KEYWORDS, RequestConfig, read_request
from llamaloom.api.results import Result, result_of
from llamaloom.api.sequence.state import SequenceState
from llamaloom.engine.jobs.job import overflow_error
from llamaloom.engine.jobs.steering import Delivery, Steering
from llamaloom.errors import ClosedError, StateError
from llamaloom.events import ShiftEvent, TokenLogprob
from llamaloom.grammar import GrammarState
from llamaloom.grammar.request import checked_state
from llamaloom.host import checks


@dataclass(frozen=True)
class Token:
    """A generated token. `text` has the characters that it completes.

    `shifted` counts the tokens that were dropped to make room for it.
    """

    id: int
    text: str
    confidence: float | None = None
    probabilities: dict[int, float] | None = field(default=None, repr=False)
    logprobs: TokenLogprob | None = None
    shifted: int = 0


class Steerer:
    """The reader's side of one generation on a sequence."""

    def __init__(self, state: SequenceState, sequence: object, options: dict[str, Any]) -> None:
        self.state = state
        # A stream keeps its sequence alive.
        self._sequence = sequence
        self._options = options
        self._job: Steering | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._before_last = self._decoder.getstate()
        # The tokens before the last one read; None while there is nothing to replace.
        self._kept: int | None = None

    def flow(
        self, prompt: Iterable[int], yield_end: bool, confidence: bool, probabilities: bool
    ) -> StreamFlow[Token, Result]:
        """Generate."""
        state, runtime, received = self.state, self.state.runtime, 0
        with state.operation():
            config, constraint = yield from self._read(self._options)
            generation = replace(
                config.generation,
                constraint=constraint,
                yield_end=checks.truth("yield_end", yield_end),
                confidence=checks.truth("confidence", confidence),
                probabilities=checks.truth("probabilities", probabilities),
            )
            job = self._job = Steering(
                runtime.workspace,
                runtime.vocabulary.checked(prompt),
                config.job,
                generation,
                state.tape,
                proposers=runtime.engine.proposers(config.speculate),
                streaming=True,
            )
            try:
                runtime.engine.submit(job)
                # A prompt that does not fit is refused here, not at the first token.
                yield runtime.engine.caught_up()
                if job.error:
                    raise job.error
                yield STARTED
                while token := (yield from self._pull(job)):
                    received += 1
                    yield Emit(token)
            finally:
                self._kept, job.received = None, received
                state.abandon(job)
        return result_of(job, config.grammar, None, full_is_error=True)

    def replace(self, tokens: Iterable[int]) -> None:
        """Put `tokens` in the place of the last one."""
        job, state, runtime = self._job, self.state, self.state.runtime
        if state.tape.closed:
            raise ClosedError("The sequence is closed.")
        if job is None or self._kept is None:
            raise StateError(
                "There is no token to replace: none was read, or the stream has ended."
            )
        ids = runtime.vocabulary.checked(tokens)
        count = self._kept + len(ids)
        if job.config.overflow is None and count > runtime.context_size:
            raise overflow_error(count, runtime.context_size, generating=False)
        self._decoder.setstate(self._before_last)
        self._decoder.decode(b"".join(map(runtime.vocabulary.piece, ids)))
        # After a shift, the place of the token is gone.
        self._kept = self._kept if count <= runtime.context_size else None
        state.unsettled = runtime.engine.replace(job, ids)

    def _pull(self, job: Steering) -> Flow[Token | None]:
        runtime, mailbox, shifted = self.state.runtime, job.mailbox, 0
        self._kept = None
        runtime.engine.pull(job)
        while mailbox.active:
            if not mailbox.items:
                yield mailbox.news()
                continue
            item: Delivery | ShiftEvent = mailbox.items.popleft()
            if isinstance(item, ShiftEvent):
                shifted += item.tokens
                continue
            token, confidence, probabilities = item.choice
            self._before_last, self._kept = self._decoder.getstate(), item.position
            text = self._decoder.decode(runtime.vocabulary.piece(token))
            return Token(token, text, confidence, probabilities, item.logprob, shifted)
        return None

    def _read(self, options: dict[str, Any]) -> Flow[tuple[RequestConfig, Any]]:
        """Also gives what to ask for the constraint, since `grammar` may be a state or give one."""
        runtime, given = self.state.runtime, options.get("grammar")
        keywords = options.keys() & GRAMMAR_KEYWORDS
        if own := len(keywords) == 1 and (isinstance(given, GrammarState) or callable(given)):
            del options["grammar"]
        read = partial(read_request, options, self.state.defaults, runtime)
        config = (yield Blocking(read)) if "lora" in options or (keywords and not own) else read()
        if grammar := config.grammar:
            begun = yield Blocking(lambda: grammar.start(runtime.vocabulary))
            return config, lambda: begun

        def ask() -> GrammarState | None:
            found = given() if callable(given) else given
            return None if found is None else checked_state(found, runtime.vocabulary)

        return config, ask if own else None


class _Steered(StreamBase[Token, Result]):
    def __init__(self, steerer: Steerer, flow: StreamFlow[Token, Result]) -> None:
        self._steerer = steerer
        super().__init__(flow)

    def replace(self, tokens: Iterable[int]) -> None:
        """Put `tokens` in the place of the token just read, and go on from there."""
        self._steerer.replace(tokens)


class TokenStream(_Steered, Stream[Token, Result]):
    """Tokens that are made as they are read. The sequence is free once it ends or is closed."""

    def close(self) -> None:
        """Stop generating. The sequence keeps the tokens that were read."""
        super().close()
        self._steerer.state.settle()


class AsyncTokenStream(_Steered, AsyncStream[Token, Result]):
    """A `TokenStream` for `async for`."""

    async def close(self) -> None:
        """Stop generating. The sequence keeps the tokens that were read."""
        await super().close()
        await run_async(self._steerer.state.settled())
