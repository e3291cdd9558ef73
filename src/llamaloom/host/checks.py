"""Checks of users' values, each returning the value in its plain type."""

from __future__ import annotations

import dataclasses
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from llamaloom.errors import InputError

_T = TypeVar("_T")
# Surrogates from U+DC80 to U+DCFF stand for the bytes of a file name that is not UTF-8.
_NEVER_IN_A_PATH = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """A whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer{_range(low, high)}, not {value!r:.80}.")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number from `low` to `high`."""
    real = bool(isinstance(value, Real) and not isinstance(value, bool))
    if not (real and abs(value) < 1e30 and low <= value <= high):
        raise InputError(f"{name} must be a finite number{_range(low, high)}, not {value!r:.80}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[_T]) -> _T:
    """One of `choices`."""
    for choice in choices:
        if type(value) is type(choice) and value == choice:
            return choice
    listed = ", ".join(map(repr, choices))
    raise InputError(f"{name} must be one of {listed}, not {value!r:.80}.")


def function(name: str, value: _T) -> _T:
    """Something callable, or None."""
    if value is not None and not callable(value):
        raise InputError(f"{name} must be a function, not {value!r:.80}.")
    return value


def token_ids(tokens: Iterable[Any], size: int) -> list[int]:
    """A new list of ids, all below `size`. Any other would make llama.cpp abort the process."""
    tokens = unarrayed("tokens", tokens, several=True)
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise InputError(f"Expected a list of token ids, not {type(tokens).__name__}.")
    given = list(tokens)
    try:
        ids = list(map(operator.index, given))
    except TypeError:
        wrong = next(token for token in given if not isinstance(token, int))
        raise InputError(f"A token id must be an integer, not {wrong!r:.80}.") from None
    if ids and (min(ids) < 0 or max(ids) >= size):
        wrong = next(token for token in ids if not 0 <= token < size)
        raise InputError(f"Token id {wrong} is outside the vocabulary, which is 0 to {size - 1}.")
    return ids


def flag(name: str, value: Any) -> bool:
    """True or False."""
    return one_of(name, value, (True, False))


def truth(name: str, value: Any) -> bool:
    """Whether `value` is true. An array is neither true nor false."""
    return bool(unarrayed(name, value))


def unarrayed(name: str, value: Any, *, several: bool = False) -> Any:
    """`value`, or for a NumPy array its one number or, where `several` are allowed, its list."""
    if not hasattr(type(value), "__array_interface__") or not hasattr(value, "ndim"):
        return value
    if value.ndim and not several:
        raise InputError(f"{name} cannot be an array, as {value!r:.80} is.")
    return value.tolist()


def text(name: str, value: Any, what: str = "text") -> str:
    """A string."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be {what}, not {value!r:.80}.")
    return value


def path(value: Any) -> Path:
    """A path that the system can be asked about."""
    if not isinstance(value, str | os.PathLike) or not is_path(name := os.fsdecode(value)):
        raise InputError(f"Expected the path of a file, not {value!r:.80}.")
    return Path(name).absolute()


def is_path(name: str) -> bool:
    """Whether a file could have that name."""
    return bool(name) and not _NEVER_IN_A_PATH.search(name)


def option(default: Any, check: Callable[..., Any], *limits: Any) -> Any:
    """A field of a dataclass, which `parse` fills with `check(name, value, *limits)`."""
    return dataclasses.field(default=default, metadata={"check": (check, limits)})


def parse(defaults: _T, options: Mapping[str, Any], **derived: Any) -> _T:
    """The frozen dataclass `defaults`, with `derived` and with the options that name a field."""
    record: Any = defaults
    for field in dataclasses.fields(record):
        if field.name in options and field.name not in derived:
            check, limits = field.metadata.get("check", (None, ()))
            value = options[field.name]
            derived[field.name] = check(field.name, value, *limits) if check else value
    parsed: _T = dataclasses.replace(record, **derived) if derived else defaults
    return parsed


def _range(low: float, high: float) -> str:
    if math.isinf(high):
        return "" if math.isinf(low) else f" of at least {low:,}"
    return f" from {low:,} to {high:,}"
