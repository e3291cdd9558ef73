"""`Sequence`: one line of tokens in a context, with full control of its state."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from llamaloom.api.drivers.flow import awaitable, blocking, run, run_async
from llamaloom.api.drivers.resource import AsyncResource, Resource
from llamaloom.api.options import GenerateOptions, check_keywords
from llamaloom.api.sequence.flows import SequenceFlows
from llamaloom.api.sequence.state import SequenceOptions, SequenceState
from llamaloom.api.sequence.token_streams import AsyncTokenStream, Steerer, TokenStream
from llamaloom.engine.speculation.drafters import call_hook

if TYPE_CHECKING:
    from llamaloom.api.sequence.context import Context


class Sequence(SequenceFlows, Resource):
    """One line of tokens, from `Context.sequence`. It runs one operation at a time."""

    def __init__(self, context: Context, **options: Unpack[SequenceOptions]) -> None:
        context._check_open()
        self._context = context
        self._state = state = SequenceState(context._runtime, context._vacancies, options)
        on_close = options.get("on_close")
        Resource.__init__(self, "sequence", state.release, parent=context, on_close=on_close)
        self._close_predictor = functools.partial(call_hook, state.defaults["speculate"], "close")
        self.on_close(self._close_predictor)

    def generate(
        self,
        tokens: Iterable[int] = (),
        *,
        yield_end: bool = False,
        confidence: bool = False,
        probabilities: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> TokenStream:
        """Feed tokens, then make one token each time the stream is read.

        An end token is neither yielded nor kept, unless `yield_end` is set.
        """
        steerer = Steerer(self._sequence, check_keywords(options, GenerateOptions))
        return TokenStream(steerer, steerer.flow(tokens, yield_end, confidence, probabilities))

    def fork(self) -> Sequence:
        """Open a second sequence with the same tokens and options. No cell is copied."""
        return run(self._forked())

    feed = blocking(SequenceFlows._feed)
    logits = blocking(SequenceFlows._logits)
    evaluate = blocking(SequenceFlows._evaluate)
    erase = blocking(SequenceFlows._erase)
    clear = blocking(SequenceFlows._clear)
    adapt = blocking(SequenceFlows._adapt)
    checkpoint = blocking(SequenceFlows._checkpoint)
    save = blocking(SequenceFlows._save)
    load = blocking(SequenceFlows._load)

    @property
    def _sequence(self) -> Sequence:
        return self

    def _twin(self) -> Sequence:
        options: Any = {**self._state.defaults, "lora": self._state.key.adapters}
        twin = Sequence(self._context, **options)
        # The predictor stays this sequence's to close.
        twin._callbacks.remove(twin._close_predictor)
        return twin

    def _settle(self) -> None:
        self._state.settle()


class AsyncSequence(SequenceFlows, AsyncResource[Sequence]):
    """An async view of a `Sequence`, as `AsyncContext.sequence` returns."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(lambda _: sequence)
        self._opened = sequence

    def generate(
        self,
        tokens: Iterable[int] = (),
        *,
        yield_end: bool = False,
        confidence: bool = False,
        probabilities: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> AsyncTokenStream:
        """Feed tokens, then make one token each time the stream is read.

        An end token is neither yielded nor kept, unless `yield_end` is set.
        """
        steerer = Steerer(self._sequence, check_keywords(options, GenerateOptions))
        return AsyncTokenStream(steerer, steerer.flow(tokens, yield_end, confidence, probabilities))

    async def fork(self) -> AsyncSequence:
        """Open a second sequence with the same tokens and options. No cell is copied."""
        return AsyncSequence(await run_async(self._forked()))

    feed = awaitable(SequenceFlows._feed)
    logits = awaitable(SequenceFlows._logits)
    evaluate = awaitable(SequenceFlows._evaluate)
    erase = awaitable(SequenceFlows._erase)
    clear = awaitable(SequenceFlows._clear)
    adapt = awaitable(SequenceFlows._adapt)
    checkpoint = awaitable(SequenceFlows._checkpoint)
    save = awaitable(SequenceFlows._save)
    load = awaitable(SequenceFlows._load)

    @property
    def _sequence(self) -> Sequence:
        return self._inner
