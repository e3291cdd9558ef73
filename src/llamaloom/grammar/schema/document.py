"""A JSON Schema as the user wrote it: its paths and its references."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from llamaloom.errors import GrammarError
from llamaloom.host.lazy import cached_property

Schema = dict[str, Any]

_DATA_KEYWORDS = {"const", "default", "enum", "examples"}
_MAPS_OF_SCHEMAS = {
    *("$defs", "definitions", "patternProperties", "properties"),
    *("dependencies", "dependentSchemas"),
}


class KeywordError(GrammarError):
    """A keyword cannot be enforced. `path` is that of the subschema which has it."""

    keyword: str
    path: str


def refuse(keyword: str, path: str, reason: str) -> NoReturn:
    """Raise the error that names what cannot be enforced, and where."""
    error = KeywordError(f"The schema's {keyword!r} at {path} cannot be enforced: {reason}")
    error.keyword, error.path = keyword, path
    raise error


def below(path: str, *steps: str | int) -> str:
    """Extend a JSON pointer."""
    return "/".join([path, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])


class Document:
    """Resolves the references of one schema. Nothing is ever fetched."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.comparisons = 0
        """The steps spent so far on comparing branches."""

    def resolve(self, reference: object, path: str) -> tuple[Any, str]:
        """The schema that the `$ref` at `path` points to, and the path of that schema."""
        if not isinstance(reference, str):
            refuse("$ref", path, "it must be a string.")
        address, _, fragment = reference.partition("#")
        base = self._resources.get(address) if address else self._base(path)
        if base is None:
            refuse(
                "$ref",
                path,
                f"{reference!r:.100} is outside this schema, and nothing is fetched. "
                "Copy it into $defs.",
            )
        fragment = unquote(fragment)
        is_pointer = not fragment or fragment.startswith("/")
        target = base + fragment if is_pointer else self._anchors.get((base, fragment))
        try:
            if target is not None:
                return self.at(target), target
        except (LookupError, TypeError, ValueError):
            pass
        refuse("$ref", path, f"{reference!r:.100} points to nothing. Define it or correct it.")

    def at(self, path: str) -> Any:
        """The part of the schema at a JSON pointer."""
        node = self.root
        for step in path.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            node = node[int(name)] if isinstance(node, list) else node[name]
        return node

    def _base(self, path: str) -> str:
        """A subschema with an `$id` of its own is the root for the references inside it."""
        while path != "#" and path not in self._resource_paths:
            path = path.rpartition("/")[0]
        return path

    @cached_property
    def _resources(self) -> dict[str, str]:
        found = ((node.get("$id"), path) for node, path in _walk(self.root, "#"))
        return {
            name.rstrip("#"): path
            for name, path in found
            if isinstance(name, str) and name and not name.startswith("#")
        }

    @cached_property
    def _resource_paths(self) -> set[str]:
        return set(self._resources.values())

    @cached_property
    def _anchors(self) -> dict[tuple[str, str], str]:
        return {
            (self._base(path), name.removeprefix("#")): path
            for node, path in _walk(self.root, "#")
            if isinstance(name := node.get("$anchor", node.get("$id")), str)
        }


def _walk(node: Any, path: str) -> Iterator[tuple[Schema, str]]:
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _walk(item, below(path, index))
    elif isinstance(node, dict):
        yield node, path
        for keyword, value in node.items():
            if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                for name, item in value.items():
                    yield from _walk(item, below(path, keyword, name))
            elif keyword not in _DATA_KEYWORDS:
                yield from _walk(value, below(path, keyword))
