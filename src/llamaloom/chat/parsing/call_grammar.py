"""Writes the grammar of a reply's tool calls."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.token_index import TokenIndex
from llamaloom.chat.tools.arguments.shapes import Shapes
from llamaloom.chat.tools.definitions import Tool
from llamaloom.chat.tools.lark_rules import Rules
from llamaloom.chat.tools.syntax import ID, NAME, NUMBER, VARYING, CallSyntax
from llamaloom.errors import GrammarError
from llamaloom.grammar import Grammar
from llamaloom.grammar.builds import Build, Preparing
from llamaloom.grammar.limits import MAX_SOURCE, check_text
from llamaloom.grammar.worker import check_wanted

MAX_CALLS = 32
"""In one reply. A small model can otherwise repeat a call until the context is full."""

_VARYING_RULES = {ID: "/[A-Za-z0-9]{9}/", NUMBER: "/[0-9]{1,6}/"}


@dataclass(frozen=True)
class _CallGrammar(Grammar):
    shapes: Mapping[str, Shapes] = field(default_factory=dict, compare=False)
    """What each tool's arguments are held to, which is also how the parser must read them."""


def call_grammar(shape: ReplyShape, token_index: TokenIndex) -> Preparing[Grammar]:
    """The grammar of everything from the trigger of the first call to the end of the reply."""
    tools = json.dumps([(t.name, t.parameters, t.strict, t.format) for t in shape.tools.values()])
    key = (weakref.ref(token_index), shape.syntaxes, shape.parallel, tools)
    write = partial(_write, shape, token_index)
    grammar: _CallGrammar = yield Build(key, len(tools), write, token_index.vocabulary)
    for name, shapes in grammar.shapes.items():
        shape.tools[name].hold_to(shapes)
    return grammar


def _write(shape: ReplyShape, token_index: TokenIndex) -> _CallGrammar:
    rules = Rules(token_index)
    arguments = {name: _arguments(tool, shape, rules) for name, tool in shape.tools.items()}

    def call(syntax: CallSyntax) -> str:
        # The lexer never backs up, so literals that may start alike are each kept in one piece.
        head = NAME + syntax.after_name
        options = (f"{_text(rules, head.replace(NAME, n))} {rule}" for n, rule in arguments.items())
        return rules.add(f"({' | '.join(options)}) {_text(rules, syntax.ending[0])}")

    def branch(text: str) -> str:
        # llguidance would force the bytes that two tokens share, and so split both.
        whole = token_index.vocabulary.user_tokens
        first = re.match("<[^<>]+>", text)
        if first and first[0] in whole:
            return f"<[{whole[first[0]]}]> {_text(rules, text[first.end() :])}"
        return _text(rules, text)

    sections = []
    for syntax in shape.syntaxes:
        one, rest = call(syntax), syntax.ending[1]
        parts, ends = [_text(rules, syntax.open), one], [rest + syntax.close]
        if shape.parallel and syntax.separator is not None:
            following = rules.add(f"{branch(rest + syntax.separator)} {one}")
            parts.append(f"{following}{{0,{MAX_CALLS - 1}}}")
            if syntax.separator.startswith("\n") and not syntax.close:
                # A model that ends its turn with a newline must not be led into another call.
                ends.append(rest + "\n")
        sections.append(f"{' '.join(parts)} ({' | '.join(map(branch, ends))})")
    source = check_text(rules.grammar(" | ".join(sections)), "grammar of the tools", 8 * MAX_SOURCE)
    return _CallGrammar(source, shapes={name: tool.shapes for name, tool in shape.tools.items()})


def _arguments(tool: Tool, shape: ReplyShape, rules: Rules) -> str:
    check_wanted()
    notation = shape.family.syntaxes[0].notation
    try:
        rule = notation.rule(tool.shapes, rules)
        cause = "No arguments can fit its schema. Correct it."
    except GrammarError as error:
        rule, cause = None, str(error)
    except RecursionError:
        rule, cause = None, "Its references are nested too deeply. Simplify its schema."
    if rule is None and not tool.strict:
        rule = notation.rule(tool.give_up_values(), rules)
    if rule is None:
        raise GrammarError(f"In the tool {tool.name}: {cause}")
    return rules.add(rule)


def _text(rules: Rules, text: str) -> str:
    return " ".join(_VARYING_RULES.get(part) or rules.text(part) for part in VARYING.split(text))
