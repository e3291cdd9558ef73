"""Describes tools, given as typed Python functions or as OpenAI-shaped dicts."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from llamaloom.chat.tools.arguments.shapes import Shapes
from llamaloom.errors import GrammarError, InputError
from llamaloom.grammar import Grammar
from llamaloom.grammar.embedding import check_embeddable, matches
from llamaloom.grammar.schema.convert import rewritten, serialize
from llamaloom.grammar.schema.document import Document
from llamaloom.grammar.schema.relax import names_only, relaxed
from llamaloom.host.callers import LOCAL, Caller
from llamaloom.host.lazy import cached_property

NAME_CHARACTERS = re.compile(r"[\w./:-]*")
# OpenAI's, Anthropic's and MCP's.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_logger = logging.getLogger("llamaloom")

CUSTOM_INPUT = "input"
"""The one argument of a custom tool, which takes text and not JSON."""

ToolLike = Callable[..., Any] | Mapping[str, Any]


class InputFormat(NamedTuple):
    """A custom tool's grammar as it was given, and the tool's place for errors."""

    syntax: str
    definition: str
    path: str

    def lark(self) -> str:
        """The grammar in Lark, if it can be enforced."""
        try:
            grammar = (Grammar.lark if self.syntax == "lark" else Grammar.regex)(self.definition)
            check_embeddable(grammar.source)
        except GrammarError as error:
            raise GrammarError(f"In the format of {self.path}: {error}") from error
        return grammar.source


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
    strict: bool = False
    """Whether a schema that cannot be enforced in full is an error."""
    format: InputFormat | None = None
    """For a custom tool, the grammar of its one argument."""
    listed: bool = True
    """Whether the prompt lists it. One that a message describes can be called all the same."""

    @cached_property
    def shapes(self) -> Shapes:
        """What its arguments are held to."""
        schema = dict(self.parameters)
        if not schema.get("properties") and schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            # They are there for templates, and would open each branch to the others' parameters.
            schema.pop("properties", None)
        shapes = _shapes(self.name, json.dumps(schema), self.strict)
        return Shapes(shapes.root, self.format.lark()) if self.format else shapes

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        """Whether `arguments`, which no grammar has held, fit."""
        root = {k: v for k, v in self.shapes.root.items() if k not in ("$defs", "x-guidance")}
        fits = self.shapes.may_fit({"allOf": [root, {"const": arguments}]})
        grammar = self.shapes.grammar
        return fits and (not grammar or matches(grammar, arguments[CUSTOM_INPUT]))

    def hold_to(self, shapes: Shapes) -> None:
        """Replace `shapes`."""
        vars(self)["shapes"] = shapes

    def give_up_values(self) -> Shapes:
        """Hold its arguments only to their names from now on, as a last resort."""
        _log_left_out(self.name, "all but the names of the parameters")
        self.hold_to(Shapes(names_only(self.parameters, "spaced")))
        return self.shapes

    def definition(self) -> dict[str, Any]:
        """The tool as OpenAI's API, and so every template, describes one."""
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": {**described, "parameters": self.parameters}}


def as_tools(given: Iterable[ToolLike | Tool] | None, caller: Caller = LOCAL) -> dict[str, Tool]:
    """Describe each of `given`, by name. Nothing is compiled before `Tool.shapes`."""
    if given is not None and (isinstance(given, str | Mapping) or not isinstance(given, Iterable)):
        raise InputError(f"tools must be a list, not {type(given).__name__}.")
    tools: dict[str, Tool] = {}
    for index, item in enumerate(caller.each(given or ())):
        tool = _as_tool(item, f"tools[{index}]")
        if not isinstance(tool.name, str) or not NAME_CHARACTERS.fullmatch(tool.name or " "):
            raise InputError(
                f"tools[{index}] is named {tool.name!r}. Use letters, digits and any of _-./:"
            )
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"Two tools are named {tool.name!r}. Rename one.")
    return tools


