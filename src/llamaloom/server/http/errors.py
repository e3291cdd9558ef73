"""Why a request is not served, and its status. Each protocol gives that a shape of its own."""

from __future__ import annotations

import logging
import re

import llamaloom as ll
from llamaloom.errors import ComputeError

_logger = logging.getLogger("llamaloom")
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_STATUSES: dict[type[ll.Error], tuple[int, str | None]] = {
    ll.InputError: (400, None),
    ll.GrammarError: (400, "invalid_grammar"),
    ll.RequestTimeoutError: (504, "timeout"),
}
# These errors are about the server's own files and devices, and may name their paths.
_LOGGED: dict[type[ll.Error], tuple[int, str, str]] = {
    ComputeError: (500, "model_failed", "The model failed to compute."),
    ll.ModelError: (400, "unsupported_by_model", "The model cannot serve this request."),
    ll.InsufficientMemoryError: (503, "insufficient_memory", "There is not enough memory."),
}


class Refusal(Exception):
    """The answer to a request that is not served. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def headers(self) -> dict[str, str]:
        """What goes with the status."""
        return _HEADERS.get(self.status, {})

    @property
    def message(self) -> str:
        """The text to send. It may quote the request, at any length and in any encoding."""
        return str(self)[:2000].encode(errors="replace").decode()


def unsupported(name: str, remedy: str = "Leave it out.") -> Refusal:
    """For a field that would change the answer and cannot be honoured."""
    return Refusal(f"{name} is not supported. {remedy}", name, code="unsupported_parameter")


def queue_full(limit: int | None = None) -> Refusal:
    """For a request that finds no room to wait."""
    size = "" if limit is None else f": the limit is {limit:,} requests that wait"
    return Refusal(f"The queue is full{size}. Try again shortly.", status=429, code="queue_full")


def refusal_for(error: Exception) -> Refusal:
    """What the client is told about `error`. One that is not expected is logged, and not shown."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ll.OverloadedError):
        return Refusal(f"{error.cause} Try again shortly.", status=429, code="queue_full")
    for kind, (status, name, message) in _LOGGED.items():
        if isinstance(error, kind):
            _logger.error("%s %s", message, error)
            return Refusal(f"{message} The server's log has the cause.", status=status, code=name)
    if isinstance(error, ll.ClosedError):
        return Refusal("The model has been closed.", status=503, code="model_closed")
    if isinstance(error, ll.ContextOverflowError):
        # The library's remedy names Python keywords, which a client cannot pass.
        cause = re.split(r"(?<=\.) ", str(error), maxsplit=1)[0]
        return Refusal(f"{cause} Shorten the input.", code="context_length_exceeded")
    for kind, (status, code) in _STATUSES.items():
        if isinstance(error, kind):
            return Refusal(str(error), status=status, code=code)
    _logger.error("A request failed.", exc_info=error)
    return Refusal("The server failed on this request. Its log has the cause.", status=500)
