"""Tools that take text, which a grammar may hold."""

from __future__ import annotations

import random

import pytest

from llamaloom.chat.tools.definitions import as_tools
from llamaloom.errors import GrammarError, InputError
from llamaloom.grammar.embedding import matches
from tests.chat.replies import parse, random_reply, spelled
from tests.chat.tools.test_families import TEMPLATES
from tests.chat.tools.test_schemas import NOTATIONS, allowed

PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // As an agent's patches.
hunk: "File: " /(.+)/ LF line+ -> file
?line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = r"""
start: term ("+" term)*
term: INT | ESCAPED_STRING | "(" start ")"
%import common (INT, ESCAPED_STRING, WS)
%ignore WS
"""
CODE = 'say("é\\n")\n\tif a < b: </x>'
# The syntax, the definition, inputs that fit, and inputs that do not.
FORMATS = {
    "lines": (
        "lark",
        PATCH,
        ['*** Begin\nFile: a\n+"b" \\\n-\n*** End', "*** Begin\nFile: a\n+\n*** End\n"],
        ["*** Begin\nFile: a\nb\n*** End", "*** Begin\nFile: a\n+b\n"],
    ),
    "anything": ("lark", r"start: SOURCE" "\n" r"SOURCE: /[\s\S]+/", [CODE], [""]),
    "recursive": ("lark", SUMS, ['(1 +\n("a\\"" + 2))', "7"], ["(1", "1 2"]),
    "regex": ("regex", r'\d+ "[^"]*"(?s:.)', ['12 "a\\b"\n'], ['12 "a"b"\n', "x"]),
    "any case": ("lark", 'start: "a\\n"i "!".."#"', ['A\n"'], ["A\n$"]),
}


def custom(syntax, definition):
    shape = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "edit", "format": shape}


@pytest.mark.parametrize("family", [*NOTATIONS, "inkling"])
@pytest.mark.parametrize(("syntax", "definition", "good", "bad"), FORMATS.values(), ids=FORMATS)
def test_the_grammar_holds_the_text_in_every_notation(
    chat_for, family, syntax, definition, good, bad
):
    # This template of LFM2 writes double quotes and escapes, as the model does.
    family = "lfm2-unshown" if family == "lfm2" else family
    good, bad = ([{"input": text} for text in texts] for texts in (good, bad))
    assert allowed(chat_for, family, custom(syntax, definition), good + bad) == good


@pytest.mark.parametrize("family", ["hermes", "qwen-xml"])
@pytest.mark.parametrize("name", ["regex", "recursive", "any case"])
def test_whatever_is_written_fits_the_grammar(chat_for, family, name):
    chat, vocabulary = chat_for(TEMPLATES[family])
    tool = custom(*FORMATS[name][:2])
    options = {"tool_choice": "edit", "think": False}
    written = []
    for seed in range(6):
        prepared = chat.prepare("Hi", tools=[tool], **options)
        if reply := random_reply(prepared, vocabulary, random.Random(seed)):
            written += [arguments["input"] for _, arguments in parse(prepared.parser, [reply])[2]]
    assert written
    assert [
        text for text in written if not matches(as_tools([tool])["edit"].shapes.grammar, text)
    ] == []


def test_the_model_is_shown_the_grammar_and_a_past_call(chat_for):
    chat, vocabulary = chat_for(TEMPLATES["qwen-xml"])
    call = {"id": "a", "type": "custom", "custom": {"name": "edit", "input": CODE}}
    history = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    text = spelled(vocabulary, chat.tokenize(history, tools=[custom("regex", "[a-z]+")]))
    assert "[a-z]+" in text and f"<parameter=input>\n{CODE}\n</parameter>" in text


@pytest.mark.parametrize(
    ("tool", "error", "words"),
    [
        (custom("lark", "start: missing"), GrammarError, r"format of tools\[0\].*missing"),
        (custom("lark", "start: %json {}"), GrammarError, "plain Lark"),
        (custom("regex", "(?=a)"), GrammarError, r"format of tools\[0\]"),
        (custom("peg", "a"), InputError, "'lark' or 'regex'"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused(tool, error, words):
    with pytest.raises(error, match=words):
        _ = as_tools([tool])["edit"].shapes


def test_a_tool_that_is_not_listed_can_be_called_and_leaves_the_prompt_as_it_was(chat_for):
    chat, _ = chat_for(TEMPLATES["hermes"])
    found = {"name": "found", "listed": False}
    assert chat.tokenize("Hi", tools=[{"name": "a"}, found]) == chat.tokenize(
        "Hi", tools=[{"name": "a"}]
    )
    assert allowed(chat_for, "hermes", found, [{}]) == [{}]
