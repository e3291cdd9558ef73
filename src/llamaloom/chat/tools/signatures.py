"""Reads a tool's description and JSON Schema from a function's signature and docstring."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from llamaloom.chat.tools.prompt_schemas import inlined
from llamaloom.errors import InputError


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@dataclass(frozen=True)
class Signature:
    """What a model needs to know to call a function."""

    name: str
    description: str
    schema: dict[str, Any]
    is_async: bool
    _model: type[pydantic.BaseModel]
    _parameters: tuple[inspect.Parameter, ...]

    @staticmethod
    def of(function: Callable[..., Any]) -> Signature:
        """Read `function`, which may also be a method, a partial or a callable object."""
        plain = inspect.isfunction(function) and function.__closure__ is None
        # Only what lives for ever anyway is cached, so that no tool's data is kept alive.
        return _read_once(function) if plain else _read(function)

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` to take JSON values as keywords and convert them to its own types."""

        def call(**arguments: Any) -> Any:
            checked = self._model.model_validate(arguments)
            positional, keywords = [], {}
            for index, parameter in enumerate(self._parameters):
                value = getattr(checked, f"field{index}")
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    positional.append(value)
                elif parameter.name in arguments or isinstance(parameter.default, FieldInfo):
                    keywords[parameter.name] = value
            return function(*positional, **keywords)

        return call


def _read(function: Callable[..., Any]) -> Signature:
    target: Any = function
    fixed: set[str] = set()
    while isinstance(target, functools.partial):
        fixed |= set(target.keywords)
        target = target.func
    name = getattr(target, "__name__", type(target).__name__)
    body = target if hasattr(target, "__name__") else target.__call__
    # The newline keeps the indentation under a section that starts on the first line.
    docstring = docstring_parser.parse("\n" + (inspect.getdoc(target) or ""))
    summary = (docstring.description or "").strip()
    notes = {one.arg_name: " ".join((one.description or "").split()) for one in docstring.params}
    try:
        hints = typing.get_type_hints(body, include_extras=True)
        parameters = tuple(
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in fixed
        )
        # Fields are numbered because a parameter may be called `schema`, `json` or `_id`.
        fields: dict[str, Any] = {
            f"field{index}": _field(parameter, hints.get(parameter.name, Any), notes)
            for index, parameter in enumerate(parameters)
        }
        model = pydantic.create_model(name, **fields)
        schema = model.model_json_schema(schema_generator=_WithoutTitles)
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        raise InputError(
            f"The tool {name} cannot be described: {str(error).splitlines()[0]} Give its parameters"
            " JSON-like types that are defined at module level, or describe it with a dict."
        ) from error
    schema.pop("title", None)
    schema = {"type": "object", **inlined(schema)}
    return Signature(name, summary, schema, inspect.iscoroutinefunction(body), model, parameters)


_read_once = functools.lru_cache(maxsize=256)(_read)


def _field(parameter: inspect.Parameter, hint: Any, notes: dict[str, str]) -> tuple[Any, Any]:
    note = notes.get(parameter.name)
    described: dict[str, Any] = {"description": note} if note else {}
    annotated = Annotated[hint, pydantic.Field(alias=parameter.name, **described)]
    return annotated, ... if parameter.default is parameter.empty else parameter.default
