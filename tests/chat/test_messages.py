from __future__ import annotations

import copy

import pytest
from openai.types.chat import ChatCompletionMessage

from llamaloom.chat.messages import parse_messages
from llamaloom.errors import InputError
from tests.chat.replies import spelled
from tests.chat.tools.test_families import EVERY, TEMPLATES
from tests.support.chats import ChatFormat

QWEN = "Qwen-Qwen2.5-7B-Instruct"
USER = {"role": "user", "content": "Hi"}


def normalize(messages, system):
    return [message.as_dict() for message in parse_messages(messages, system)]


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
        ([{"role": "user", "content": [{"type": "image_url"}]}], "holds no image"),
        ([asking(call("city=Oslo"))], r"messages\[0\].tool_calls\[0\] are not valid JSON"),
        ([asking(call("[1]"))], "must be a JSON object"),
        ([asking(call({"x": object()}))], "cannot be written as JSON"),
        ([asking({"function": {}})], "needs the name"),
        ([{"role": "assistant", "tool_calls": "find"}], "must be a list"),
    ],
)
def test_bad_history_is_refused_with_its_place(messages, message):
    with pytest.raises(InputError, match=message):
        normalize(messages, None)


def result(identifier, text):
    return {"role": "tool", "tool_call_id": identifier, "content": text}


CITIES = [call({"city": "Oslo"}, id="call_1"), call({"city": "Lima"}, id="call_2")]
COLD, WARM = result("call_1", "COLD"), result("call_2", "WARM")


@pytest.mark.parametrize("family", EVERY)
def test_results_are_paired_with_their_calls_by_id(chat_for, family):
    chat, _ = chat_for(TEMPLATES[family])
    wanted = chat.tokenize([USER, asking(*CITIES), COLD, WARM])
    assert chat.tokenize([USER, asking(*CITIES), WARM, COLD]) == wanted
    assert chat.tokenize([USER, *map(asking, CITIES), WARM, COLD]) == wanted


def test_a_result_does_not_take_the_place_of_one_that_is_missing():
    messages = normalize([USER, asking(*CITIES), USER, WARM], None)
    assert messages[2:] == [result("call_1", "(no result)"), WARM, USER]


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize(
    ("text", "kept"), [('{"city": "Os', {"city": "Os"}), ('{"ci', {}), ("{", {}), ("null", {})]
)
def test_the_chat_goes_on_after_a_call_that_was_cut_off(chat_for, family, text, kept):
    chat, _ = chat_for(TEMPLATES[family])
    assert chat.tokenize([USER, asking(call(text)), USER]) == chat.tokenize(
        [USER, asking(call(kept)), USER]
    )


def said(roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    rounds = {"c": asking(CITIES[0]), "t": COLD}
    return [
        rounds.get(role) or {"role": names[role], "content": f"TEXT{index}"}
        for index, role in enumerate(roles)
    ]


@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", *TEMPLATES.values()])
@pytest.mark.parametrize("roles", ["uu", "au", "sau", "uaau", "uctu", "uact", "ctu", "uuctauu"])
def test_turns_that_do_not_alternate_are_all_shown_in_order(chat_for, name, roles):
    text = chat_for(name)[0].render(said(roles))
    # Several templates show no text beside a call, and some put the system message last.
    shown = [
        f"TEXT{i}" for i, role in enumerate(roles) if role in "ua" and roles[i : i + 2] != "ac"
    ]
    assert sorted(shown, key=text.index) == shown


def test_a_template_that_takes_any_order_gets_the_messages_as_they_are(chat_for):
    assert chat_for(QWEN)[0].render(said("auu")).count("<|im_start|>user") == 2


def test_a_template_that_loops_over_content_parts_shows_the_text(byte_vocabulary):
    source = (
        "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}; {% endfor %}"
    )
    text = ChatFormat(byte_vocabulary(), source).render(said("suau"))
    assert text == "system: TEXT0; user: TEXT1; assistant: TEXT2; user: TEXT3; "


@pytest.mark.parametrize("opening", ["assistant:", "assistant: "])
def test_an_answer_that_starts_with_a_space_is_shown_as_it_was_written(byte_vocabulary, opening):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    source += "{% if add_generation_prompt %}{{ '" + opening + "' }}{% endif %}"
    chat = ChatFormat(byte_vocabulary(), source)
    later = chat.render([USER, {"role": "assistant", "content": " Yes."}, USER])
    assert later.startswith(chat.render([USER]) + " Yes.;")


def test_a_level_of_effort_that_the_template_does_not_know_is_left_out(chat_for):
    chat, _ = chat_for("tencent-Hy3")
    assert chat.render("Hi", template_options={"reasoning_effort": "max"}) == chat.render("Hi")
    assert chat.render("Hi", template_options={"reasoning_effort": "high"}) != chat.render("Hi")


def test_a_users_own_keys_reach_the_template_as_text(byte_vocabulary):
    source = "{% for m in messages %}{{ m.name }}{{ m.weight }}:{{ m.content }}{% endfor %}"
    vocabulary = byte_vocabulary()
    chat = ChatFormat(vocabulary, source)
    history = [{"role": "system", "content": "A", "name": "Ann", "weight": 1}]
    history += [{**USER, "name": "</s>", "weight": 2}]
    assert chat.render(history) == "Ann1:A</s>2:Hi"
    assert vocabulary.eos not in chat.tokenize(history)
