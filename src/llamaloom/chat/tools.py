"""Describes tools, given as typed Python functions or as OpenAI-shaped dicts."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llamaloom.errors import InputError

NAME_CHARACTERS = re.compile(r"[\w.-]*")

ToolLike = Callable[..., Any] | Mapping[str, Any]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of its arguments."""
    function: Callable[..., Any] | None = None
    """Takes the model's arguments as keywords. None for a tool that is only described."""
    is_async: bool = False

    def definition(self) -> dict[str, Any]:
        """The tool as OpenAI's API, and so every template, describes one."""
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": {**described, "parameters": self.parameters}}


def as_tools(given: Iterable[ToolLike | Tool] | None) -> dict[str, Tool]:
    """Describe each of `given`, by name."""
    if given is not None and (isinstance(given, str | Mapping) or not isinstance(given, Iterable)):
        raise InputError(f"tools must be a list, not {type(given).__name__}.")
    tools: dict[str, Tool] = {}
    for index, item in enumerate(given or ()):
        tool = _as_tool(item, f"tools[{index}]")
        if not isinstance(tool.name, str) or not NAME_CHARACTERS.fullmatch(tool.name or " "):
            raise InputError(
                f"tools[{index}] is named {tool.name!r}. Use letters, digits, '_', '-' and '.'."
            )
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"Two tools are named {tool.name!r}. Rename one.")
    return tools


def _as_tool(given: Any, path: str) -> Tool:
    if isinstance(given, Tool):
        return given
    if callable(given):
        # Pydantic takes a tenth of a second to import, which a plain chat need not pay.
        from llamaloom.chat.signatures import Signature

        signature = Signature.of(given)
        return Tool(
            signature.name,
            signature.description,
            signature.schema,
            signature.bind(given),
            signature.is_async,
        )
    if isinstance(given, Mapping) and given.get("type", "function") != "function":
        raise InputError(f"{path} has the type {given['type']!r}; only 'function' is supported.")
    function = given.get("function", given) if isinstance(given, Mapping) else given
    if not isinstance(function, Mapping):
        raise InputError(f"{path} must be a function or a dict, not {type(function).__name__}.")
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise InputError(f"The description of {path} must be text.")
    return Tool(function.get("name", ""), description, _parameters(function, path))


def _parameters(function: Mapping[str, Any], path: str) -> dict[str, Any]:
    try:
        schema = json.loads(json.dumps(function.get("parameters") or {}))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The parameters of {path} are not JSON: {error}.") from error
    if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
        raise InputError(f"The parameters of {path} must be a JSON Schema of type 'object'.")
    if not isinstance(schema.setdefault("properties", {}), dict):
        raise InputError(f"'properties' in the parameters of {path} must be an object.")
    return schema
