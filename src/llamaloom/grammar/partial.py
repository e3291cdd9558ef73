"""Reading JSON that has not been written to its end."""

from __future__ import annotations

from typing import Any


def partial_value(text: str) -> Any:
    """The data in the start of a JSON text, or None if it has none yet or is not JSON.

    A string that is still open is included. A number is not, since its next digit changes it.
    """
    # Imported here, so that a plain chat does not load Pydantic.
    from pydantic_core import from_json

    in_string = text.replace("\\\\", "").replace('\\"', "").count('"') % 2
    if not in_string and text[-1:].isdigit():
        text = text.rstrip("0123456789.eE+-")
    try:
        return from_json(text.encode(errors="replace"), allow_partial="trailing-strings")
    except ValueError:
        return None
