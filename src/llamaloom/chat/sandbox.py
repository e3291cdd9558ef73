"""Jinja's sandbox with limits, so that a template from a model's file cannot run for ever."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.filters import FILTERS
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamaloom.errors import ModelError

MAX_SECONDS = 30
_MAX_REPEATED = 1 << 24
_MAX_BITS = 4096
_REMEDY = "Pass another template as chat_template."

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@contextmanager
def time_limit() -> Iterator[None]:
    """Give the templates that render in this block `MAX_SECONDS`."""
    token = _deadline.set(time.monotonic() + MAX_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


class Sandbox(ImmutableSandboxedEnvironment):
    """Looks at the clock at each call and each turn of a loop, and refuses huge products."""

    intercepted_binops = frozenset(("*", "**"))

    def bounded(self, source: str) -> jinja2.Template:
        """Compile `source`, with its loops on the clock."""
        self.filters.update(_timed=_timed, slice=_timed_slice)
        # It makes any amount of filler in one call, and no chat template has a use for it.
        self.globals.pop("lipsum", None)
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_clock()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _too_large(operator, left, right):
            raise ModelError(f"The chat template makes a huge value with {operator}. {_REMEDY}")
        return super().call_binop(context, operator, left, right)


# Taking the context keeps Jinja from running the filter while it compiles.
@jinja2.pass_context
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_clock()
        yield item


# The one filter that can yield more items than it is given.
@jinja2.pass_context
def _timed_slice(context: Context, *args: Any, **kwargs: Any) -> Iterator[Any]:
    return _timed(context, FILTERS["slice"](context.eval_ctx, *args, **kwargs))


def _check_clock() -> None:
    if time.monotonic() > _deadline.get():
        raise ModelError(f"The chat template ran for more than {MAX_SECONDS} s. {_REMEDY}")


def _too_large(operator: str, left: Any, right: Any) -> bool:
    match left, right:
        case int(), int() if operator == "**":
            return bool(left.bit_length() * right > _MAX_BITS)
        case int(), int():
            return bool(left.bit_length() + right.bit_length() > _MAX_BITS)
        case (Sized() as items, int(count)) | (int(count), Sized() as items):
            return len(items) * count > _MAX_REPEATED
    return False
