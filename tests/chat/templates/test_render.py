from __future__ import annotations

import datetime
import re
from pathlib import Path

import pytest

from llamaloom.chat.templates.render import Template
from llamaloom.errors import InputError, ModelError
from tests.chat.replies import spelled, template_source
from tests.support.chats import ChatFormat
from tests.support.engine_source import engine_source

USER = {"role": "user", "content": "QUESTION"}
SYSTEM = {"role": "system", "content": "RULES"}
TURNS = [SYSTEM, {**USER, "content": "é < 3"}, {"role": "assistant", "content": "ANSWER"}, USER]
CITY = {"type": "string", "description": "Where <it> is."}
TOOL = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "DESCRIPTION",
        "parameters": {"type": "object", "properties": {"city": CITY}, "required": ["city"]},
    },
}
CALL = {"name": "forecast", "arguments": {"city": "Tromsø"}}
ROUND = [
    USER,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefghi", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "RESULT"},
]
# They fail in transformers for want of a variable, of `append`, or of a list for `tojson`.
ONLY_HERE = {"Kimi-K2-Instruct", "Kimi-K2-Thinking", "llama-cpp-deepseek-r1"}
ONLY_HERE |= {"fireworks-ai-llama-3-firefunction-v2"}
CASES = [([USER], None), (TURNS, None), ([USER], [TOOL]), (ROUND, [TOOL])]


@pytest.fixture(scope="module")
def archive():
    paths = sorted((engine_source() / "models/templates").glob("*.jinja"))
    assert len(paths) >= 80
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def rendered(vocabulary, source, messages="Hi", **options):
    return spelled(vocabulary, ChatFormat(vocabulary, source).tokenize(messages, **options))[3:]


def without_clock(text):
    return text and re.sub(r"\d\d:\d\d(:\d\d)?", "", text)


def test_every_template_of_the_archive_renders_as_transformers_renders_it(archive):
    reference = pytest.importorskip("transformers.utils.chat_template_utils")
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    for name, source in archive.items():
        template = Template(source, **tokens)
        for messages, tools in CASES:
            try:
                (expected,), _ = reference.render_jinja_template(
                    [messages], tools, chat_template=source, add_generation_prompt=True, **tokens
                )
            except Exception:
                expected = None
            try:
                text = template.render(messages, tools=tools)
            except InputError:
                text = None
            assert without_clock(text) == without_clock(expected) or (
                expected is None and name in ONLY_HERE
            ), name


def test_every_template_of_the_archive_holds_a_chat_or_is_listed(archive, byte_vocabulary):
    failing = set()
    for name, source in archive.items():
        chat = ChatFormat(byte_vocabulary(), source)
        try:
            plain = spelled(byte_vocabulary(), chat.prepare(TURNS).tokens)
            tools = spelled(byte_vocabulary(), chat.prepare(ROUND, tools=[TOOL]).tokens)
        except InputError:
            failing.add(name)
            continue
        assert all(message["content"] in plain for message in TURNS), name
        assert all(text in tools for text in ("DESCRIPTION", "Troms", "RESULT")), name
    page = (Path(__file__).parents[3] / "docs/chat-templates.md").read_text(encoding="utf-8")
    assert failing == set(re.findall(r"^\| `(\S+)\.jinja` \|", page, re.MULTILINE))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}b", "aHib"),
        ("{% for n in range(5) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{{ {'b': 'é<', 'a': 1} | tojson }}", '{"b": "é<", "a": 1}'),
    ],
)
def test_the_extensions_of_transformers_work(byte_vocabulary, source, expected):
    assert rendered(byte_vocabulary(), source) == expected


def test_a_template_can_read_the_date(byte_vocabulary):
    before = datetime.date.today()
    shown = rendered(byte_vocabulary(), "{{ strftime_now('%Y-%m-%d') }}")
    assert shown in (str(before), str(datetime.date.today()))


def test_a_broken_template_fails_the_chat_and_not_the_loading(byte_vocabulary):
    chat = ChatFormat(byte_vocabulary(), "{% for %}")
    with pytest.raises(ModelError, match=r"not valid Jinja.*chat_template"):
        chat.prepare("Hi")


def test_a_templates_own_refusal_is_passed_on(byte_vocabulary):
    with pytest.raises(InputError, match="refuses these messages: Take turns"):
        rendered(byte_vocabulary(), "{{ raise_exception('Take turns') }}")


@pytest.mark.parametrize(
    "source",
    ["{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}", "{{ ([] or messages).append(1) }}"],
)
def test_a_template_stays_in_its_sandbox(byte_vocabulary, source):
    with pytest.raises(InputError, match="SecurityError"):
        rendered(byte_vocabulary(), source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set n = range(99999) %}{% for a in n %}{% for b in n %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}",
        "{{ [1] | slice(1000000000000000) | select | list }}",
    ],
)
def test_a_template_that_would_run_for_ever_is_stopped(byte_vocabulary, monkeypatch, source):
    monkeypatch.setattr("llamaloom.chat.templates.sandbox.MAX_SECONDS", 0.05)
    with pytest.raises(ModelError, match=r"ran for more than.*chat_template"):
        rendered(byte_vocabulary(), source)


@pytest.mark.parametrize("product", ["9 ** (9 ** 9)", "'x' * 10 ** 11", "10 ** 11 * [0]"])
def test_a_template_cannot_multiply_its_way_out_of_memory(byte_vocabulary, product):
    assert rendered(byte_vocabulary(), "{{ '-' * 2 ** 2 }}{{ 1.5 * 2 }}") == "----3.0"
    with pytest.raises(ModelError, match="huge value"):
        rendered(byte_vocabulary(), "{{ " + product + " }}")


def test_slices_work_and_filler_text_does_not(byte_vocabulary):
    assert rendered(byte_vocabulary(), "{{ [1, 2, 3] | slice(2, 0) | list }}") == "[[1, 2], [3, 0]]"
    with pytest.raises(InputError, match="lipsum"):
        rendered(byte_vocabulary(), "{{ lipsum(1000000000000) }}")


def test_a_model_without_a_template_speaks_chatml(byte_vocabulary):
    text = ChatFormat(byte_vocabulary(), None).render("Hi")
    assert text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_options_reach_the_template_but_cannot_replace_the_messages(byte_vocabulary):
    assert rendered(byte_vocabulary(), "{{ mood }}", template_options={"mood": "calm"}) == "calm"
    with pytest.raises(InputError, match="cannot set 'messages'"):
        rendered(byte_vocabulary(), None, template_options={"messages": []})


def test_a_template_that_refuses_system_messages_gets_the_text_in_the_user_turn(byte_vocabulary):
    text = rendered(byte_vocabulary(), template_source("google-gemma-2-2b-it"), system="RULES")
    assert "user\nRULES\n\nHi<end_of_turn>" in text


def test_the_tool_template_is_used_only_with_tools(byte_vocabulary):
    chat = ChatFormat(byte_vocabulary(), "plain", tool_template="tools")
    assert bytes(chat.tokenize("Hi")[1:]) == b"plain"
    assert bytes(chat.tokenize("Hi", tools=[TOOL])[1:]) == b"tools"
