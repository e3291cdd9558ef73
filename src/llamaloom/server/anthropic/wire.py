"""How Anthropic's clients read errors and send their key."""

from __future__ import annotations

from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.wire import Json, Wire, named_frame

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def _error_body(refusal: Refusal) -> Json:
    kind = "api_error" if refusal.status >= 500 else "invalid_request_error"
    # The format has no codes, so agents look for these words before they shorten a history.
    start = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
    error = {"type": _TYPES.get(refusal.status, kind), "message": start + refusal.message}
    return {"type": "error", "error": error}


ANTHROPIC = Wire(
    error_body=_error_body,
    error_frame=lambda refusal: named_frame(_error_body(refusal)),
    key_header="x-api-key",
)
