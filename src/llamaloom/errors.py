"""The one tree of exceptions. A message gives the cause, the numbers and the remedy."""

from __future__ import annotations

import copy
from typing import Any


class Error(Exception):
    """The base of everything that llamaloom raises.

    The message is `cause` and then `remedy`, which is empty where it names none. A program that
    has other means than Python's keywords to offer can put its own after `cause`.
    `result` holds what had been generated, where a generation ran but its output cannot stand.
    """

    def __init__(self, message: str = "", result: Any = None, *, remedy: str = "") -> None:
        super().__init__(f"{message} {remedy}" if remedy else message)
        self.cause = message
        self.remedy = remedy
        self.result = result


class ModelError(Error):
    """A model or adapter cannot be found, read, imported or used for what was asked."""


class ComputeError(ModelError):
    """The device failed on a batch, or what it computed is not numbers. No input is to blame."""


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


def unshared(error: BaseException) -> BaseException:
    """A copy of one of our errors, to raise in place of one that is stored. Others stay themselves.

    Raising the stored one would put the frames that refer to it in its traceback. That cycle would
    keep their model loaded until the next garbage collection.
    """
    if not isinstance(error, Error):
        return error
    twin = copy.copy(error).with_traceback(error.__traceback__)
    twin.__cause__ = error.__cause__
    return twin
