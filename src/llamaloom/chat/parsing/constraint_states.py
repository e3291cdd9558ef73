"""The stages of a constrained reply: free text, fixed text, and text held by a grammar.

Stages follow a reply's bytes, as the parser does, so a marker has the same effect whether the
model writes it as one token, spells it out, or runs past its end within a token.
"""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from llamaloom.chat.token_index import TokenIndex
from llamaloom.errors import GrammarError
from llamaloom.grammar import GrammarState

Mask = NDArray[np.bool_]
Next = Callable[[], list["Stage"]]
"""Makes the stages that may follow, afresh on each call."""

_SPACE = b" \t\r\n"


@dataclass(frozen=True)
class Enforced:
    """Text that a grammar holds. The only stage that `after` changes."""

    state: GrammarState

    def allows(self, token: int) -> bool:
        return self.state.allows(token)

    def mask(self) -> Mask | None:
        return self.state.mask()

    def forced(self) -> list[int]:
        return self.state.forced()

    def after(self, token: int) -> list[Stage]:
        # Unlike `allows`, `advance` takes any spelling of forced text, as a replayed trigger needs.
        try:
            self.state.advance(token)
        except GrammarError:
            return []
        return [self]


@dataclass(frozen=True)
class Fixed:
    """One of `options`. Once it is written, it rules out the stages that ran beside it."""

    token_index: TokenIndex
    options: tuple[bytes, ...]
    then: Next

    def allows(self, token: int) -> bool:
        return bool(self.left_after(token))

    def mask(self) -> Mask:
        mask = np.zeros(self.token_index.vocabulary.size, dtype=np.bool_)
        for option in self.options:
            for size in range(len(option)):
                mask[self.token_index.exactly(option[: size + 1])] = True
        return mask

    def forced(self) -> list[int]:
        return self.token_index.spell(self.options[0]) if len(self.options) == 1 else []

    def after(self, token: int) -> list[Stage]:
        left = self.left_after(token)
        unfinished = tuple(filter(None, left))
        stages: list[Stage] = [replace(self, options=unfinished)] if unfinished else []
        return stages + self.then() if b"" in left else stages

    def left_after(self, token: int) -> list[bytes]:
        """What remains of the options that start with `token`."""
        piece = self.token_index.vocabulary.piece(token, special=True)
        if token not in self.token_index.exactly(piece):
            return []
        return [option[len(piece) :] for option in self.options if option.startswith(piece)]


@dataclass(frozen=True)
class Free:
    """Any text, up to a trigger. A trigger that leads to no stage is banned."""

    token_index: TokenIndex
    special: bool
    anywhere: Mapping[bytes, Next]
    at_start: Mapping[bytes, Next] = field(default_factory=dict)
    may_end: bool = True
    budget: int | None = None
    """The tokens left before the one trigger in `anywhere` is forced."""
    tail: bytes = b""
    """The last bytes; while `at_start` has triggers, all of them but leading white space."""
    _masks: dict[tuple[bytes, bool], Mask | None] = field(default_factory=dict)

    def allows(self, token: int) -> bool:
        return bool(self.after(token))

    def mask(self) -> Mask | None:
        triggers = [*self.anywhere, *self.at_start]
        begun = [(trigger, size) for trigger in triggers for size in self._overlaps(trigger)]
        longest = max((trigger[:size] for trigger, size in begun), key=len, default=b"")
        state = (longest, bool(self.at_start))
        if state not in self._masks:
            # Only a token that completes a trigger, or ends the reply, can be wrong here.
            risky = set(self.token_index.vocabulary.end_tokens)
            risky.update(*(self.token_index.containing(trigger) for trigger in triggers))
            risky.update(
                *(self.token_index.starting_with(trigger[size:]) for trigger, size in begun)
            )
            mask = np.ones(self.token_index.vocabulary.size, dtype=np.bool_)
            mask[[token for token in risky if not self.allows(token)]] = False
            mask.flags.writeable = False
            self._masks[state] = None if mask.all() else mask
        return self._masks[state]

    def forced(self) -> list[int]:
        return []

    def after(self, token: int) -> list[Stage]:
        if token in self.token_index.vocabulary.end_tokens:
            return [self] if self.may_end else []
        text = self.tail + self.token_index.vocabulary.piece(token, special=self.special)
        start = text.lstrip(_SPACE)
        hits = [
            (at, trigger, then)
            for trigger, then in self.anywhere.items()
            if (at := text.find(trigger)) >= 0
        ]
        hits += [
            (len(text) - len(start), trigger, then)
            for trigger, then in self.at_start.items()
            if start.startswith(trigger)
        ]
        if hits:
            at, trigger, then = min(hits, key=lambda hit: hit[0])
            return follow(then(), self.token_index.spell(text[at + len(trigger) :], longest=1))
        possible = any(trigger.startswith(start) for trigger in self.at_start)
        kept = max(map(len, [*self.anywhere, *self.at_start]), default=4)
        return replace(
            self,
            tail=text[-kept:],
            at_start=self.at_start if possible else {},
            budget=None if self.budget is None else self.budget - 1,
        ).within_budget()

    def within_budget(self) -> list[Stage]:
        """This stage or, once the budget is spent and a character is whole, its forced end."""
        if self.budget is None or self.budget > 0:
            return [self]
        if self.budget > -3 and codecs.utf_8_decode(self.tail, "ignore")[1] < len(self.tail):
            return [self]
        ((trigger, then),) = self.anywhere.items()
        return [
            Fixed(self.token_index, (trigger[max(self._overlaps(trigger), default=0) :],), then)
        ]

    def _overlaps(self, trigger: bytes) -> list[int]:
        return [size for size in range(1, len(trigger)) if self.tail.endswith(trigger[:size])]


@dataclass(frozen=True)
class Redirect:
    """Takes any token that the stages beside it refuse, and has `token` written in its place."""

    token: int

    def allows(self, token: int) -> bool:
        return True

    def mask(self) -> None:
        return None

    def forced(self) -> list[int]:
        return []

    def after(self, token: int) -> list[Stage]:
        return []


Stage = Enforced | Fixed | Free | Redirect


def step(stages: Sequence[Stage], token: int) -> list[Stage]:
    """The stages that are possible after `token`. If there are none, nothing has changed."""
    for stage in stages:
        if isinstance(stage, Fixed) and b"" in stage.left_after(token):
            return stage.after(token)
    return [following for stage in stages for following in stage.after(token)]


def follow(stages: list[Stage], tokens: Iterable[int]) -> list[Stage]:
    """`step` through each of `tokens`."""
    for token in tokens:
        stages = step(stages, token)
    return stages
