"""From the bytes of a body to checked fields."""

from __future__ import annotations

import codecs
import difflib
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError
from pydantic_core import from_json, to_json
from typing_extensions import Self

from llamaloom.host.nesting import is_deeper_than
from llamaloom.server.http.errors import Refusal, unsupported
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.http.limits import (
    MAX_BYTES_PER_TOKEN,
    MAX_NESTING,
    MAX_VALUES,
    SMALL_BODY,
    Limits,
)

_T = TypeVar("_T")

_SPELLCHECKED_FIELDS = 32
_TOO_DEEP = f"The JSON is nested more than {MAX_NESTING} levels deep, which is the limit."


class Fields(BaseModel):
    """A JSON object whose values are never coerced."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())


class Body(Fields):
    """A request. A null stands for a field's default."""

    model: str = ""

    aliases: ClassVar[Mapping[str, str]] = {}
    """Other servers' names for a field."""
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that would change the answer, each with the values at which it does not."""

    @classmethod
    async def read(cls, exchange: Exchange, limits: Limits) -> Self:
        """Check the request that has been received."""
        return await off_loop_if_large(exchange, lambda: cls._checked(exchange.fields, limits))

    @classmethod
    def _checked(cls, fields: Mapping[str, Any], limits: Limits) -> Self:
        given = {name: value for name, value in fields.items() if value is not None}
        for alias, name in cls.aliases.items():
            if alias in given:
                given.setdefault(name, given.pop(alias))
        cls._check_unknown({k: v for k, v in given.items() if k not in cls.model_fields})
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            raise _invalid(error) from None
        body.check(limits)
        return body

    def check(self, limits: Limits) -> None:
        """Refuse what is past a limit, and fields that do not go together."""

    @classmethod
    def _check_unknown(cls, unknown: Mapping[str, Any]) -> None:
        for name, value in unknown.items():
            if name in cls.refused and value not in cls.refused[name]:
                raise unsupported(name)
        for name in islice((n for n in unknown if n not in cls.refused), _SPELLCHECKED_FIELDS):
            if close := difflib.get_close_matches(name[:50], cls.model_fields, 1, 0.88):
                raise unsupported(name, f"Did you mean {close[0]}?")


async def off_loop_if_large(exchange: Exchange, function: Callable[[], _T]) -> _T:
    """Make a call that walks the request's body, on a thread unless the body is small."""
    return function() if exchange.size <= SMALL_BODY else await exchange.caller.run(function)


def check_count(name: str, count: int, limit: int, what: str = "items") -> None:
    """Refuse a field that is too large."""
    if count > limit:
        message = f"{name} has {count:,} {what}; the limit is {limit:,}."
        raise Refusal(message, name, code="limit_exceeded")


def check_schema(name: str, schema: Any, limits: Limits) -> None:
    """Refuse a schema or grammar that is too large."""
    check_count(name, len(to_json(schema)), limits.max_schema_bytes, "bytes")


def check_length(name: str, size: int, context_size: int) -> None:
    """Refuse a prompt of `size` bytes that would take seconds to tokenize and cannot fit."""
    if size > context_size * MAX_BYTES_PER_TOKEN:
        raise Refusal(
            f"{name} has {size:,} bytes, over {MAX_BYTES_PER_TOKEN} for each of the "
            f"{context_size:,} tokens that the context holds. Shorten the input.",
            name,
            code="context_length_exceeded",
        )


def bounded(name: str, item: Any, max_length: int, truncate: bool) -> Any:
    """Cut or refuse an encoder's input that cannot fit, before it is tokenized."""
    if isinstance(item, str) and truncate:
        return item[: max_length * MAX_BYTES_PER_TOKEN]
    if isinstance(item, str):
        check_length(name, len(item.encode()), max_length)
    return item


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _ids(value: Any) -> Any:
    if not _are_ids(value):
        raise ValueError("Input should be a list of token ids")
    return value


def _inputs(value: Any) -> Any:
    if isinstance(value, str) or (value and _are_ids(value)):
        return [value]
    if not isinstance(value, list) or not value:
        raise ValueError("Input should be text, token ids, or a list of either that is not empty")
    if not all(isinstance(item, str) or (item and _are_ids(item)) for item in value):
        raise ValueError("Each item should be text, or a list of token ids that is not empty")
    return value


# Pydantic's own validation of a long list would build an error for every item.
TokenIds = Annotated[list[int], PlainValidator(_ids)]
Inputs = Annotated[list[str | list[int]], PlainValidator(_inputs)]


def load_json(raw: bytes) -> dict[str, Any]:
    """The object that a body holds."""
    check_count("The body", raw.count(b",") + raw.count(b"["), MAX_VALUES, "commas and brackets")
    try:
        data = from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Refusal(_TOO_DEEP, code="limit_exceeded") from None
        raise Refusal(f"The body is not JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise Refusal("The body must be a JSON object.", code="invalid_json")
    if raw.count(b"[") + raw.count(b"{") > MAX_NESTING and is_deeper_than(data, MAX_NESTING):
        raise Refusal(_TOO_DEEP, code="limit_exceeded")
    return data


def _invalid(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False)[0]
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return Refusal(f"{name} is required.", name, code="missing_required_parameter")
    reason = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        reason = "Input should be an object"
    return Refusal(f"{name} is {first['input']!r:.80}. {reason}.", name, code="invalid_value")
