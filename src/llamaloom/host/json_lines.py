"""JSON for readers that take it a line at a time."""

from __future__ import annotations

# These are legal in JSON, but str.splitlines, httpx and many editors break lines at them.
_ESCAPES = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def unbroken(data: bytes) -> bytes:
    """The same JSON in UTF-8, with Unicode's own line breaks escaped."""
    for line_break, escape in _ESCAPES:
        data = data.replace(line_break, escape)
    return data
