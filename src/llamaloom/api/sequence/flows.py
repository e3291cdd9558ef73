"""The operations of a sequence, written once for its sync and its async front."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from llamaloom import checks
from llamaloom.api.drivers.flow import Blocking, Flow
from llamaloom.api.options import EvaluateOptions, FeedOptions, check_keywords
from llamaloom.api.sequence.predictions import Output, Prediction, Predictions
from llamaloom.api.sequence.state import SequenceState
from llamaloom.engine.jobs.evaluation import Evaluation
from llamaloom.engine.kv import statefile
from llamaloom.engine.kv.checkpoints import total_bytes
from llamaloom.engine.kv.shift import merged, ranges_to_match
from llamaloom.engine.kv.trie import common_length
from llamaloom.errors import InputError
from llamaloom.events import ShiftEvent
from llamaloom.stats import Meter
from llamaloom.vocabulary import Logits

if TYPE_CHECKING:
    from llamaloom.api.sequence.sequence import Sequence


class SequenceFlows:
    """What `Sequence` and `AsyncSequence` have in common."""

    @property
    def _sequence(self) -> Sequence:
        raise NotImplementedError

    @property
    def tokens(self) -> list[int]:
        """The fed and delivered tokens that it holds now, as a new list."""
        return list(self._settled().tape.tokens)

    @property
    def meter(self) -> Meter:
        """Its counts of input, output, cached, replayed and shifted tokens."""
        return copy.copy(self._settled().tape.meter)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether the model's memory cannot rewind, so that erasing replays from a checkpoint."""
        return not self._sequence._state.runtime.setting.memory.rewinds

    @property
    def last_checkpoint(self) -> int | None:
        """The number of tokens before its last checkpoint, if it has one."""
        held = self._settled().tape.checkpoints
        return held[-1].length if held else None

    @property
    def checkpoint_bytes(self) -> int:
        """The memory that its checkpoints take."""
        return total_bytes(self._settled().tape.checkpoints)

    def first_difference(self, tokens: Iterable[int]) -> int:
        """The first index at which `tokens` differ from those held, or the shorter length."""
        state = self._open_state()
        return common_length(self.tokens, state.runtime.vocabulary.checked(tokens))

    def _feed(self, tokens: Iterable[int], **options: Unpack[FeedOptions]) -> Flow[None]:
        """Append tokens and compute them. If it is interrupted, those computed so far stay."""
        yield from self._compute(tokens, check_keywords(options, FeedOptions))

    def _logits(self, tokens: Iterable[int] = (), **options: Unpack[FeedOptions]) -> Flow[Logits]:
        """Feed tokens, and return the model's raw logits after the last token held."""
        logits = yield from self._compute(tokens, check_keywords(options, FeedOptions), need=True)
        if logits is None:
            raise InputError(
                "The sequence is empty, so there are no logits. Give at least a token."
            )
        return logits.copy()

    def _evaluate(
        self,
        tokens: Iterable[int],
        outputs: Mapping[int, Output] | None = None,
        *,
        on_result: Callable[[Prediction], object] | None = None,
        **options: Unpack[EvaluateOptions],
    ) -> Flow[dict[int, Prediction]]:
        """Feed tokens, and predict what follows those that `outputs` indexes.

        `on_result` gets each prediction as soon as it is made. No prediction is appended.
        """
        given = check_keywords(options, EvaluateOptions)
        checks.function("on_result", on_result)
        vocabulary = self._open_state().runtime.vocabulary
        ids = vocabulary.checked(tokens)
        wanted = Predictions({} if outputs is None else outputs, len(ids), given, vocabulary)
        results: dict[int, Prediction] = {}

        def receive(prediction: Prediction) -> None:
            results[prediction.index] = prediction
            if on_result:
                on_result(prediction)

        yield from self._compute(ids, given, wanted, receive)
        return results

    def _erase(
        self, ranges: Iterable[tuple[int, int] | range], *, shift: bool = False
    ) -> Flow[None]:
        """Remove half-open ranges of tokens. What follows them is computed again when needed.

        With `shift`, later cells are moved instead where they can be: quick, but approximate.
        """
        state = self._open_state()
        ranges = list(ranges) if isinstance(ranges, Iterable) else ranges
        memory, tape = state.runtime.setting.memory, state.tape
        yield from self._edit(
            lambda: memory.erase(tape, merged(ranges, len(tape.tokens)), shift=shift)
        )

    def _clear(self) -> Flow[None]:
        """Remove every token."""
        state = self._open_state()
        memory, tape = state.runtime.setting.memory, state.tape
        yield from self._edit(lambda: memory.erase(tape, [(0, len(tape.tokens))]))

    def _adapt(self, tokens: Iterable[int], *, shift: bool = False) -> Flow[int]:
        """Erase until the sequence is a prefix of `tokens`, and return its length.

        With `shift`, later runs that also match are kept by moving their cells.
        """
        state = self._open_state()
        target = state.runtime.vocabulary.checked(tokens)
        setting, tape = state.runtime.setting, state.tape

        def adapt() -> int:
            start = common_length(tape.tokens, target)
            ranges = [(start, len(tape.tokens))]
            if shift and tape.slot is not None and setting.memory.backend.can_shift(tape.slot):
                ranges = ranges_to_match(tape.tokens, target, start)
            setting.memory.erase(tape, merged(ranges, len(tape.tokens)), shift=shift)
            tape.meter.input_tokens += len(tape.tokens)
            tape.meter.cached_tokens += tape.computed
            setting.stats.prompt_tokens += len(tape.tokens)
            setting.stats.cached_tokens += tape.computed
            return len(tape.tokens)

        length: int = yield from self._edit(adapt)
        return length

    def _forked(self) -> Flow[Sequence]:
        """Open a second sequence with the same tokens and options. No cell is copied."""
        state = self._open_state()
        twin = self._sequence._twin()
        try:
            memory = state.runtime.setting.memory
            yield from self._edit(lambda: memory.fork(state.tape, twin._state.tape))
        except BaseException:
            twin._finalizer()
            raise
        return twin

    def _checkpoint(self) -> Flow[None]:
        """Keep a point to rewind to, if the model's memory needs one."""
        state = self._open_state()
        if self.needs_checkpoints:
            yield from self._compute((), {"lora": state.tape.key.adapters})

            def checkpoint() -> None:
                state.runtime.batcher.admission.make_resident(state.tape)
                state.runtime.setting.memory.checkpoint(state.tape)

            yield from self._edit(checkpoint)

    def _save(self, path: str | os.PathLike[str]) -> Flow[None]:
        """Write the tokens, the state and the checkpoints to one file, whole or not at all."""
        state, file = self._open_state(), checked_path(path)
        tape = yield from self._edit(lambda: state.runtime.setting.memory.detached_copy(state.tape))
        yield Blocking(lambda: statefile.write(file, tape, state.runtime.identity(tape.key)))

    def _load(self, path: str | os.PathLike[str]) -> Flow[None]:
        """Replace the contents with a saved file's. On `StateError`, nothing has changed."""
        state, file = self._open_state(), checked_path(path)
        with state.operation():
            saved = yield Blocking(lambda: statefile.read(file, state.runtime.identity(state.key)))
            saved.key = state.key
            yield from state.call(lambda: state.runtime.setting.memory.fork(saved, state.tape))

    def _compute(
        self,
        tokens: Iterable[int],
        options: Mapping[str, Any],
        predictions: Predictions | None = None,
        receive: Callable[[Prediction], object] | None = None,
        need: bool = False,
    ) -> Flow[Logits | None]:
        state = self._open_state()
        runtime = state.runtime
        with state.operation():
            job = Evaluation(
                runtime.setting,
                runtime.vocabulary.checked(tokens),
                (yield from state.terms(options)),
                state.tape,
                indexes=predictions.wanted if predictions else (),
                read=predictions.read if predictions else None,
                need_logits=need,
            )
            try:
                runtime.engine.submit(job, state.check_open)
                while receive and job.mailbox.active:
                    yield job.mailbox.news()
                    while job.mailbox.items:
                        if not isinstance(item := job.mailbox.items.popleft(), ShiftEvent):
                            receive(item)
                logits: Logits | None = yield job.mailbox.outcome
            finally:
                state.abandon(job)
        return logits

    def _edit(self, change: Callable[[], Any]) -> Flow[Any]:
        state = self._open_state()

        def changed() -> Any:
            result = change()
            state.runtime.batcher.report()
            return result

        with state.operation():
            return (yield from state.call(changed))

    def _open_state(self) -> SequenceState:
        self._sequence._check_open()
        return self._sequence._state

    def _settled(self) -> SequenceState:
        state = self._open_state()
        state.settle()
        return state


def checked_path(path: object) -> Path:
    """A path that the system can be asked about."""
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fsdecode(path)) or not text:
        raise InputError(f"Expected the path of a file, not {path!r:.80}.")
    return Path(text).absolute()
