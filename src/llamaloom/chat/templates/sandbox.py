"""Jinja's sandbox with limits, so that a template from a model's file cannot run for ever."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.filters import FILTERS
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from llamaloom.errors import ContextOverflowError, ModelError
from llamaloom.host.callers import Caller

MAX_SECONDS = 30
_MAX_REPEATED = 1 << 24
_MAX_BITS = 4096
_REMEDY = "Pass another template as chat_template."

# A template may write so many characters, and more for each character and value that it is given.
_FREE_CHARACTERS = 1 << 16
_PER_CHARACTER = 12
_PER_VALUE = 32
# Not an identifier, so no template can read or set it.
_ALLOWANCE = "llamaloom allowance"


class _Allowance:
    """The time and the text that one rendering may take."""

    def __init__(self, given: object, caller: Caller) -> None:
        self.caller = caller
        self.deadline = time.monotonic() + MAX_SECONDS
        self.written = 0
        self._given = given
        self._most: float = _FREE_CHARACTERS

    def check_clock(self) -> None:
        self.caller.stop_if_left()
        if time.monotonic() > self.deadline:
            raise ModelError(f"The chat template ran for more than {MAX_SECONDS} s. {_REMEDY}")

    def check(self, length: int) -> None:
        # Most prompts are short, and then their input need not be measured.
        if length > self._most and self._given is not None:
            self._most += _earned(self._given)
            self._given = None
            self._most = min(self._most, max(_FREE_CHARACTERS, self.caller.longest_prompt))
        if length > self._most:
            raise ContextOverflowError(
                f"The chat template makes more than {self._most:,} characters of these messages "
                "and variables, which is the limit.",
                remedy="Shorten the template_options that it repeats.",
            )


def limits(given: object, caller: Caller) -> dict[str, object]:
    """The variable that gives a rendering `MAX_SECONDS`, and text in proportion to `given`."""
    return {_ALLOWANCE: _Allowance(given, caller)}


class Sandbox(ImmutableSandboxedEnvironment):
    """Looks at the clock at each call and each turn of a loop, and measures text as it is made."""

    intercepted_binops = frozenset(("*", "**"))

    def bounded(self, source: str) -> jinja2.Template:
        """Compile `source`, to render with `limits` among its variables."""
        self.filters.update(_timed=_timed, _written=_written, _joined=_joined, slice=_timed_slice)
        self.filters["_own"] = _own
        # It makes any amount of filler in one call, and no chat template has a use for it.
        self.globals.pop("lipsum", None)
        tree = _OwnLists().visit(self.parse(source))
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _through("_timed", loop.iter)
        for output in list(tree.find_all(nodes.Output)):
            output.nodes = [_through("_written", node) for node in output.nodes]
        # Some templates gather the whole prompt in a variable before they write it.
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _through("_joined", assignment.node)
        tree.set_environment(self)
        return self.from_string(tree)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        own = type(obj) is _OwnList and attr in ("append", "pop")
        return own or super().is_safe_attribute(obj, attr, value)

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja's rewritten traceback is a reference cycle, which would keep the `LLM` loaded."""
        if source is None:
            raise
        super().handle_exception(source)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context.parent[_ALLOWANCE].check_clock()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _too_large(operator, left, right):
            raise ModelError(f"The chat template makes a huge value with {operator}. {_REMEDY}")
        return super().call_binop(context, operator, left, right)


class _OwnList(list[Any]):
    """A list that the template has made, and so may change, as Kimi K2's does."""


class _OwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        return node if node.items else _through("_own", node)


@jinja2.pass_context
def _own(_: Context, items: list[Any]) -> _OwnList:
    return _OwnList(items)


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _written(context: Context, value: object) -> str:
    text, allowance = str(value), context.parent[_ALLOWANCE]
    allowance.written += len(text)
    allowance.check(allowance.written)
    return text


@jinja2.pass_context
def _joined(context: Context, value: object) -> object:
    if isinstance(value, str):
        context.parent[_ALLOWANCE].check(len(value))
    return value


def _earned(given: object) -> int:
    characters, pending = 0, [given]
    while pending:
        characters += _PER_VALUE
        match value := pending.pop():
            case str():
                characters += _PER_CHARACTER * len(value)
            case Mapping() | list() | tuple():
                pending += [*value, *value.values()] if isinstance(value, Mapping) else value
    return characters


# Taking the context keeps Jinja from running the filter while it compiles.
@jinja2.pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        context.parent[_ALLOWANCE].check_clock()
        yield item


# The one filter that can yield more items than it is given.
@jinja2.pass_context
def _timed_slice(context: Context, *args: Any, **kwargs: Any) -> Iterator[Any]:
    return _timed(context, FILTERS["slice"](context.eval_ctx, *args, **kwargs))


def _too_large(operator: str, left: Any, right: Any) -> bool:
    match left, right:
        case int(), int() if operator == "**":
            return bool(left.bit_length() * right > _MAX_BITS)
        case int(), int():
            return bool(left.bit_length() + right.bit_length() > _MAX_BITS)
        case (Sized() as items, int(count)) | (int(count), Sized() as items):
            return len(items) * count > _MAX_REPEATED
    return False
