"""What one generation knows about the tokens that may come next."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any, Literal, Protocol, TypeAlias

from llamaloom import checks
from llamaloom.engine.jobs.generation import Drafter
from llamaloom.engine.speculation.suffix import History, Match, SuffixMatcher
from llamaloom.engine.speculation.throttle import HitRates
from llamaloom.errors import InputError

# The chance that a copy goes on, by the least length of the match, until it has been observed.
_PRIORS = ((32, 0.96), (16, 0.92), (8, 0.8), (6, 0.65), (4, 0.5), (3, 0.4), (2, 0.28), (1, 0.12))
# A copy that resumes where it broke off is as likely to go on as one this much longer.
_RESUMED_BONUS = 6
_LONGEST_DRAFT = 63
_HOPELESS = 0.08


class Predictor(Protocol):
    """Guesses the tokens that follow. Its methods run on the engine's thread.

    It may also have `reset(tokens)`, called when a generation starts or its context shifts;
    `extend(tokens)`, called with new tokens; `stop()`, called when a generation ends; and
    `close()`, called when its `LLM` or sequence closes.
    """

    def predict(self, tokens: list[int], limit: int) -> list[int]:
        """Up to `limit` tokens that are likely to follow `tokens`."""


Speculate: TypeAlias = Literal["auto"] | bool | Predictor


def checked_speculate(name: str, value: Any) -> Any:
    """Read a `speculate=` argument, as "auto", False or a predictor."""
    if value is False or callable(getattr(value, "predict", None)):
        return value
    if value is True or (isinstance(value, str) and value == "auto"):
        return "auto"
    raise InputError(
        f'{name} must be "auto", False or an object with predict(tokens, limit), not {value!r:.80}.'
    )


class UserDrafter(Drafter):
    """Runs a user's predictor."""

    eager = True

    def __init__(self, predictor: Predictor, vocabulary_size: int) -> None:
        self._predictor = predictor
        self._size = vocabulary_size

    def reset(self, tokens: list[int]) -> None:
        call_hook(self._predictor, "reset", list(tokens))

    def extend(self, token: int, forced: bool) -> None:
        call_hook(self._predictor, "extend", [token])

    def stop(self, output: list[int]) -> None:
        call_hook(self._predictor, "stop")

    def predict(self, tokens: list[int], limit: int) -> list[int]:
        """The predictor's draft, checked."""
        given = self._predictor.predict(list(tokens), limit)
        try:
            return checks.token_ids(islice(given, limit), self._size)
        except (TypeError, InputError) as error:
            raise InputError(f"The predictor returned {given!r:.80}: {error}") from None


class AutoDrafter(Drafter):
    """The built-in predictors.

    It learns from every token whether a draft would have been right, so declining to draft
    costs no knowledge. Unless it is asked for a draft, that waits for `catch_up`.
    """

    def __init__(self, history: Callable[[], History], rates: HitRates, style: object) -> None:
        self._find_history = history
        self._history: History | None = None
        self._rates = rates
        self._style = style
        self._matcher: SuffixMatcher | None = None
        self._tokens: list[int] = []
        self._expected: list[int] = []
        # Tokens that the matcher has yet to see, each with whether it was forced.
        self._unseen: list[tuple[int, bool]] = []
        self._match: Match | None = None

    @property
    def foreseen(self) -> int | None:
        match = self._match
        return next(iter(match.continuation(1)), None) if match and match.length else None

    @property
    def astray(self) -> bool:
        """Whether the last token is not the one that it would have drafted."""
        if self._match is None or len(self._unseen) != 1:
            return False
        return self.foreseen != self._unseen[0][0]

    def reset(self, tokens: list[int]) -> None:
        if self._history is None:
            self._history = self._find_history()
        # Built on first use, so that a request in the queue costs no time or memory.
        self._matcher, self._tokens, self._expected = None, list(tokens), []
        self._unseen, self._match = [], None

    def extend(self, token: int, forced: bool) -> None:
        if self._expected:
            hit = self._expected.pop(0) == token
            self._rates.observe((self._style, "model"), hit)
            self._expected = self._expected if hit else []
        if forced and self._matcher is None:
            self._tokens.append(token)
        else:
            self._unseen.append((token, forced))
            self._built()

    def catch_up(self) -> None:
        self._latest()

    def stop(self, output: list[int]) -> None:
        if output and self._history is not None:
            self._history.add(output)

    def expect(self, draft: list[int]) -> None:
        """Note the draft model's draft. Time spent on an empty one counts as a miss."""
        self._expected = list(draft)
        if not draft:
            self._rates.observe((self._style, "model"), False)

    def model_chance(self) -> float:
        """The chance that the draft model's next token is right."""
        return self._rates.rate((self._style, "model"), 0.7)

    def suffix_draft(self, limit: int) -> tuple[list[int], list[float]]:
        """What followed the longest match, and the chance that it is right up to each token."""
        if not (match := self._latest()).length:
            return [], []
        draft = match.continuation(min(limit, _LONGEST_DRAFT))
        chance, chances = 1.0, []
        for offset in range(len(draft)):
            chance *= self._rates.rate(*self._kind(match, offset))
            if chance < _HOPELESS:
                break
            chances.append(chance)
        return draft[: len(chances)], chances

    def _latest(self) -> Match:
        matcher = self._built()
        match = self._match or matcher.match()
        for token, forced in self._unseen:
            if match.length and not forced:
                self._rates.observe(self._kind(match, 0)[0], match.continuation(1) == [token])
            matcher.extend([token])
            match = matcher.match()
        self._unseen, self._match = [], match
        return match

    def _built(self) -> SuffixMatcher:
        if self._matcher is None:
            assert self._history is not None
            self._matcher = SuffixMatcher(self._history)
            self._matcher.extend(self._tokens, output=False)
            self._tokens = []
        return self._matcher

    def _kind(self, match: Match, offset: int) -> tuple[object, float]:
        length = match.length + offset + _RESUMED_BONUS * match.resumed
        least, prior = next(row for row in _PRIORS if length >= row[0])
        return (self._style, match.from_history, match.resumed and length < 16, least), prior


def call_hook(predictor: object, name: str, *args: Any) -> None:
    """Call one of a predictor's optional methods."""
    if hook := getattr(predictor, name, None):
        hook(*args)
