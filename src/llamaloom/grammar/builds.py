"""The grammars that a request needs, as data, so that its driver decides where they are made.

Preparing a request is a generator that yields a `Build` and is sent the grammar. A program runs
each build in place. A server hands it to `worker.building`, and holds no thread while it waits.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from cachetools import LRUCache

from llamaloom.grammar.grammar import Grammar
from llamaloom.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llamaloom.grammar.compiler import Program

_T = TypeVar("_T")

# An agent sends its tools again at every turn.
_written: LRUCache[Hashable, Grammar] = LRUCache(64)
_lock = threading.Lock()


@dataclass(frozen=True)
class Build:
    """Writes a grammar from `size` characters of input, and compiles it for a vocabulary."""

    key: Hashable
    size: int
    write: Callable[[], Grammar]
    vocabulary: Vocabulary

    def run(self) -> Grammar:
        """The grammar, once it has compiled."""
        with _lock:
            grammar = _written.get(self.key)
        grammar = grammar or self.write()
        with _lock:
            _written[self.key] = grammar
        self._program(grammar).template()
        return grammar

    def cached(self) -> Grammar | None:
        """The grammar, if it has been written and compiled before."""
        with _lock:
            grammar = _written.get(self.key)
        return grammar if grammar and self._program(grammar).compiled else None

    def _program(self, grammar: Grammar) -> Program:
        from llamaloom.grammar.compiler import program

        return program(grammar.source, self.vocabulary)


Preparing: TypeAlias = Generator[Build, Any, _T]


def resume(preparing: Preparing[_T], grammar: Grammar | None) -> Build | _T:
    """Send `grammar`, and go on to the result or to the first build that is not cached."""
    try:
        build = preparing.send(grammar)
        while grammar := build.cached():
            build = preparing.send(grammar)
    except StopIteration as end:
        result: _T = end.value
        return result
    return build


def prepare_here(preparing: Preparing[_T]) -> _T:
    """The result of `preparing`, whose builds this thread runs."""
    grammar = None
    while isinstance(step := resume(preparing, grammar), Build):
        grammar = step.run()
    return step
