"""How deep JSON data goes."""

from __future__ import annotations

from typing import Any


def is_deeper_than(data: Any, limit: int) -> bool:
    """Whether `data` has more than `limit` levels of objects and arrays. It never recurses."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(limit):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return bool(level)
