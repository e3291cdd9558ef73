"""`GrammarState`: where one generation stands in a grammar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamaloom.errors import GrammarError
from llamaloom.grammar.faults import explain
from llamaloom.host import checks

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher
    from numpy.typing import NDArray

    from llamaloom.engine.sampling.constraint import Renewal
    from llamaloom.grammar.compiler import Program

_LONG_FORCED_TEXT = 1024
_TOKENS_PER_REPLAY = 32


class GrammarState:
    """Where one generation stands in a grammar. `Grammar.start` makes one.

    Where the grammar leaves only one text, only the model's own tokens for that text are allowed.
    So the output is the same whether those tokens are sampled or appended.

    A state is for one thread at a time. Its copies are independent of it.
    """

    __slots__ = ("_forced", "_matcher", "_program", "_template", "_tokenizer", "_tokens")

    def __init__(self, program: Program) -> None:
        self._program = program
        self._tokenizer = program.tokenizer
        self._template = program.template()
        self._matcher = self._template.deep_copy()
        self._tokens: list[int] = []
        self._forced = self._find_forced()

    def copy(self) -> GrammarState:
        """A state at the same place that advances on its own."""
        other = object.__new__(type(self))
        other._program, other._tokenizer = self._program, self._tokenizer
        other._template, other._matcher = self._template, self._matcher.deep_copy()
        other._tokens, other._forced = self._tokens.copy(), self._forced.copy()
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> GrammarState:
        return self.copy()

    @property
    def complete(self) -> bool:
        """Whether the text so far is a whole output, so that an end token may come next."""
        return self._matcher.is_accepting() or (self._recover() and self._matcher.is_accepting())

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token may come next."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allows(self, token: int) -> bool:
        """Whether `token` may come next."""
        token = self._checked(token)
        if self._forced:
            return token == self._forced[0]
        if token in self._tokenizer.end_tokens:
            return self.complete
        if self._matcher.validate_tokens([token]):
            return True
        return self._recover() and self._matcher.validate_tokens([token]) == 1

    def mask(self) -> NDArray[np.bool_]:
        """`allows` for every token of the vocabulary, as a new array."""
        if self._forced:
            return self._program.only(self._forced[:1])
        mask = self._program.mask(self._matcher)
        if self._matcher.is_error() and self._recover():
            mask = self._program.mask(self._matcher)
        self._check()
        return mask

    def allowed_length(self, draft: Sequence[int]) -> int:
        """Count the leading tokens of `draft` that `advance` would take, without advancing."""
        ends, end = self._tokenizer.end_tokens, self._tokenizer.end
        tokens = [end if token in ends else token for token in map(self._checked, draft)]
        for index, (token, forced) in enumerate(zip(tokens, self._forced, strict=False)):
            if token != forced:
                return index
        if self.finished:
            return int(tokens[:1] == [end])
        return self._matcher.validate_tokens(tokens)

    def forced(self) -> list[int]:
        """The tokens that must come next, without advancing. Never an end token."""
        return self._forced.copy()

    def joined(self, token: int) -> int:
        """`token`, or the longer one that the tokenizer makes of it and the text forced after it.

        A model that expects a space picks `":`, and compact JSON then forces `"`. The model has
        only ever seen that text as `":"`, and after the two tokens it writes far worse.
        """
        token = self._checked(token)
        if self._forced or token in self._tokenizer.end_tokens:
            return token
        following = self._forced_after(token)
        if not following:
            return token
        longer = self._tokenizer.joined(token, following)
        return longer if longer != token and self.allows(longer) else token

    def renewal(self) -> Renewal | None:
        """For the engine. Always None, since this state renews its lexer without waiting."""
        return None

    def resume(self) -> None:
        """For the engine, which calls it only after a `renewal`."""

    def advance(self, token: int) -> None:
        """Move past `token`. Raises `GrammarError`, and stays in place, if it breaks the grammar.

        Unlike `allows`, this also takes other tokens than the forced ones for the same text.
        """
        token = self._checked(token)
        native = self._tokenizer.end if token in self._tokenizer.end_tokens else token
        if native == self._tokenizer.end and self.finished:
            return
        if not (
            self._matcher.try_consume_tokens([native])
            or (self._recover() and self._matcher.try_consume_tokens([native]))
        ):
            self._check()
            raise GrammarError(
                f"The grammar does not allow token {token} after {len(self._tokens):,} tokens. "
                "Ask allows() first."
            )
        self._tokens.append(native)
        self._program.count_token(self._template)
        if len(self._forced) > 1 and self._forced[0] == token:
            del self._forced[0]
        else:
            self._forced = self._find_forced()

    def _forced_after(self, token: int) -> bytes:
        ahead = self._matcher.deep_copy()
        if not ahead.try_consume_tokens([token]) or ahead.is_stopped():
            return b""
        return ahead.compute_ff_bytes()

    def _find_forced(self) -> list[int]:
        if self._matcher.is_stopped():
            return []
        text = self._matcher.compute_ff_bytes()
        if not text:
            return []
        if len(text) > _LONG_FORCED_TEXT and text[0] != 0xFF:
            # llguidance gives up on an endless text in silence, and reports it at the next mask.
            self._matcher.compute_bitmask()
            self._check()
        # llguidance holds back the last tokens if a longer one could reach into the free text.
        tokens = self._matcher.compute_ff_tokens()
        return tokens[: self._matcher.validate_tokens(tokens)] if tokens else tokens

    def _recover(self) -> bool:
        """If the shared lexer has failed, perhaps for another request, go on with a new one."""
        if not self._program.is_worn(self._template):
            return False
        self._template, self._matcher = replayed(self._program, self._template, self._tokens)
        self._check()
        return True

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(
                f"The grammar cannot be followed after {len(self._tokens):,} tokens: "
                f"{explain(self._matcher.get_error())} Correct it or make it simpler."
            )

    def _checked(self, token: int) -> int:
        return checks.token_ids([token], self._tokenizer.size)[0]


def replayed(program: Program, worn: LLMatcher, tokens: list[int]) -> tuple[LLMatcher, LLMatcher]:
    """A template to take the place of `worn`, and a copy of it that has consumed `tokens`."""
    template = program.renew(worn)
    matcher = template.deep_copy()
    for start in range(0, len(tokens), _TOKENS_PER_REPLAY):
        template.deep_copy().compute_bitmask()
        matcher.consume_tokens(tokens[start : start + _TOKENS_PER_REPLAY])
    return template, matcher
