from __future__ import annotations

import copy

import pytest
from openai.types.chat import ChatCompletionMessage

from llamaloom.chat.history import normalize
from llamaloom.errors import InputError
from tests.chat.replies import spelled

QWEN = "Qwen-Qwen2.5-7B-Instruct"
USER = {"role": "user", "content": "Hi"}


def call(arguments, **more):
    return {"function": {"name": "find", "arguments": arguments}, **more}


def asking(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def test_the_usual_forms_are_rendered_once_and_not_escaped_twice(chat_for):
    chat, vocabulary = chat_for(QWEN)
    history = [
        {"role": "developer", "content": "RULES"},
        {"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
        asking(call('{"city": "Troms\\u00f8 \\"N\\""}', id="call_1", type="function")),
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "COLD"}]},
    ]
    before = copy.deepcopy(history)
    assert spelled(vocabulary, chat.prepare(history).tokens) == (
        "<s><|im_start|>system\nRULES<|im_end|>\n<|im_start|>user\nA\nB<|im_end|>\n"
        '<|im_start|>assistant\n<tool_call>\n{"name": "find", "arguments": '
        '{"city": "Tromsø \\"N\\""}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nCOLD\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert history == before


def test_a_message_object_from_the_openai_client_is_accepted():
    plain = asking(call('{"n": 1}', id="call_1", type="function"))
    assert normalize([USER, ChatCompletionMessage(**plain)], None) == normalize([USER, plain], None)


def test_legacy_function_messages_become_a_linked_call_and_result():
    history = [
        {"role": "assistant", "function_call": {"name": "find", "arguments": ""}},
        {"role": "function", "name": "find", "content": {"ok": True}},
    ]
    asked, answered = normalize(history, None)
    assert asked["tool_calls"][0]["function"] == {"name": "find", "arguments": {}}
    assert answered["tool_call_id"] == asked["tool_calls"][0]["id"] != ""
    assert (answered["role"], answered["content"]) == ("tool", '{"ok": true}')


def test_the_system_keyword_goes_in_front_of_a_system_message():
    history = [{"role": "system", "content": "B"}, USER]
    assert normalize(history, "A") == [{"role": "system", "content": "A\n\nB"}, USER]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_found_under_each_usual_key(key):
    (message,) = normalize([{"role": "assistant", "content": "b", key: "a"}], None)
    assert message == {"role": "assistant", "content": "b", "reasoning_content": "a"}


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages is empty"),
        (None, "not NoneType"),
        (USER, "not dict"),
        (["Hi"], r"messages\[0\] must be a dict"),
        ([USER, {"role": "robot", "content": ""}], r"messages\[1\] has the role 'robot'"),
        ([{"role": "user", "content": 3}], r"messages\[0\].content must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text is supported"),
        ([asking(call("{"))], r"messages\[0\].tool_calls\[0\] are not valid JSON"),
        ([asking(call("[1]"))], "must be a JSON object"),
        ([asking(call({"x": object()}))], "cannot be written as JSON"),
        ([asking({"function": {}})], "needs the name"),
        ([{"role": "assistant", "tool_calls": "find"}], "must be a list"),
    ],
)
def test_bad_history_is_refused_with_its_place(messages, message):
    with pytest.raises(InputError, match=message):
        normalize(messages, None)
