"""The `speculate=` option, and the proposer that runs a user's predictor."""

from __future__ import annotations

from itertools import islice
from typing import Any, Literal, Protocol, TypeAlias

from llamaloom.engine.speculation.proposer import Offer, Proposer, Request, Room
from llamaloom.errors import InputError
from llamaloom.host import checks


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


class UserProposer(Proposer):
    """Runs a user's predictor. Its drafts are never throttled."""

    eager = True

    def __init__(self, predictor: Predictor, vocabulary_size: int) -> None:
        self._predictor = predictor
        self._size = vocabulary_size

    def reset(self, request: Request) -> None:
        call_hook(self._predictor, "reset", list(request.text_tokens))

    def offer(self, request: Request, room: Room) -> Offer | None:
        given = self._predictor.predict(list(request.text_tokens), room.share)
        try:
            tokens = checks.token_ids(islice(given, room.share), self._size)
        except (TypeError, InputError) as error:
            raise InputError(f"The predictor returned {given!r:.80}: {error}") from None
        tokens = request.usable(tokens)
        return Offer([1.0] * len(tokens), tokens, required=True) if tokens else None

    def observe(self, request: Request, token: int, forced: bool) -> None:
        call_hook(self._predictor, "extend", [token])

    def forget(self, request: Request) -> None:
        call_hook(self._predictor, "stop")


def call_hook(predictor: object, name: str, *args: Any) -> None:
    """Call one of a predictor's optional methods."""
    if hook := getattr(predictor, name, None):
        hook(*args)
