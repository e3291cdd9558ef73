"""From a request's keywords to its grammar."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from llamaloom.errors import GrammarError, InputError
from llamaloom.grammar.grammar import Grammar
from llamaloom.grammar.state import GrammarState

if TYPE_CHECKING:
    from llamaloom.vocabulary import Vocabulary

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def from_keywords(
    *,
    schema: Any = None,
    regex: str | re.Pattern[str] | None = None,
    grammar: Grammar | str | None = None,
    choices: Iterable[str] | None = None,
) -> Grammar | None:
    """The grammar that one of the keywords describes, or None if none is given."""
    keywords = {"schema": schema, "regex": regex, "grammar": grammar, "choices": choices}
    given = [name for name, value in keywords.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} were given together. Pass only one of them.")
    if schema is not None:
        return schema if isinstance(schema, Grammar) else Grammar.json_schema(schema)
    if regex is not None:
        return Grammar.regex(_with_flags(regex) if isinstance(regex, re.Pattern) else regex)
    if choices is not None:
        return Grammar.choice(choices)
    if grammar is None or isinstance(grammar, Grammar):
        return grammar
    if not isinstance(grammar, str):
        raise InputError(
            f"grammar must be a Grammar, or GBNF or Lark text, not {type(grammar).__name__}. "
            "For a type or a JSON Schema, use schema=."
        )
    return Grammar.gbnf(grammar) if _GBNF_RULE.search(grammar) else Grammar.lark(grammar)


def schema_of(grammar: Grammar | None) -> str | None:
    """The text of the JSON Schema that `grammar` was made from, if there is one."""
    return grammar._schema if grammar else None


def checked_state(state: object, vocabulary: Vocabulary) -> GrammarState:
    """`state`, if it is a grammar's state that was started on `vocabulary`."""
    if not isinstance(state, GrammarState):
        raise InputError(f"grammar must return a GrammarState, not {state!r:.80}.")
    if state._tokenizer.vocabulary() is not vocabulary:
        raise InputError(
            "The grammar state was started on another model. Call Grammar.start with this one."
        )
    return state


def is_whole(grammar: Grammar, text: str, vocabulary: Vocabulary) -> bool:
    """Whether `text`, such as what a stop string has left, is a whole output of `grammar`."""
    from llamaloom.grammar.compiler import program

    # The vocabulary's own tokenizer may put a space in front.
    tokens = program(grammar.source, vocabulary).tokenizer.native.greedy_tokenize(text)
    state = grammar.start(vocabulary)
    try:
        for token in tokens:
            state.advance(token)
    except GrammarError:
        return False
    return state.complete


def _with_flags(regex: re.Pattern[str]) -> str:
    if regex.flags & (re.ASCII | re.VERBOSE) or not isinstance(regex.pattern, str):
        raise InputError("A compiled regex may not use bytes, re.ASCII or re.VERBOSE. Pass text.")
    letters = {re.IGNORECASE: "i", re.DOTALL: "s", re.MULTILINE: "m"}
    flags = "".join(letter for flag, letter in letters.items() if regex.flags & flag)
    return f"(?{flags}){regex.pattern}" if flags else regex.pattern
