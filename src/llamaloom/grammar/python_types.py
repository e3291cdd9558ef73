"""Python types as schemas, through Pydantic."""

from __future__ import annotations

import operator
import sys
import types
import typing
from decimal import Decimal
from functools import reduce
from typing import Any

import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from llamaloom.errors import GrammarError, InputError


class TypeReader:
    """Describes a type as a JSON Schema, and reads JSON text into that type."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._name = (
            kind.__name__
            if type(kind) is not types.GenericAlias and isinstance(kind, type)
            else repr(kind)
        )
        if isinstance(kind, pydantic.TypeAdapter):
            self._adapter: pydantic.TypeAdapter[Any] = kind
            return
        if not callable(kind) and typing.get_origin(kind) is None and not _is_alias(kind):
            raise InputError(
                f"The schema must be a type or a JSON Schema dictionary, not {kind!r:.60}."
            )
        try:
            self._adapter = pydantic.TypeAdapter(_portable(kind, {}))
        except (pydantic.PydanticUserError, NameError, TypeError) as error:
            raise self._unusable(error) from error

    def schema(self) -> JsonSchemaValue:
        """The schema of the JSON that the type accepts."""
        try:
            return self._adapter.json_schema(schema_generator=_Generator)
        except (pydantic.PydanticUserError, NameError) as error:
            raise self._unusable(error) from error

    def __call__(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
            raise GrammarError(
                f"{self._name} refused the output{place}: {first['msg']}. A grammar cannot see "
                "a validator, so state the rule in the prompt or as a constraint of the field."
            ) from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TypeReader) and bool(self._kind == other._kind)

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[type[TypeReader], tuple[Any]]:
        return TypeReader, (self._kind,)

    def _unusable(self, error: Exception) -> GrammarError:
        return GrammarError(f"{self._name} has no JSON Schema: {str(error).splitlines()[0]}")


def _is_alias(kind: Any) -> bool:
    return type(kind).__name__ == "TypeAliasType"


class _Generator(GenerateJsonSchema):
    """Describes what the type accepts where Pydantic's own schema is looser or needs lookahead."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        # A grammar has no use for a default, and one such as infinity is not JSON.
        return self.generate_inner(schema["schema"])

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        names = {
            "ge": "minimum",
            "gt": "exclusiveMinimum",
            "le": "maximum",
            "lt": "exclusiveMaximum",
            "multiple_of": "multipleOf",
        }
        given: dict[str, Any] = dict(schema)
        number = {"type": "number"} | {
            new: float(given[old]) for old, new in names.items() if given.get(old) is not None
        }
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        parts: list[JsonSchemaValue] = [number]
        if places is not None:
            parts.append({"multipleOf": float(Decimal(10) ** -places)})
        if digits is not None:
            limit = 10 ** (digits - (places or 0))
            parts.append({"exclusiveMinimum": -limit, "exclusiveMaximum": limit})
        return {"allOf": parts} if len(parts) > 1 else number

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        naive = schema.get("tz_constraint") == "naive"
        return {"type": "string", "format": "date-time-local" if naive else "date-time"}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        out = super().dict_schema(schema)
        if schema.get("keys_schema", {"type": "any"})["type"] == "int":
            out["propertyNames"] = {"pattern": "^-?(?:0|[1-9][0-9]*)$"}
        return out


def _portable(kind: Any, rebuilt: dict[Any, Any]) -> Any:
    """Swap `typing.TypedDict`, which Pydantic refuses before Python 3.12, for its backport."""
    if sys.version_info >= (3, 12):
        return kind
    if typing.is_typeddict(kind):
        if kind not in rebuilt:
            make: Any = typing_extensions.TypedDict
            # Registered before its fields are, because it may refer to itself.
            copy = rebuilt[kind] = make(kind.__name__, {})
            hints = typing.get_type_hints(kind, include_extras=True)
            copy.__annotations__ = {name: _portable(hint, rebuilt) for name, hint in hints.items()}
            copy.__required_keys__ = kind.__required_keys__
            copy.__optional_keys__ = kind.__optional_keys__
        return rebuilt[kind]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    swapped = tuple(_portable(argument, rebuilt) for argument in arguments)
    if all(map(operator.is_, swapped, arguments)):
        return kind
    if origin in (typing.Union, types.UnionType):
        return reduce(operator.or_, swapped)
    return origin[swapped[0] if len(swapped) == 1 else swapped]
