"""Finds the stored token lists that share the longest prefix with a given one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, TypeVar

_V = TypeVar("_V")


def common_length(a: list[int], b: list[int]) -> int:
    """The length of the longest common prefix."""
    if a == b:
        return len(a)
    low, high = 0, min(len(a), len(b))
    # Halving compares whole slices in C, which beats a Python loop over the tokens.
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(eq=False)
class _Node(Generic[_V]):
    edge: list[int]
    values: list[_V] = field(default_factory=list)
    children: dict[int, _Node[_V]] = field(default_factory=dict)


class Trie(Generic[_V]):
    """A radix tree from token lists to values. A list may have several values."""

    def __init__(self) -> None:
        self._root: _Node[_V] = _Node([])

    def __bool__(self) -> bool:
        return bool(self._root.children or self._root.values)

    def add(self, tokens: list[int], value: _V) -> None:
        """Store `value` under `tokens`."""
        node, depth, matched = self._path(tokens)[-1]
        if matched < depth:
            cut = len(node.edge) - (depth - matched)
            tail = _Node(node.edge[cut:], node.values, node.children)
            node.edge, node.values, node.children = node.edge[:cut], [], {tail.edge[0]: tail}
        if matched < len(tokens):
            node.children[tokens[matched]] = _Node(tokens[matched:], [value])
        else:
            node.values.append(value)

    def remove(self, tokens: list[int], value: _V) -> None:
        """Undo `add`."""
        nodes = [node for node, _, _ in self._path(tokens)]
        nodes[-1].values.remove(value)
        for parent, node in reversed(list(pairwise(nodes))[-2:]):
            if not node.values and not node.children:
                del parent.children[node.edge[0]]
            elif not node.values and len(node.children) == 1:
                (child,) = node.children.values()
                node.edge += child.edge
                node.values, node.children = child.values, child.children

    def prefixes(self, tokens: list[int]) -> list[_V]:
        """The values stored under `tokens` or a prefix of it."""
        path = self._path(tokens)
        return [value for node, depth, matched in path if matched == depth for value in node.values]

    def matches(self, tokens: list[int]) -> Iterator[tuple[int, _V]]:
        """Every value with the length that its list shares with `tokens`, longest first."""
        done = None
        for node, _, matched in reversed(self._path(tokens)):
            stack = [node]
            while stack:
                current = stack.pop()
                yield from ((matched, value) for value in current.values)
                stack += (child for child in current.children.values() if child is not done)
            done = node

    def _path(self, tokens: list[int]) -> list[tuple[_Node[_V], int, int]]:
        """Each node on the way, with the depth of its end and the tokens matched so far."""
        node, depth, matched = self._root, 0, 0
        path = [(node, depth, matched)]
        while matched == depth < len(tokens) and tokens[depth] in node.children:
            node = node.children[tokens[depth]]
            matched += common_length(node.edge, tokens[depth : depth + len(node.edge)])
            depth += len(node.edge)
            path.append((node, depth, matched))
        return path
