"""Asks llguidance, which is imported on first use, whether it can enforce a grammar."""

from __future__ import annotations

import json
import re
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from llamaloom.grammar.limits import COMPILE_SECONDS, LARGE_SOURCE
from llamaloom.grammar.trial import faults_in, faults_in_child
from llamaloom.grammar.worker import STACK_BYTES, check_wanted, compile_once, in_build

if TYPE_CHECKING:
    from llguidance import LLParserLimits

# Many optional properties, or GBNF parsed by character, take more items than the defaults.
# The items of a step also bound how long the search for forced text holds the GIL.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 20_000,
    "step_max_items": 400_000,
    "max_lexer_states": 100_000,
    "verbose_errors": False,
}
_SHORT = 2000
_LOCATION = re.compile(r"(?:at |^)(\d+)\(\d+\): ")
_DETAIL = re.compile(r"\n\s*(?:\d+ \||<non-verbose/>|<backtrace>).*", re.DOTALL)


def parser_limits() -> LLParserLimits:
    """The limits under which every grammar is checked and run."""
    from llguidance import LLParserLimits

    return LLParserLimits(**_LIMITS)


def find_fault(source: str, *, located: bool = False) -> str | None:
    """Why llguidance cannot enforce all of `source`, in one line, or None if it can."""
    work = partial(faults_in, source, _LIMITS)
    # A large one may take hours. A server cannot give a thread to each that a client sends.
    if len(source) > LARGE_SOURCE and in_build():
        work = partial(faults_in_child, source, _LIMITS, STACK_BYTES, COMPILE_SECONDS, check_wanted)
    faults = compile_once(source, work, len(source))
    return explain(faults[0], located=located) if faults else None


def json_expression(schema: dict[str, Any]) -> str:
    """The Lark expression for a schema that is already in llguidance's terms."""
    return "%json " + json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def expression_fault(expression: str) -> str | None:
    """`find_fault` for one expression. The answers for short ones are remembered."""
    find = _remembered if len(expression) <= _SHORT else find_fault
    return find(f"start: {expression}")


_remembered = lru_cache(maxsize=4096)(find_fault)


def is_unsatisfiable(schema: dict[str, Any]) -> bool:
    """Whether llguidance can prove that no value fits `schema`."""
    return "Unsatisfiable" in (expression_fault(json_expression(schema)) or "")


def explain(message: str, *, located: bool = False) -> str:
    """Make one line of a message from llguidance."""
    if message.startswith("NoExtensionBias"):
        return "no token of this model can continue the text."
    if message.startswith("panic"):
        message = f"it is too large or too complex ({message.splitlines()[0]})"
    message = _LOCATION.sub(r"line \1: " if located else "", _DETAIL.sub("", message))
    line = " ".join(message.split()).rstrip(".")
    return f"{line}." if len(line) <= 400 else f"{line[:200]} ... {line[-200:]}."
