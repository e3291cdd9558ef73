"""`Sequence`: one line of tokens in a context, with full control of its state."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

from typing_extensions import TypedDict, Unpack

from llamaloom.api.drivers.flow import Flow, run, run_async
from llamaloom.api.drivers.resource import AsyncResource, Front, Resource
from llamaloom.api.options import (
    EvaluateOptions,
    FeedOptions,
    GenerateOptions,
    Overflow,
    check_keywords,
)
from llamaloom.api.sequence.predictions import Output, Prediction
from llamaloom.api.sequence.state import SequenceState
from llamaloom.api.sequence.token_streams import AsyncTokenStream, Steerer, TokenStream
from llamaloom.engine.kv.checkpoints import Checkpoints, total_bytes
from llamaloom.engine.kv.trie import common_length
from llamaloom.engine.speculation.predictor import Speculate, call_hook
from llamaloom.host import checks
from llamaloom.runtime.adapters import Lora
from llamaloom.runtime.config import OnClose
from llamaloom.runtime.runtime import Runtime
from llamaloom.stats import Meter
from llamaloom.vocabulary import Logits

Ranges: TypeAlias = Iterable[tuple[int, int] | range]


class SequenceOptions(TypedDict, total=False):
    """The options of a sequence. The first four are the defaults of its calls."""

    speculate: Speculate | None
    overflow: Overflow | None
    priority: int | None
    lora: Lora | None
    checkpoints: Checkpoints | bool | None
    on_close: OnClose | None


class SequenceParent(Resource):
    """`Context`, for its sequences."""

    _runtime: Runtime
    # An item for each sequence that may yet be opened. A finalizer can append without a lock.
    _unopened: list[None]


class _Shared(Front["Sequence"]):
    """What `Sequence` and `AsyncSequence` have in common."""

    @property
    def tokens(self) -> list[int]:
        """The fed and delivered tokens that it holds now, as a new list."""
        return list(self._open._state.settle().tokens)

    @property
    def meter(self) -> Meter:
        """Its counts of input, output, cached, replayed and shifted tokens."""
        return copy.copy(self._open._state.settle().meter)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether the model's memory cannot rewind, so that erasing replays from a checkpoint."""
        return not self._inner._state.runtime.workspace.memory.rewinds

    @property
    def last_checkpoint(self) -> int | None:
        """The number of tokens before its last checkpoint, if it has one."""
        held = self._open._state.settle().checkpoints
        return held[-1].length if held else None

    @property
    def checkpoint_bytes(self) -> int:
        """The memory that its checkpoints take."""
        return total_bytes(self._open._state.settle().checkpoints)

    def first_difference(self, tokens: Iterable[int]) -> int:
        """The first index at which `tokens` differ from those held, or the shorter length."""
        return common_length(self.tokens, self._inner._state.runtime.vocabulary.checked(tokens))

    def _forked(self) -> Flow[Sequence]:
        source = self._open
        options: Any = {**source._options, "lora": source._state.key.adapters}
        twin = Sequence(source._context, **options)
        # The predictor stays this sequence's to close.
        twin._callbacks.remove(twin._close_predictor)
        try:
            yield from source._state.copy_to(twin._state)
        except BaseException:
            twin._finalizer()
            raise
        return twin


