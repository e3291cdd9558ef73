from __future__ import annotations

import random

import pytest

from llamaloom.chat.templates.render import CHATML
from llamaloom.errors import InputError
from llamaloom.grammar import Grammar, GrammarState
from tests.chat.replies import accepts, by_byte, parse, random_reply, spelled
from tests.support.chats import ChatFormat

OPENED = CHATML + "{% if add_generation_prompt %}<think>{% endif %}"
QWEN = "Qwen-Qwen3-0.6B"
NUMBER = Grammar.json_schema({"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]})
WORD = Grammar.regex("b+")
AGENT = {"name": "agent", "parameters": {"properties": {"id": {"type": "string"}}}}
STYLES = {
    QWEN: "<think>\nWHY\n</think>\n\nANSWER",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "WHY\n</think>\n\nANSWER",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]WHY[/THINK]ANSWER",
    "ByteDance-Seed-OSS": "<seed:think>WHY</seed:think>ANSWER",
    "google-gemma-4-31B-it": "<|channel>thought\nWHY\n<channel|>ANSWER",
    "openai-gpt-oss-120b": "<|channel|>analysis<|message|>WHY<|end|><|start|>assistant"
    "<|channel|>final<|message|>ANSWER",
}


@pytest.fixture
def opened(byte_vocabulary):
    return ChatFormat(byte_vocabulary(), OPENED)


def test_a_prompt_that_ends_in_think_starts_in_the_reasoning(opened):
    assert parse(opened.prepare("Hi").parser, by_byte("a</think>b")) == ("a", "b", [])


def test_a_grammar_holds_only_the_answer(opened, byte_vocabulary):
    prepared = opened.prepare("Hi", answer=WORD)
    assert accepts(prepared.constraint, byte_vocabulary(), "a</think>b")
    assert parse(prepared.parser, by_byte("a</think>b")) == ("a", "b", [])
    for wrong in ["a</think>a", "a", "a</think>"]:
        assert not accepts(opened.prepare("Hi", answer=WORD).constraint, byte_vocabulary(), wrong)


@pytest.mark.parametrize("kind", ["control_tokens", "user_tokens", None])
@pytest.mark.parametrize("name", STYLES)
def test_each_style_is_separated_with_and_without_a_grammar(chat_for, name, kind):
    chat, vocabulary = chat_for(name, kind)
    options = {"enable_thinking": True}
    text = STYLES[name].replace("WHY", "2 < 3").replace("ANSWER", "bb")
    free = chat.prepare("Hi", template_options=options)
    held = chat.prepare("Hi", template_options=options, answer=WORD)
    assert free.constraint is None
    assert accepts(held.constraint, vocabulary, text)
    for prepared in (free, held):
        tokens = vocabulary.tokenize(text, parse_special=True)
        seen = b"".join(vocabulary.piece(token, special=prepared.special) for token in tokens)
        assert parse(prepared.parser, by_byte(seen.decode())) == ("2 < 3", "bb", [])


def test_reasoning_then_two_calls_stream_as_they_parse_whole(chat_for):
    chat, vocabulary = chat_for(QWEN)
    call = '<tool_call>\n{"name": "agent", "arguments": {"id": "%s"}}\n</tool_call>'
    text = f"<think>\n2 < 3\n</think>\n\n{call % '007'}\n{call % 'Q'}"
    expected = ("2 < 3", "", [("agent", {"id": "007"}), ("agent", {"id": "Q"})])
    for pieces in [by_byte(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        assert parse(chat.prepare("Hi", tools=[AGENT]).parser, pieces) == expected
    assert accepts(chat.prepare("Hi", tools=[AGENT]).constraint, vocabulary, text)


def test_a_call_that_is_only_thought_of_is_not_made(chat_for):
    chat, vocabulary = chat_for(QWEN)
    prepared = chat.prepare("Hi", tools=[AGENT])
    text = "<think>Use <tool_call> now?</think>No."
    assert accepts(prepared.constraint, vocabulary, text)
    assert parse(prepared.parser, by_byte(text)) == ("Use <tool_call> now?", "No.", [])


@pytest.mark.parametrize("budget", [0, 3])
def test_the_end_of_the_reasoning_is_forced_when_the_budget_is_spent(opened, budget):
    constraint = opened.prepare("Hi", reasoning_budget=budget).constraint
    for _ in range(budget):
        assert constraint.forced() == []
        constraint.advance(ord("a"))
    assert constraint.forced() == list(b"</think>")
    assert not constraint.allows(ord("a"))


def test_the_budget_never_cuts_a_character(opened, byte_vocabulary):
    constraint = opened.prepare("Hi", reasoning_budget=1).constraint
    assert accepts(constraint, byte_vocabulary(), "🦩</think>ok")


@pytest.mark.parametrize("budget", [-1, 1.5, True, "3"])
def test_a_bad_budget_is_refused(opened, budget):
    with pytest.raises(InputError, match="reasoning_budget"):
        opened.prepare("Hi", reasoning_budget=budget)


@pytest.mark.parametrize("name", STYLES)
def test_with_reasoning_tools_and_a_schema_a_reply_is_a_call_or_a_valid_answer(chat_for, name):
    chat, vocabulary = chat_for(name)
    kinds = set()
    for seed in range(16):
        prepared = chat.prepare("Hi", tools=[AGENT], answer=NUMBER, reasoning_budget=4)
        if (text := random_reply(prepared, vocabulary, random.Random(seed))) is not None:
            _, said, calls = parse(prepared.parser, by_byte(text))
            assert not said if calls else NUMBER.value(said)["n"] in (1, 2), text
            kinds.add(bool(calls))
    assert kinds == {True, False}


def test_a_plain_schema_is_enforced_by_its_own_state_with_forced_tokens(byte_vocabulary):
    constraint = ChatFormat(byte_vocabulary(), None).prepare("Hi", answer=NUMBER).constraint
    assert isinstance(constraint, GrammarState)
    assert bytes(constraint.forced()).startswith(b'{"n":')


def test_forced_tokens_resume_after_the_reasoning(opened):
    constraint = opened.prepare("Hi", answer=NUMBER).constraint
    for token in b"a</think>\n\n":
        constraint.advance(token)
    assert bytes(constraint.forced()).startswith(b'{"n":')


def test_thinking_can_be_switched_off_in_the_template(chat_for):
    chat, vocabulary = chat_for(QWEN)
    prepared = chat.prepare("Hi", template_options={"enable_thinking": False}, answer=NUMBER)
    assert spelled(vocabulary, prepared.tokens).endswith("<think>\n\n</think>\n\n")
    assert isinstance(prepared.constraint, GrammarState)


@pytest.mark.parametrize(
    ("begun", "ending", "reply", "expected"),
    [
        ("The sky is ", "</think>\n\nThe sky is ", "blue", ("", "blue", [])),
        ("<think>Hm,", "assistant\n<think>Hm,", "a</think>b", ("a", "b", [])),
        ("", "<|im_start|>assistant\n", "<think>a</think>b", ("a", "b", [])),
    ],
)
def test_a_started_message_is_continued(chat_for, begun, ending, reply, expected):
    chat, vocabulary = chat_for(QWEN)
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
    prepared = chat.prepare(history, continue_final=True)
    assert spelled(vocabulary, prepared.tokens).endswith(ending)
    assert parse(prepared.parser, by_byte(reply)) == expected


def test_only_an_assistant_message_can_be_continued(opened):
    with pytest.raises(InputError, match="ends in an assistant message"):
        opened.prepare("Hi", continue_final=True)


def test_an_answer_after_reasoning_gets_the_tokenizers_own_joined_tokens(real_vocabulary):
    vocabulary = real_vocabulary("qwen2")
    text = {"type": "string"}
    pair = Grammar.json_schema({"properties": {"a": text, "b": text}, "required": ["a", "b"]})
    constraint = ChatFormat(vocabulary, OPENED).prepare("Hi", answer=pair).constraint
    for part in ("a</think>", '{"a":"x'):
        for token in vocabulary.tokenize(part):
            constraint.advance(token)
    (picked,), (joined,) = vocabulary.tokenize('",'), vocabulary.tokenize('","')
    assert constraint.joined(picked) == joined
