"""Replies that no template would write, and that models do."""

from __future__ import annotations

import pytest

from llamaloom.chat.templates.render import CHATML
from tests.chat.replies import accepts, by_byte, parse, spelled
from tests.support.chats import ChatFormat

QWEN, CODER, OSS = "Qwen3.5-4B", "Qwen3-Coder", "openai-gpt-oss-120b"
LLAMA, HERMES = "meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen2.5-7B-Instruct"
WAIT = {"name": "wait", "parameters": {"properties": {"n": {"type": "integer"}}}}
CALLS = [("wait", {"n": 3})]
BARE = "<function=wait>\n<parameter=n>\n3\n</parameter>\n</function>"
XML = f"<tool_call>\n{BARE}\n</tool_call>"
WRONG = XML.replace("=n>", "=m>")
THINKS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>Yes."
OSS_CALL = '<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{"n": 3}'

REPLIES = [
    (QWEN, f"Hm.\n\n{XML}", ("Hm.", "", CALLS)),
    (QWEN, f"Hm.\n\n{XML}\n{XML}\n</think>\n\n", ("Hm.", "", CALLS * 2)),
    (QWEN, f"With <tool_call>.\n{XML}", ("With <tool_call>.", "", CALLS)),
    (QWEN, f"{XML}</think>No.", (XML, "No.", [])),
    (QWEN, WRONG, (WRONG, WRONG, [])),
    (QWEN, "It is 4.", ("It is 4.", "It is 4.", [])),
    (CODER, f"Look.\n{BARE}\n</tool_call>", ("", "Look.", CALLS)),
    (CODER, f"{BARE}\n{BARE}", ("", "", CALLS * 2)),
    (CODER, "Write <function=name>.", ("", "Write <function=name>.", [])),
    (CODER, "#include <functional>", ("", "#include <functional>", [])),
    (LLAMA, '{"type": "function", "name": "wait", "parameters": {"n": 3}}', ("", "", CALLS)),
    (LLAMA, '<|python_tag|>{"name": "wait", "parameters": {"n": 3}}', ("", "", CALLS)),
    (
        LLAMA,
        '<|python_tag|>{"type": "function", "name": "wait", "parameters": {"n": 3}}',
        ("", "", CALLS),
    ),
    (HERMES, '{"name": "wait", "arguments": {"n": 3}}', ("", "", CALLS)),
    (HERMES, '{"name": "Ann"}', ("", '{"name": "Ann"}', [])),
    (OSS, f"<|channel|>commentary{THINKS}{FINAL}", ("Hm.", "Yes.", [])),
    (OSS, f"{THINKS}<|channel|>commentary to=assistant{FINAL}", ("Hm.", "Yes.", [])),
    (OSS, f"{THINKS}{THINKS}{FINAL}", ("Hm.Hm.", "Yes.", [])),
    (OSS, f"{THINKS}<|channel|>final <|constrain|>text<|message|>Yes.", ("Hm.", "Yes.", [])),
    (OSS, f"<|channel|>analysis<|message|>Hm.<|end|>{FINAL}", ("Hm.", "Yes.", [])),
    (OSS, f"{THINKS}<|channel|>commentary{OSS_CALL}", ("Hm.", "", CALLS)),
    ("MiniMax-M3", "</mm:think>Yes.", ("", "Yes.", [])),
    ("muse-spark", " to=commentary<|message|>Soon.", ("", "Soon.", [])),
    ("meetkai-functionary-medium-v3.2", 'all\nOK.>>>wait\n{"n": 3}', ("", "OK.", CALLS)),
    (
        "thinkingmachines-Inkling-2-Small",
        '<|message_model|><|content_invoke_tool_json|>{"name":"wait","args":{"n":3}}<|end_message|>',
        ("", "", CALLS),
    ),
]


@pytest.mark.parametrize("kind", ["control_tokens", "user_tokens"])
@pytest.mark.parametrize(("name", "reply", "expected"), REPLIES)
def test_each_is_allowed_and_read_as_it_was_meant(chat_for, kind, name, reply, expected):
    chat, vocabulary = chat_for(name, kind)
    assert accepts(chat.prepare("Hi", tools=[WAIT]).constraint, vocabulary, reply)
    for pieces in ([reply], by_byte(reply)):
        assert parse(chat.prepare("Hi", tools=[WAIT]).parser, pieces, stopped=True) == expected


@pytest.mark.parametrize("reply", ["It is", f"Hm. {XML}"])
def test_reasoning_that_a_limit_cut_off_stays_reasoning(chat_for, reply):
    parser = chat_for(QWEN)[0].prepare("Hi", tools=[WAIT]).parser
    assert parse(parser, [reply]) == (reply, "", [])


def test_a_call_without_its_outer_tag_is_held_to_the_schema(chat_for):
    chat, vocabulary = chat_for(CODER)
    constraint = chat.prepare("Hi", tools=[WAIT]).constraint
    assert not accepts(constraint, vocabulary, BARE.replace("3", "soon"))


def test_a_template_that_asks_for_tool_call_tags_keeps_its_own_prompt(byte_vocabulary):
    source = "{% if tools %}{{ tools | tojson }} Answer in <tool_call>.{% endif %}" + CHATML
    prepared = ChatFormat(byte_vocabulary(), source).prepare("Hi", tools=[WAIT])
    text = spelled(byte_vocabulary(), prepared.tokens)
    assert '"wait"' in text and text.endswith(
        "in <tool_call>.<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_result_that_the_template_would_show_as_the_users_words_is_named(byte_vocabulary):
    source = "{{ tools | tojson }} <tool_call>{% for m in messages %}"
    source += "{{ 'assistant' if m.role == 'assistant' else 'user' }}: {{ m.content }}{% endfor %}"
    call = {"id": "a", "function": {"name": "wait", "arguments": {}}}
    history = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "hello"},
    ]
    tokens = ChatFormat(byte_vocabulary(), source).tokenize(history, tools=[WAIT])
    assert "user: wait returned: hello" in spelled(byte_vocabulary(), tokens)
