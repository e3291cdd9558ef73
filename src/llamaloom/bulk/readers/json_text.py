"""JSON from users' files: one line of JSON Lines, or a schema file."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamaloom.bulk.readers.text_lines import read_text
from llamaloom.errors import InputError
from llamaloom.host.nesting import is_deeper_than

MAX_DEPTH = 100
"""The deepest nesting. A fixed limit means that what was read can always be written again."""

_HINTS = {
    r"[\u201c\u201d\u2018\u2019']": "JSON needs straight double quotes",
    r"//|/\*|#": "JSON has no comments",
    r",\s*(?:[}\]]|$)": "JSON allows no trailing comma",
    r"```": "remove the Markdown fence around it",
    r"True|False|None": "JSON spells these true, false and null",
    r"[\u00a0\u200b]": "there is an invisible character, such as a no-break space",
}


def parse_json(text: str, *, first_line: int = 1, nan_is_null: bool = False) -> Any:
    """Parse `text`, or raise an `InputError` that names the line and the likely cause."""
    try:
        value = (_ROWS if nan_is_null else _STRICT).decode(text)
        if text.count("{") + text.count("[") > MAX_DEPTH and is_deeper_than(value, MAX_DEPTH):
            raise RecursionError
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {first_line + error.lineno - 1} is not valid JSON at column {error.colno}: "
            f"{_cause(error)}."
        ) from None
    except RecursionError:
        problem = f"is nested more than {MAX_DEPTH} deep"
    except UnicodeEncodeError:
        problem = "has half of a \\u surrogate pair, which is not text"
    except ValueError as error:
        problem = f"cannot be used: {error}"
    else:
        return value
    raise InputError(f"The JSON that starts on line {first_line} {problem}.")


def read_schema(path: Path, *, note: Callable[[str], None]) -> dict[str, Any]:
    """The JSON Schema in the file at `path`."""
    with path.open("rb") as stream:
        text = read_text(stream, name=str(path), note=note, remedy="Save it as UTF-8")
    if not text.strip():
        raise InputError(f"The schema file {path} is empty.")
    try:
        schema = parse_json(text)
    except InputError as error:
        raise InputError(f"The schema file {path} cannot be read. {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f'The schema in {path} must be an object, such as {{"type": "object"}}.')
    return schema


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    for pattern, hint in _HINTS.items():
        if re.match(pattern, after) or (before.endswith(",") and re.match(pattern, "," + after)):
            return hint
    return error.msg.removesuffix(" at").removesuffix(" starting").lower()


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"the key {key[:40]!r} appears twice")
    return found


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text[:40]} is too large")
    return number


def _no_constant(text: str) -> None:
    raise ValueError(f"{text} is not a JSON number")


_STRICT = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_no_constant
)
# Python writes a missing number as NaN, which no other JSON reader accepts.
_ROWS = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=lambda _: None
)
