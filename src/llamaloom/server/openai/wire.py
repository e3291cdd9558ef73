"""How OpenAI's clients read errors and the end of a stream."""

from __future__ import annotations

from pydantic_core import to_json

from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.wire import Json, Wire, frame, named_frame

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(refusal: Refusal) -> Json:
    """An error as an answer."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": refusal.message,
            "type": _TYPES.get(refusal.status, kind),
            "param": refusal.param and refusal.param[:200],
            "code": refusal.code,
        }
    }


def error_event(refusal: Refusal) -> Json:
    """An error in a response's stream. Its type has flat fields, but clients raise on `error`."""
    body = error_body(refusal)
    return {**body["error"], **body, "type": "error"}


OPENAI = Wire(
    error_body=error_body,
    error_frame=lambda refusal: frame(to_json(error_body(refusal))),
    end=frame(b"[DONE]"),
)
RESPONSES = Wire(
    error_body=error_body, error_frame=lambda refusal: named_frame(error_event(refusal))
)
