"""Chooses the tokens to drop when a sequence is full."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from llamaloom.errors import InputError
from llamaloom.host import checks

Range = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Shift:
    """A policy for `overflow=`. By default, min(100, half the context) tokens go from the front.

    `size` is that number, or a function of the tokens held. `strategy(tokens, size)` returns the
    half-open ranges to drop instead of the front.
    """

    size: int | Callable[[list[int]], int] | None = None
    strategy: Callable[[list[int], int], Iterable[Range]] | None = None

    def __post_init__(self) -> None:
        if self.size is not None and not callable(self.size):
            checks.integer("size", self.size, 1)
        checks.function("strategy", self.strategy)


def shift_policy(name: str, overflow: object) -> Shift | None:
    """Read an `overflow=` argument. None means that overflow raises."""
    if isinstance(overflow, Shift):
        return overflow
    return Shift() if checks.one_of(name, overflow, ("raise", "shift")) == "shift" else None


def ranges_to_drop(policy: Shift, tokens: list[int], bos: int | None) -> list[Range]:
    """Apply `policy` to a full sequence."""
    size = policy.size(list(tokens)) if callable(policy.size) else policy.size
    size = min(100, len(tokens) // 2) if size is None else checks.integer("Shift.size", size, 1)
    if policy.strategy:
        ranges = merged(policy.strategy(list(tokens), size), len(tokens))
    else:
        start = int(tokens[0] == bos and len(tokens) > 2)
        ranges = [(start, min(start + size, len(tokens) - 1))]
    if not 0 < sum(end - start for start, end in ranges) < len(tokens):
        raise InputError(f"A shift must drop some of the {len(tokens)} tokens, but not all.")
    return ranges


def merged(ranges: Any, length: int) -> list[Range]:
    """Check half-open ranges within `length`, and return them in order with none touching."""
    try:
        pairs = [_bounds(r) if isinstance(r, range) else tuple(r) for r in ranges]
    except TypeError:
        pairs = [()]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"Expected a list of (start, end) pairs, not {ranges!r:.80}.")
    for start, end in pairs:
        checks.integer("A range's start", start, 0, length)
        checks.integer("A range's end", end, start, length)
    result: list[Range] = []
    for start, end in sorted((int(start), int(end)) for start, end in pairs):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif start < end:
            result.append((start, end))
    return result


def _bounds(span: range) -> Range:
    if span.step != 1:
        raise InputError(
            f"A range must have a step of 1, not {span!r}.", remedy="Give one for each run."
        )
    return span.start, span.stop


def ranges_to_match(tokens: list[int], target: list[int], start: int) -> list[Range]:
    """The ranges to drop from `tokens` to leave a long prefix of `target`.

    The two agree on their first `start` tokens. Runs shorter than four are not worth a shift.
    """
    ranges = []
    source = matched = start
    while source < len(tokens):
        needle = target[matched : matched + 4]
        places = range(source, len(tokens) if len(needle) == 4 else 0)
        found = next((i for i in places if tokens[i : i + 4] == needle), len(tokens))
        ranges.append((source, found))
        source = found
        while source < len(tokens) and target[matched : matched + 1] == [tokens[source]]:
            source, matched = source + 1, matched + 1
    return ranges
