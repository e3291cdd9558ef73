"""The grammar state of a request, which never holds up the engine to compile its grammar again."""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from llamaloom.engine.worker import on_engine_thread
from llamaloom.errors import GrammarError
from llamaloom.grammar.state import GrammarState, replayed
from llamaloom.host.promise import Promise

if TYPE_CHECKING:
    from llamaloom.grammar.grammar import Grammar
    from llamaloom.vocabulary import Vocabulary


class RequestState(GrammarState):
    """When its lexer wears out, another thread makes a new one.

    From then until `resume`, its answers mean nothing. The engine asks for `renewal` before it
    commits a token, and so never acts on them.
    """

    _renewal: Promise[tuple[Any, Any]] | None = None
    # Since the last token.
    _renewals = 0
    _advancing = False

    def renewal(self) -> Promise[Any] | None:
        """What to wait for before `resume`, if the lexer has worn out."""
        if not self._program.seems_sound(self._template):
            self._recover()
        return self._renewal

    def resume(self) -> None:
        """Go on with the new lexer, if it is ready."""
        if self._renewal and self._renewal.done():
            (self._template, self._matcher), self._renewal = self._renewal.result(), None
            self._check()

    def mask(self) -> NDArray[np.bool_]:
        try:
            return super().mask()
        except GrammarError:
            if not self._renewal:
                raise
        return np.ones(self._tokenizer.size, np.bool_)

    def advance(self, token: int) -> None:
        # The token is committed, so this cannot be put off. The lexer was sound a moment ago.
        self._advancing = True
        try:
            super().advance(token)
        finally:
            self._advancing, self._renewals = False, 0

    def _recover(self) -> bool:
        if self._advancing or not on_engine_thread():
            return super()._recover()
        if not self._renewal and self._program.is_worn(self._template):
            self._renew()
        return False

    def _renew(self) -> None:
        self._renewals += 1
        # Others may have worn out a shared lexer twice in a row, but not one that is private.
        if self._renewals == 2:
            self._program = self._program.private()
        elif self._renewals > 2:
            raise GrammarError(
                f"The grammar cannot be followed after {len(self._tokens):,} tokens: it is too "
                "complex. Make it simpler."
            )
        self._renewal = Promise()
        work = partial(replayed, self._program, self._template, self._tokens.copy())
        name = "llamaloom-renewal"
        threading.Thread(target=self._renewal.fulfil, args=[work], name=name, daemon=True).start()


def start_request(grammar: Grammar, vocabulary: Vocabulary) -> RequestState:
    """`grammar.start`, for a state that only the engine will use."""
    from llamaloom.grammar.compiler import program

    return RequestState(program(grammar.source, vocabulary))
