"""Writes the grammar of a reply's tool calls."""

from __future__ import annotations

import json
import threading
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.token_index import TokenIndex
from llamaloom.chat.tools.definitions import Tool
from llamaloom.chat.tools.families import ID, CallSyntax
from llamaloom.chat.tools.lark_rules import Rules
from llamaloom.errors import GrammarError
from llamaloom.grammar.limits import MAX_SOURCE, check_text

MAX_CALLS = 32
"""In one reply. A small model can otherwise repeat a call until the context is full."""

# An agent sends its tools again at every turn, so each vocabulary keeps its recent grammars,
# each with the names of the tools whose values it could not constrain.
_CACHED_GRAMMARS = 32
_caches: WeakKeyDictionary[TokenIndex, LRUCache[object, tuple[str, list[str]]]] = (
    WeakKeyDictionary()
)
_lock = threading.Lock()


def call_grammar(shape: ReplyShape, token_index: TokenIndex) -> str:
    """Lark text for everything from the trigger of the first call to the end of the reply."""
    tools = [(name, tool.parameters, tool.strict) for name, tool in shape.tools.items()]
    key = (shape.family.name, shape.parallel, json.dumps(tools))
    with _lock:
        cache = _caches.setdefault(token_index, LRUCache(_CACHED_GRAMMARS))
        found = cache.get(key)
    if found:
        for name in found[1]:
            shape.tools[name].give_up_values()
        return found[0]
    given_up: list[str] = []
    text = _write(shape, token_index, given_up)
    with _lock:
        cache[key] = text, given_up
    return text


def _write(shape: ReplyShape, token_index: TokenIndex, given_up: list[str]) -> str:
    rules = Rules(token_index)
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
