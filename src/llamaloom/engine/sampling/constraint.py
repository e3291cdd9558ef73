"""What the engine needs from a grammar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """Limits the next token of one generation.

    Only committed tokens are passed to `advance`, so a constraint never has to roll back.
    The engine calls these methods between batches: they must be quick.

    It may also have `joined(token) -> int`, which swaps a sampled token for a longer one that
    takes in the start of the text forced after it, or for the token that it stands for.

    One that must sometimes do slow work has `renewal() -> Promise | None`, which is asked before
    each commit. Given a promise, the job drops the token, waits, calls `resume()` and draws again.
    """

    def allows(self, token: int) -> bool:
        """Whether `token` may come next. End tokens are allowed where the output may end."""

    def mask(self) -> NDArray[np.bool_] | None:
        """`allows` for the whole vocabulary, or None while any token may come."""

    def allowed_length(self, draft: Sequence[int]) -> int:
        """Count the leading tokens of `draft` that may come next, without advancing."""

    def forced(self) -> list[int]:
        """The tokens that must come next, if any, without advancing. Never an end token."""

    def advance(self, token: int) -> None:
        """Commit `token`. Raises `GrammarError` if it may not come next."""

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token may follow, so that no step is needed to sample it."""
