"""One constraint over a whole reply: the reasoning budget, the tool calls and the answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from llamaloom.chat.parsing.call_grammar import call_grammar
from llamaloom.chat.parsing.constraint_states import (
    Enforced,
    Fixed,
    Free,
    Mask,
    Next,
    Redirect,
    Stage,
    follow,
    step,
)
from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.token_index import TokenIndex
from llamaloom.engine.sampling.constraint import Constraint
from llamaloom.errors import GrammarError
from llamaloom.grammar import GrammarState
from llamaloom.grammar.builds import Preparing
from llamaloom.grammar.renewal import RequestState, start_request
from llamaloom.host.promise import Promise


class ReplyConstraint:
    """Implements `Constraint`: a token may come if any of the stages still possible allows it."""

    def __init__(self, stages: list[Stage], calls: GrammarState | None) -> None:
        self._stages = stages
        # Free text tries its triggers on copies of this state.
        self._calls = calls

    def allows(self, token: int) -> bool:
        return any(stage.allows(token) for stage in self._stages)

    def mask(self) -> Mask | None:
        union = self._stages[0].mask()
        for stage in self._stages[1:]:
            mask = stage.mask()
            union = None if union is None or mask is None else np.logical_or(union, mask)
        return union

    def allowed_length(self, draft: Sequence[int]) -> int:
        if len(self._stages) == 1 and isinstance(self._stages[0], Enforced):
            return self._stages[0].state.allowed_length(draft)
        stages: list[Stage] = [
            Enforced(stage.state.copy()) if isinstance(stage, Enforced) else stage
            for stage in self._stages
        ]
        for count, token in enumerate(draft):
            if not (stages := step(stages, token)):
                return count
        return len(draft)

    def forced(self) -> list[int]:
        columns = zip(*(stage.forced() for stage in self._stages), strict=False)
        return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]

    def joined(self, token: int) -> int:
        *others, only = self._stages
        if isinstance(only, Redirect) and not any(stage.allows(token) for stage in others):
            return only.token
        return only.state.joined(token) if not others and isinstance(only, Enforced) else token

    def advance(self, token: int) -> None:
        stages = step(self._stages, token)
        if not stages:
            raise GrammarError(f"Token {token} may not come next in this reply.")
        self._stages = stages

    @property
    def finished(self) -> bool:
        return all(isinstance(stage, Enforced) and stage.state.finished for stage in self._stages)

    def renewal(self) -> Promise[Any] | None:
        return next(filter(None, (state.renewal() for state in self._states())), None)

    def resume(self) -> None:
        for state in self._states():
            state.resume()

    def _states(self) -> list[RequestState]:
        states = [
            stage.state if isinstance(stage, Enforced) else self._calls for stage in self._stages
        ]
        return [state for state in states if isinstance(state, RequestState)]


def may_start_with_newline(answer: GrammarState, token_index: TokenIndex) -> bool:
    """Whether a newline after the reasoning could be part of the answer."""
    return any(map(answer.allows, token_index.exactly(b"\n")))


def reply_constraint(
    shape: ReplyShape,
    answer: GrammarState | None,
    budget: int | None,
    token_index: TokenIndex,
    *,
    special: bool,
) -> Preparing[Constraint | None]:
    """The constraint for one reply of `shape`, or None where anything may be written."""
    reasons = shape.style is not None and shape.start in ("open", "reasoning")
    if not shape.tools and not shape.answer_open and not reasons:
        return answer
    if not shape.tools and answer is None and (budget is None or not reasons):
        return None
    calls = None
    if shape.syntaxes and shape.choice != "none":
        grammar = yield from call_grammar(shape, token_index)
        calls = start_request(grammar, token_index.vocabulary)
    # Built here so that the engine's thread never has to index the vocabulary.
    for marker in [*shape.triggers, *(text.lstrip() for text in shape.markers[:2])]:
        token_index.containing(marker.encode() or b"\n")
    return ReplyConstraint(_Plan(shape, calls, answer, budget, token_index, special).start(), calls)


@dataclass(frozen=True)
class _Plan:
    """Which stage follows which. `calls` and `answer` stay at their start; stages get copies."""

    shape: ReplyShape
    calls: GrammarState | None
    answer: GrammarState | None
    budget: int | None
    token_index: TokenIndex
    special: bool

    @property
    def _free(self) -> bool:
        return self.answer is None and self.shape.choice != "required"

    def start(self) -> list[Stage]:
        style = self.shape.style
        if style is None or self.shape.start in ("answer", "continued"):
            return self._body()
        reason = partial(self._reasoning, style.close.encode())
        if self.shape.start == "reasoning":
            return reason()
        if self._free:
            return self._text({style.open.lstrip(): reason, style.close: self._after_reasoning})
        return [Fixed(self.token_index, (style.open.encode(),), reason), *self._body()]

    def _reasoning(self, close: bytes) -> list[Stage]:
        triggers = {close: self._after_reasoning}
        stage = Free(
            self.token_index, self.special, triggers, may_end=self._free, budget=self.budget
        )
        return stage.within_budget()

    def _after_reasoning(self) -> list[Stage]:
        if self._free or not self.shape.skips_gap:
            return self._body()
        return [Fixed(self.token_index, (b"\n", b"\n\n"), self._body), *self._body()]

    def _body(self) -> list[Stage]:
        if self._free:
            return self._text({})
        stages: list[Stage] = [] if self.calls is None else [Enforced(self.calls.copy())]
        if self.shape.choice == "required":
            return stages
        if self.shape.answer_open:
            return [
                *stages,
                Fixed(self.token_index, (self.shape.answer_open.encode(),), self._answer),
            ]
        return stages + self._answer() + (self._redirect() if stages else [])

    def _redirect(self) -> list[Stage]:
        """A model that has its results goes for prose. That must lead to the typed answer.

        If prose were only masked, a call would be the likeliest thing left, again and again.
        """
        if self.answer is None or not self.shape.after_results:
            return []
        openings = (
            token for mark in (b"{", b"[", b'"') for token in self.token_index.exactly(mark)
        )
        first = self.answer.forced() or list(filter(self.answer.allows, openings))
        return [Redirect(token) for token in first[:1]]

    def _answer(self) -> list[Stage]:
        return [] if self.answer is None else [Enforced(self.answer.copy())]

    def _text(self, at_start: dict[str, Next]) -> list[Stage]:
        calls: dict[str, Next] = {
            text: partial(self._call, text.encode()) for text in self.shape.triggers
        }
        anywhere = {text.encode(): calls.pop(text) for text in self.shape.triggers_anywhere}
        first = {text.encode(): then for text, then in {**at_start, **calls}.items()}
        return [Free(self.token_index, self.special, anywhere, first)]

    def _call(self, trigger: bytes) -> list[Stage]:
        if self.calls is None:
            return []
        return follow([Enforced(self.calls.copy())], self.token_index.spell(trigger))
