"""The rule that a stream, a sequence or a conversation does one thing at a time."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from llamaloom.errors import StateError


class _Claim:
    """Lives as long as the frame that holds it."""


class Exclusive:
    """A second user gets a `StateError`, and never waits.

    Claims are weak, so one that Ctrl-C kept from being given up goes with the exception.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        self._cause, self._remedy = cause, remedy
        self._claims: dict[weakref.ref[_Claim], None] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Be the one user."""
        mine = _Claim()
        try:
            self._claims[weakref.ref(mine)] = None
            if next(filter(None, (claim() for claim in list(self._claims)))) is not mine:
                raise StateError(self._cause, remedy=self._remedy)
            yield
        finally:
            self._claims.pop(weakref.ref(mine), None)