def _as_tool(given: Any, path: str) -> Tool:
    if isinstance(given, Tool):
        return given
    if callable(given):
        # Pydantic takes a tenth of a second to import, which a plain chat need not pay.
        from llamaloom.chat.tools.signatures import Signature

        signature = Signature.of(given)
        return Tool(
            signature.name,
            signature.description,
            signature.schema,
            signature.bind(given),
            signature.is_async,
        )
    kind = given.get("type", "function") if isinstance(given, Mapping) else "function"
    if kind not in ("function", "custom"):
        raise InputError(f"{path} has the type {kind!r}. Use 'function' or 'custom'.")
    function = given.get(kind, given) if isinstance(given, Mapping) else given
    if not isinstance(function, Mapping):
        raise InputError(f"{path} must be a function or a dict, not {type(function).__name__}.")
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise InputError(f"The description of {path} must be text.")
    name, listed = function.get("name", ""), given.get("listed") is not False
    if kind == "custom":
        grammar, about = _input_format(function.get("format"), path)
        properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
        schema = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
        return Tool(name, description, schema, strict=True, format=grammar, listed=listed)
    strict = function.get("strict") is True
    return Tool(name, description, _parameters(function, path), strict=strict, listed=listed)


def _input_format(given: Any, path: str) -> tuple[InputFormat | None, str]:
    """The grammar of a custom tool's input, and how the model is told of it."""
    match given.get("grammar", given) if isinstance(given, Mapping) else given:
        case None | {"type": "text"}:
            return None, "The tool's input, as plain text."
        case {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            kind = "Lark grammar" if syntax == "lark" else "regex"
            about = f"The tool's input, as text that fits this {kind}:\n{definition}"
            return InputFormat(syntax, definition, path), about
    raise InputError(
        f"The format of {path} must have the type 'text', or be a grammar with a definition and"
        " the syntax 'lark' or 'regex'."
    )


def _parameters(function: Mapping[str, Any], path: str) -> dict[str, Any]:
    given: Any = next((function[key] for key in _SCHEMA_KEYS if function.get(key)), {})
    try:
        schema = json.loads(json.dumps(given))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The parameters of {path} are not JSON: {error}.") from error
    return _as_object(schema, path)


def _as_object(schema: Any, path: str) -> dict[str, Any]:
    """`schema` with the type and the properties that templates look for at its top."""
    match schema:
        case {"$ref": reference} | {"allOf": [{"$ref": reference}]}:
            with suppress(GrammarError, RecursionError):
                target, _ = Document(schema).resolve(reference, "#")
                key = "$ref" if "$ref" in schema else "allOf"
                rest = {name: value for name, value in schema.items() if name != key}
                if isinstance(target, dict) and not {"properties", "required"} & rest.keys():
                    schema = {**json.loads(json.dumps(target)), **rest}
    kinds = schema.get("type") or "object" if isinstance(schema, dict) else None
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise InputError(f"The parameters of {path} must be a JSON Schema of type 'object'.")
    # PHP writes an empty object as a list, and Go a missing one as null.
    schema.update(type="object", properties=schema.get("properties") or {})
    if not isinstance(schema["properties"], dict):
        raise InputError(f"'properties' in the parameters of {path} must be an object.")
    return {key: value for key, value in schema.items() if value is not None or key == "default"}


@lru_cache(maxsize=512)
def _shapes(name: str, text: str, strict: bool) -> Shapes:
    if strict:
        return Shapes(rewritten(serialize(json.loads(text)), "spaced"))
    schema, left_out = relaxed(text, "spaced")
    if left_out:
        _log_left_out(name, ", ".join(left_out)[:1000])
    return Shapes(schema)


@lru_cache(maxsize=512)
def _log_left_out(name: str, what: str) -> None:
    """Once for each tool, since an agent sends its tools again at every turn."""
    _logger.warning("The tool %.100s is not held to these parts of its schema: %r.", name, what)
