"""Plans the fewest rows that score several continuations of one context."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llamaloom.engine.kv.trie import common_length


class Text(NamedTuple):
    """`tokens[start:]` are to be scored. `start` is at least 1."""

    tokens: list[int]
    start: int


@dataclass
class Branch:
    """Tokens to compute. The logits at each position of `readers` score a token of those texts."""

    tokens: list[int]
    readers: dict[int, list[int]] = field(default_factory=dict)


def branches(texts: Sequence[Text]) -> list[Branch]:
    """A position that texts share is read in the first branch that has it, and in no other."""
    found: list[Branch] = []
    path: list[tuple[int, Branch]] = []
    previous: list[int] = []
    scored = [index for index, text in enumerate(texts) if text.start < len(text.tokens)]
    for index in sorted(scored, key=lambda index: texts[index].tokens[:-1]):
        tokens = texts[index].tokens[:-1]
        shared = common_length(previous, tokens)
        path = [(start, branch) for start, branch in path if start < shared]
        if shared < len(tokens):
            found.append(Branch(tokens))
            path.append((shared, found[-1]))
        for position in range(texts[index].start - 1, len(tokens)):
            owner = next(branch for start, branch in reversed(path) if start <= position)
            owner.readers.setdefault(position, []).append(index)
        previous = tokens
    return found


def windows(tokens: list[int], size: int, stride: int, bos: int | None) -> list[Text]:
    """Cut a long text so that every token but the first is scored once.

    A window computes up to `size` tokens, and each after the first scores up to `stride` of them.
    `bos`, if given, takes the first place in each.
    """
    found = [Text(tokens[: size + 1], 1)]
    for start in range(size + 1, len(tokens), stride):
        end = min(start + stride, len(tokens))
        window = tokens[end - size - 1 : end]
        if bos is not None:
            window[0] = bos
        found.append(Text(window, len(window) - (end - start)))
    return found
