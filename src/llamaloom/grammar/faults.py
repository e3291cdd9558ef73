"""Asks llguidance, which is imported on first use, whether it can enforce a grammar."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from llamaloom.grammar.worker import compile_once

if TYPE_CHECKING:
    from llguidance import LLParserLimits

_SHORT = 2000
_LOCATION = re.compile(r"(?:at |^)(\d+)\(\d+\): ")
_DETAIL = re.compile(r"\n\s*(?:\d+ \||<non-verbose/>|<backtrace>).*", re.DOTALL)


def parser_limits() -> LLParserLimits:
    """The limits under which every grammar is checked and run."""
    from llguidance import LLParserLimits

    # Many optional properties, or GBNF parsed by character, take more items than the defaults.
    # The items of a step also bound how long the search for forced text holds the GIL.
    return LLParserLimits(
        max_items_in_row=20_000,
        step_max_items=400_000,
        max_lexer_states=100_000,
        verbose_errors=False,
    )


def find_fault(source: str, *, located: bool = False) -> str | None:
    """Why llguidance cannot enforce all of `source`, in one line, or None if it can."""
    from llguidance import LLMatcher

    _, faults = compile_once(
        source,
        lambda: LLMatcher.validate_grammar_with_warnings(source, limits=parser_limits()),
        len(source),
    )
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
