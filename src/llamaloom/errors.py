"""The one tree of exceptions. A message gives the cause, the numbers and the remedy."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """The base of everything that llamaloom raises.

    `result` holds what had been generated, where a generation ran but its output cannot stand.
    """

    def __init__(self, message: str = "", result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ModelError(Error):
    """A model or adapter cannot be found, read, imported or used for what was asked."""


class InputError(Error, ValueError):
    """An argument is not valid."""


class ContextOverflowError(Error):
    """The tokens do not fit the context."""


class GrammarError(Error):
    """A schema, regex or grammar cannot be enforced, or leaves no token to choose."""


class StateError(Error):
    """Saved state does not fit, or an object is in no state for the call."""


class InsufficientMemoryError(Error):
    """What was asked for does not fit in RAM or VRAM."""


class OverloadedError(Error):
    """The queue is full, or no sequence is left."""


class RequestTimeoutError(Error):
    """A request ran past its `timeout`."""


class ClosedError(Error):
    """The object, or one of its parents, is closed."""


class IncompleteError(Error):
    """Structured output was cut off. `result` holds what was generated."""
