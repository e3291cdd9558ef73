"""Writes the grammar of a reply's tool calls."""

from __future__ import annotations

from llamaloom.chat.families import ID, CallSyntax
from llamaloom.chat.lark import Rules
from llamaloom.chat.pieces import Pieces
from llamaloom.chat.reply import ReplyShape
from llamaloom.chat.tools import Tool
from llamaloom.errors import GrammarError
from llamaloom.grammar import embed_json

MAX_CALLS = 32
"""In one reply. A small model can otherwise repeat a call until the context is full."""


def call_grammar(shape: ReplyShape, pieces: Pieces) -> str:
    """Lark text for everything from the trigger of the first call to the end of the reply."""
    rules = Rules(pieces)
    arguments = {name: _arguments(tool, shape, rules) for name, tool in shape.tools.items()}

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
    return rules.grammar(" | ".join(sections))


def _arguments(tool: Tool, shape: ReplyShape, rules: Rules) -> str:
    # A function takes no argument that it does not name, unless its schema says so.
    schema = {"additionalProperties": False, **tool.parameters}
    try:
        # Notations other than JSON count on a schema that is known to be well-formed.
        embed_json(schema, layout="spaced")
        return rules.add(shape.family.syntaxes[0].notation.rule(schema, rules))
    except GrammarError as error:
        raise GrammarError(f"In the tool {tool.name}: {error}") from error


def _text(rules: Rules, text: str) -> str:
    return " /[A-Za-z0-9]{9}/ ".join(map(rules.text, text.split(ID)))
