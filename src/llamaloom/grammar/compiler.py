"""Compiling Lark text with llguidance, and the cache of what has been compiled."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher
from numpy.typing import NDArray

from llamaloom.errors import GrammarError
from llamaloom.grammar.faults import explain, parser_limits
from llamaloom.grammar.lark import number_tokens
from llamaloom.grammar.tokenizer import Tokenizer
from llamaloom.grammar.worker import compile_once

if TYPE_CHECKING:
    from llamaloom.vocabulary import Vocabulary

CACHED_PROGRAMS = 64
_TOKENS_PER_REFUEL = 128
_LONGEST_OPENING = 4
# GrammarState applies forced tokens itself, so that a mask never calls back into Python.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'


class Program:
    """One grammar, compiled for one vocabulary.

    Its matchers share a lexer that is built as text is seen, so later requests run faster. That
    lexer fails for good when it runs out of fuel or states, and `renew` then replaces it.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._source = source
        self._lock = threading.Lock()
        self._template: LLMatcher | None = None
        self._tokens_seen = 0
        self._opening: list[int] = []

    @property
    def compiled(self) -> bool:
        """Whether `template` has nothing to wait for."""
        return self._template is not None

    def template(self, *, urgent: bool = False) -> LLMatcher:
        """The matcher before the first token, compiled on the first call. Use only its copies."""
        with self._lock:
            if self._template is None:
                size = len(self._source)
                self._template = compile_once(self, self._compile, size, urgent=urgent)
            return self._template

    def renew(self, worn: LLMatcher) -> LLMatcher:
        """A template with another lexer than that of `worn`."""
        with self._lock:
            if self._template is worn:
                self._template = None
        return self.template(urgent=True)

    def private(self) -> Program:
        """The same grammar, with a lexer that no other request uses."""
        return Program(self._source, self.tokenizer)

    def seems_sound(self, template: LLMatcher) -> bool:
        """Whether it still takes the tokens that it took when new: far quicker than `is_worn`."""
        return template.deep_copy().validate_tokens(self._opening) == len(self._opening)

    def is_worn(self, template: LLMatcher) -> bool:
        """Whether the lexer of `template` has failed, which makes its copies refuse any token."""
        probe = template.deep_copy()
        probe.consume_token(self.tokenizer.nothing)
        return probe.get_error().startswith(("lexer error", "panic"))

    def count_token(self, template: LLMatcher) -> None:
        """Keep the lexer fuelled. Only a mask adds fuel, and a good model seldom needs one."""
        self._tokens_seen += 1
        if self._tokens_seen % _TOKENS_PER_REFUEL == 0:
            probe = template.deep_copy()
            probe.compute_bitmask()

    def mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        """The tokens that `matcher` allows, among the model's own."""
        words = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(words, count=self.tokenizer.size, bitorder="little").view(np.bool_)
        mask[list(self.tokenizer.end_tokens)] = matcher.is_accepting()
        return mask

    def only(self, tokens: list[int]) -> NDArray[np.bool_]:
        """The mask of just `tokens`."""
        mask = np.zeros(self.tokenizer.size, np.bool_)
        mask[tokens] = True
        return mask

    def _compile(self) -> LLMatcher:
        tokenizer = self.tokenizer
        source = number_tokens(self._source, tokenizer.names, tokenizer.end_tokens, tokenizer.size)
        # Both the constructor and a mask release the GIL, so other requests go on meanwhile.
        template = LLMatcher(
            tokenizer.native, source + _OPTIONS, log_level=0, limits=parser_limits()
        )
        probe = template.deep_copy()
        first = self.mask(probe)
        if probe.is_error():
            raise GrammarError(f"The grammar cannot be enforced: {explain(probe.get_error())}")
        if probe.is_accepting() and first.sum() == len(tokenizer.end_tokens):
            template.consume_token(tokenizer.end)
        self._opening = self._up_to_text(probe, first)
        return template

    def _up_to_text(self, matcher: LLMatcher, mask: NDArray[np.bool_]) -> list[int]:
        """Tokens that an output may start with, up to one of text. Only that needs the lexer."""
        tokens: list[int] = []
        while len(tokens) < _LONGEST_OPENING:
            mask[list(self.tokenizer.end_tokens)] = False
            if (texts := mask & self.tokenizer.is_text).any():
                return [*tokens, int(texts.argmax())]
            if not mask.any():
                break
            tokens.append(int(mask.argmax()))
            matcher.consume_token(tokens[-1])
            mask = self.mask(matcher)
        return tokens


class _Programs:
    """The most recently used programs of one vocabulary."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokenizer: Tokenizer | None = None
        self._programs: LRUCache[str, Program] = LRUCache(CACHED_PROGRAMS)

    def get(self, source: str, vocabulary: Vocabulary) -> Program:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = Tokenizer(vocabulary)
            if source not in self._programs:
                self._programs[source] = Program(source, self._tokenizer)
            return self._programs[source]


_caches: weakref.WeakKeyDictionary[Vocabulary, _Programs] = weakref.WeakKeyDictionary()
_caches_lock = threading.Lock()


def program(source: str, vocabulary: Vocabulary) -> Program:
    """The shared program of `source` for `vocabulary`."""
    with _caches_lock:
        programs = _caches.get(vocabulary) or _caches.setdefault(vocabulary, _Programs())
    return programs.get(source, vocabulary)
