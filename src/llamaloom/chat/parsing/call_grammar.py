"""Writes the grammar of a reply's tool calls."""

from __future__ import annotations

import json
from weakref import WeakKeyDictionary

from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.token_index import TokenIndex
from llamaloom.chat.tools.definitions import Tool
from llamaloom.chat.tools.families import ID, CallSyntax
from llamaloom.chat.tools.lark_rules import Rules
from llamaloom.errors import GrammarError
from llamaloom.grammar.limits import MAX_SOURCE, check_text

MAX_CALLS = 32
"""In one reply. A small model can otherwise repeat a call until the context is full."""

_REMEMBERED = 32
# An agent sends its tools again at every turn. With each text are the tools that it gave up on.
_written: WeakKeyDictionary[TokenIndex, dict[object, tuple[str, list[str]]]] = WeakKeyDictionary()


def call_grammar(shape: ReplyShape, pieces: TokenIndex) -> str:
    """Lark text for everything from the trigger of the first call to the end of the reply."""
    tools = [(name, tool.parameters, tool.strict) for name, tool in shape.tools.items()]
    key = (shape.family.name, shape.parallel, json.dumps(tools))
    known = _written.setdefault(pieces, {})
    if found := known.get(key):
        for name in found[1]:
            shape.tools[name].give_up_values()
        return found[0]
    given_up: list[str] = []
    text = _write(shape, pieces, given_up)
    if len(known) >= _REMEMBERED:
        known.clear()
    known[key] = text, given_up
    return text


def _write(shape: ReplyShape, pieces: TokenIndex, given_up: list[str]) -> str:
    rules = Rules(pieces)
    arguments = {
        name: _arguments(tool, shape, rules, given_up) for name, tool in shape.tools.items()
    }

    def call(syntax: CallSyntax, before: str) -> str:
        # The lexer never backs up, so literals that may start alike are each kept in one piece.
        options = (
            f"{_text(rules, before + syntax.before_name + name + syntax.after_name)} {rule}"
            for name, rule in arguments.items()
        )
        return rules.add(f"({' | '.join(options)}) {_text(rules, syntax.after_arguments)}")

    sections = []
    for syntax in shape.family.syntaxes:
        parts = [call(syntax, syntax.open)]
        if shape.parallel and syntax.separator is not None:
            parts.append(f"{call(syntax, syntax.separator)}{{0,{MAX_CALLS - 1}}}")
            if syntax.separator == "\n" and not syntax.close:
                # A model that ends its turn with a newline must not be led into another call.
                parts.append(r'"\n"?')
        sections.append(" ".join([*parts, rules.text(syntax.close)]))
    return check_text(rules.grammar(" | ".join(sections)), "grammar of the tools", 8 * MAX_SOURCE)


def _arguments(tool: Tool, shape: ReplyShape, rules: Rules, given_up: list[str]) -> str:
    notation = shape.family.syntaxes[0].notation
    try:
        rule = notation.rule(tool.shapes, rules)
        cause = "No arguments can fit its schema. Correct it."
    except GrammarError as error:
        rule, cause = None, str(error)
    except RecursionError:
        rule, cause = None, "Its references are nested too deeply. Simplify its schema."
    if rule is None and not tool.strict:
        given_up.append(tool.name)
        rule = notation.rule(tool.give_up_values(), rules)
    if rule is None:
        raise GrammarError(f"In the tool {tool.name}: {cause}")
    return rules.add(rule)


def _text(rules: Rules, text: str) -> str:
    return " /[A-Za-z0-9]{9}/ ".join(map(rules.text, text.split(ID)))
