"""Changes to logits that discourage repetition. Each works in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from llamaloom.errors import InputError
from llamaloom.host import checks
from llamaloom.vocabulary import Logits

_LONGEST_REPEAT = 50


@dataclass(frozen=True, kw_only=True)
class Dry:
    """Penalises a token that would extend a run already seen in the last `window` tokens.

    After a repeat of n tokens, the penalty is `multiplier * base ** (n - allowed_length)`.
    A repeat never reaches back across a token that contains one of the `breakers`.
    """

    multiplier: float = 0.8
    base: float = 1.75
    allowed_length: int = 2
    window: int = 2048
    breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        checks.number("dry multiplier", self.multiplier, 0, 1000)
        checks.number("dry base", self.base, 1, 100)
        checks.integer("dry allowed_length", self.allowed_length, 1, _LONGEST_REPEAT)
        checks.integer("dry window", self.window, 1)
        if not isinstance(self.breakers, Sequence) or not all(
            isinstance(text, str) and text for text in self.breakers
        ):
            raise InputError(f"dry breakers must be non-empty strings, not {self.breakers!r:.80}.")


def penalise_counts(
    logits: Logits, seen: Sequence[int], repeat: float, presence: float, frequency: float
) -> None:
    """Apply the repeat, presence and frequency penalties to the tokens in `seen`."""
    ids, counts = np.unique(np.asarray(seen, np.intp), return_counts=True)
    values = logits[ids]
    values = np.where(values > 0, values / repeat, values * repeat)
    logits[ids] = values - presence - frequency * counts


def penalise_repeats(
    logits: Logits, tokens: list[int], dry: Dry, piece: Callable[[int], bytes]
) -> None:
    """Apply DRY."""
    recent = np.asarray(tokens[-dry.window :])
    breakers = [text.encode(errors="replace") for text in dry.breakers]

    def breaks(token: int) -> bool:
        return any(breaker in piece(token) for breaker in breakers)

    # Each of `following` is the place just after an earlier copy of the last `length` tokens.
    following = np.arange(1, len(recent))
    longest: dict[int, int] = {}
    for length in range(1, min(_LONGEST_REPEAT, len(recent)) + 1):
        following = following[following >= length]
        following = following[recent[following - length] == recent[-length]]
        if not len(following) or breaks(int(recent[-length])):
            break
        if length >= dry.allowed_length:
            longest.update(dict.fromkeys(recent[following].tolist(), length))
    for token, length in longest.items():
        if not breaks(token):
            logits[token] -= min(1e30, dry.multiplier * dry.base ** (length - dry.allowed_length))