class Sequence(_Shared, Resource):
    """One line of tokens, from `Context.sequence`. It runs one operation at a time."""

    def __init__(self, context: SequenceParent, **options: Unpack[SequenceOptions]) -> None:
        context._check_open()
        self._context = context
        self._options = check_keywords(options, SequenceOptions)
        on_close = checks.function("on_close", self._options.pop("on_close", None))
        self._state = state = SequenceState(context._runtime, context._unopened, self._options)
        super().__init__("sequence", state.release, on_close, wait=state.settle, parent=context)
        self._close_predictor = partial(call_hook, state.defaults.speculate, "close")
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
        steerer = Steerer(self._open._state, self, check_keywords(options, GenerateOptions))
        return TokenStream(steerer, steerer.flow(tokens, yield_end, confidence, probabilities))

    def fork(self) -> Sequence:
        """Open a second sequence with the same tokens and options. No cell is copied."""
        return run(self._forked())

    def feed(self, tokens: Iterable[int], **options: Unpack[FeedOptions]) -> None:
        """Append tokens and compute them. If it is interrupted, those computed so far stay."""
        run(self._open._state.feed(tokens, options))

    def logits(self, tokens: Iterable[int] = (), **options: Unpack[FeedOptions]) -> Logits:
        """Feed tokens, and return the model's raw logits after the last token held."""
        return run(self._open._state.logits(tokens, options))

    def evaluate(
        self,
        tokens: Iterable[int],
        outputs: Mapping[int, Output] | None = None,
        *,
        on_result: Callable[[Prediction], object] | None = None,
        **options: Unpack[EvaluateOptions],
    ) -> dict[int, Prediction]:
        """Feed tokens, and predict what follows those that `outputs` indexes.

        `on_result` gets each prediction as soon as it is made. No prediction is appended.
        """
        return run(self._open._state.evaluate(tokens, outputs, on_result, options))

    def erase(self, ranges: Ranges, *, shift: bool = False) -> None:
        """Remove half-open ranges of tokens. What follows them is computed again when needed.

        With `shift`, later cells are moved instead where they can be: quick, but approximate.
        """
        run(self._open._state.erase(ranges, shift))

    def clear(self) -> None:
        """Remove every token."""
        run(self._open._state.adapt((), shift=False))

    def adapt(self, tokens: Iterable[int], *, shift: bool = False) -> int:
        """Erase until the sequence is a prefix of `tokens`, and return its length.

        With `shift`, later runs that also match are kept by moving their cells.
        """
        return run(self._open._state.adapt(tokens, shift))

    def checkpoint(self) -> None:
        """Keep a point to rewind to, if the model's memory needs one."""
        run(self._open._state.checkpoint())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens, the state and the checkpoints to one file, whole or not at all."""
        run(self._open._state.save(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the contents with a saved file's. On `StateError`, nothing has changed."""
        run(self._open._state.load(path))


class AsyncSequence(_Shared, AsyncResource[Sequence]):
    """An async view of a `Sequence`, as `AsyncContext.sequence` returns."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(lambda on_progress: sequence, {})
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
        steerer = Steerer(self._open._state, self, check_keywords(options, GenerateOptions))
        return AsyncTokenStream(steerer, steerer.flow(tokens, yield_end, confidence, probabilities))

    async def fork(self) -> AsyncSequence:
        """Open a second sequence with the same tokens and options. No cell is copied."""
        return AsyncSequence(await run_async(self._forked()))

    async def feed(self, tokens: Iterable[int], **options: Unpack[FeedOptions]) -> None:
        """Append tokens and compute them. If it is interrupted, those computed so far stay."""
        await run_async(self._open._state.feed(tokens, options))

    async def logits(self, tokens: Iterable[int] = (), **options: Unpack[FeedOptions]) -> Logits:
        """Feed tokens, and return the model's raw logits after the last token held."""
        return await run_async(self._open._state.logits(tokens, options))

    async def evaluate(
        self,
        tokens: Iterable[int],
        outputs: Mapping[int, Output] | None = None,
        *,
        on_result: Callable[[Prediction], object] | None = None,
        **options: Unpack[EvaluateOptions],
    ) -> dict[int, Prediction]:
        """Feed tokens, and predict what follows those that `outputs` indexes."""
        return await run_async(self._open._state.evaluate(tokens, outputs, on_result, options))

    async def erase(self, ranges: Ranges, *, shift: bool = False) -> None:
        """Remove half-open ranges of tokens. What follows them is computed again when needed."""
        await run_async(self._open._state.erase(ranges, shift))

    async def clear(self) -> None:
        """Remove every token."""
        await run_async(self._open._state.adapt((), shift=False))

    async def adapt(self, tokens: Iterable[int], *, shift: bool = False) -> int:
        """Erase until the sequence is a prefix of `tokens`, and return its length."""
        return await run_async(self._open._state.adapt(tokens, shift))

    async def checkpoint(self) -> None:
        """Keep a point to rewind to, if the model's memory needs one."""
        await run_async(self._open._state.checkpoint())

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens, the state and the checkpoints to one file, whole or not at all."""
        await run_async(self._open._state.save(path))

    async def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the contents with a saved file's. On `StateError`, nothing has changed."""
        await run_async(self._open._state.load(path))
