"""What `Sequence.evaluate` is asked for at a position, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import Unpack

from llamaloom.api.options import SamplingOptions, check_keywords
from llamaloom.api.parsing import read_logprobs, read_sampling
from llamaloom.engine.sampling.sampler import choose, token_logprob
from llamaloom.errors import InputError
from llamaloom.events import TokenLogprob
from llamaloom.host import checks
from llamaloom.native.vocabulary import NativeVocabulary
from llamaloom.vocabulary import Logits


class Output:
    """What to predict after one token, and the sampling options for that position alone.

    `token`, `confidence` and `probabilities` come from the sampler. `logits` and `logprobs` (True,
    or how many of the likeliest tokens to list) are the model's raw values.
    """

    def __init__(
        self,
        *,
        token: bool = False,
        confidence: bool = False,
        probabilities: bool = False,
        logits: bool = False,
        logprobs: int | bool | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> None:
        self.token = token
        self.confidence = confidence
        self.probabilities = probabilities
        self.logits = logits
        self.logprobs = logprobs
        self.sampling = check_keywords(sampling, SamplingOptions)


@dataclass(frozen=True)
class Prediction:
    """What follows `tokens[index]`. Whatever the `Output` did not ask for is None."""

    index: int
    token: int | None = None
    confidence: float | None = None
    probabilities: dict[int, float] | None = field(default=None, repr=False)
    logits: Logits | None = field(default=None, repr=False)
    logprobs: TokenLogprob | None = None


class Predictions:
    """Checks the outputs of one call, and makes each prediction from its row of logits."""

    def __init__(
        self, outputs: Any, count: int, defaults: Mapping[str, Any], vocabulary: NativeVocabulary
    ) -> None:
        if not isinstance(outputs, Mapping) or not all(
            isinstance(output, Output) for output in outputs.values()
        ):
            raise InputError(f"outputs must map indexes to Output(...), not {outputs!r:.80}.")
        self._count = count
        self._piece = vocabulary.piece
        self.wanted = {
            checks.integer("An index in outputs", index, -count, count - 1) % count: (
                output,
                read_sampling({**defaults, **output.sampling}, vocabulary).seeded(),
                read_logprobs(output.logprobs, vocabulary.size),
            )
            for index, output in outputs.items()
        }

    def read(self, index: int, row: Logits, tokens: list[int], position: int) -> Prediction:
        """The prediction after `tokens[position]`."""
        output, sampling, top = self.wanted[index]
        logits = row.copy() if output.logits else None
        if not (output.token or output.confidence or output.probabilities or top is not None):
            return Prediction(index, logits=logits)
        choice = choose(
            row,
            sampling,
            tokens[: position + 1],
            # After the last token, a seed gives what it would give `generate`.
            index + 1 - self._count,
            self._piece,
            confidence=bool(output.confidence),
            probabilities=bool(output.probabilities),
        )
        return Prediction(
            index,
            choice.token if output.token else None,
            choice.confidence,
            choice.probabilities,
            logits,
            None if top is None else token_logprob(row, choice.token, top),
        )
