from __future__ import annotations

import functools
import os
import random
import re
import sys
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from llamaloom.chat.messages import parse_messages
from llamaloom.chat.templates.detect import Dialect
from llamaloom.chat.templates.prompt import render_prompt
from llamaloom.chat.templates.render import CHATML
from llamaloom.chat.tools.definitions import as_tools
from llamaloom.chat.tools.syntax import NAME
from tests.chat.replies import accepts, by_byte, parse, random_reply, spelled, template_source
from tests.support.chats import ChatFormat

TEMPLATES = {
    "generic": None,
    "hermes": "Qwen-Qwen3-0.6B",
    "qwen-xml": "Qwen3-Coder",
    "seed": "ByteDance-Seed-OSS",
    "llama-3": "meta-llama-Llama-3.1-8B-Instruct",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral-3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "mistral-nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "gemma-4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "glm-4.6": "GLM-4.6",
    "glm-4.7": "GLM-4.7-Flash",
    "nemotron": "NVIDIA-Nemotron-Nano-v2",
    "minimax-m2": "MiniMax-M2",
    "minimax-m3": "MiniMax-M3",
    "deepseek": "deepseek-ai-DeepSeek-V4",
    "kimi-k2": "Kimi-K2-Thinking",
    "kimi-k3": "Kimi-K3",
    "cohere": "Cohere2MoE",
    "lfm2": "LFM2.5-8B-A1B",
    "lfm2-unshown": "LFM2-8B-A1B",
    "minicpm": "openbmb-MiniCPM5-1B",
    "muse": "muse-spark",
    "inkling": "thinkingmachines-Inkling",
    "functionary": "meetkai-functionary-medium-v3.2",
}
"""One template for each notation and each way of framing a call."""
EVERY = list(TEMPLATES)
ROUNDS = int(os.environ.get("LLAMALOOM_FUZZ_ROUNDS", "8"))


class Place(BaseModel):
    city: str
    floors: list[int]


def book(agent: str, days: int, place: Place, sure: bool, unit: Literal["c", "f"] = "c"):
    """Book a trip."""


def book_now():
    """Book at once."""


class Tree(BaseModel):
    children: Annotated[list[Tree], Field(max_length=2)]


def strict(
    code: Annotated[str, Field(pattern=r"^[a-c]{2}/\d$")],
    count: Annotated[int, Field(ge=3, le=12)],
    pair: tuple[bool, Literal["x", 7]],
    note: Annotated[str, Field(min_length=1, max_length=3)] | None = None,
    tree: Tree | None = None,
):
    """Every argument is narrow."""


TOOLS = [book, book_now]
TRIP = {
    "agent": "007",
    "days": -3,
    "place": {"city": 'Tromsø 🦩 "x" \\ {a:b}, <c>\n', "floors": [1, 20]},
    "sure": True,
    "unit": "f",
}


@functools.cache
def dialect_of(vocabulary, name):
    return Dialect(vocabulary, template_source(name) or CHATML)


def rendered_calls(vocabulary, name, calls):
    """What the template writes for `calls`, from the first trigger to the end of the last call."""
    dialect = dialect_of(vocabulary, name)
    asked = [{"function": {"name": tool, "arguments": arguments}} for tool, arguments in calls]
    history = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "tool_calls": asked}]
    definitions = [tool.definition() for tool in as_tools(TOOLS).values()]
    messages = parse_messages(history, None)
    text = render_prompt(dialect, messages, definitions, {}, add_generation_prompt=False)
    # DeepSeek's template leaves a blank line where there are no arguments.
    text = text.rpartition("QUESTION")[2].replace('">\n\n</', '">\n</')
    # Command R+'s goes on with instructions.
    text = text.partition("<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>")[0]
    syntax = dialect.family.syntaxes[0]
    last = re.split(r"\ue001", syntax.after_arguments + syntax.close)[-1].strip() or "}"
    return text[
        text.index(syntax.trigger.replace(NAME, calls[0][0])) : text.rindex(last) + len(last)
    ]


def closing(prepared, vocabulary):
    """What ends the reasoning that the prompt opened, if it did."""
    shape = prepared.parser._shape
    return shape.style.close if shape.start == "reasoning" else ""


@pytest.mark.parametrize("kind", ["control_tokens", "user_tokens", None])
@pytest.mark.parametrize("family", EVERY)
def test_a_rendered_call_is_allowed_and_read_back_however_it_is_split(chat_for, family, kind):
    chat, vocabulary = chat_for(TEMPLATES[family], kind)
    calls = [("book", TRIP), ("book_now", {})]
    if family in ("llama-3", "gpt-oss"):
        calls.pop()
    prepared = chat.prepare("Hi", tools=TOOLS, parallel_tool_calls=True)
    text = closing(prepared, vocabulary) + rendered_calls(vocabulary, TEMPLATES[family], calls)
    assert parse(prepared.parser, by_byte(text)) == ("", "", calls)
    assert parse(chat.prepare("Hi", tools=TOOLS).parser, [text]) == ("", "", calls)
    assert accepts(prepared.constraint, vocabulary, text)
    required = chat.prepare("Hi", tools=TOOLS, tool_choice="required", parallel_tool_calls=True)
    assert accepts(required.constraint, vocabulary, text)
    assert required.tokens == prepared.tokens


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "qwen2"),
        ("Qwen3.5-4B", "qwen35"),
        ("google-gemma-4-31B-it", "gemma-4"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"),
    ],
)
def test_a_rendered_call_is_allowed_in_the_models_own_tokens(real_vocabulary, name, tokens):
    vocabulary = real_vocabulary(tokens)
    chat = ChatFormat(vocabulary, template_source(name))
    prepared = chat.prepare("Hi", tools=TOOLS)
    text = closing(prepared, vocabulary) + rendered_calls(vocabulary, name, [("book", TRIP)])
    for token in vocabulary.tokenize(text, parse_special=True):
        mask = prepared.constraint.mask()
        assert mask is None or mask[token], vocabulary.piece(token, special=True)
        prepared.constraint.advance(token)
    assert prepared.constraint.allows(vocabulary.eos)


@pytest.mark.parametrize("family", EVERY)
def test_a_call_that_has_begun_cannot_go_wrong(chat_for, family):
    chat, vocabulary = chat_for(TEMPLATES[family])
    wrong = [("book", {**TRIP, "days": "many"}), ("book", {"agent": "x"})]
    # Functionary has no marker, so what does not start with a tool's name is text.
    for call in wrong + [("bake", {})] * (family != "functionary"):
        prepared = chat.prepare("Hi", tools=TOOLS)
        text = closing(prepared, vocabulary) + rendered_calls(vocabulary, TEMPLATES[family], [call])
        assert not accepts(prepared.constraint, vocabulary, text)


@pytest.mark.parametrize(
    ("family", "kind"),
    [(family, "control_tokens") for family in EVERY]
    + [(family, None) for family in ("hermes", "qwen-xml", "gemma-4", "gpt-oss", "lfm2")],
)
def test_whatever_the_constraint_allows_is_a_valid_call(chat_for, family, kind):
    chat, vocabulary = chat_for(TEMPLATES[family], kind)
    schema = as_tools([strict])["strict"].parameters
    ended = 0
    for seed in range(ROUNDS):
        options = {"tool_choice": "required", "parallel_tool_calls": seed % 2 == 0}
        prepared = chat.prepare("Hi", tools=[strict], reasoning_budget=3, **options)
        text = random_reply(prepared, vocabulary, random.Random(seed))
        if text is not None:
            ended += 1
            _, said, calls = parse(prepared.parser, by_byte(text))
            assert calls and not said and not prepared.parser.incomplete, text
            for _, arguments in calls:
                jsonschema.validate(arguments, schema)
    assert ended >= ROUNDS // 4


@pytest.mark.parametrize("family", EVERY)
def test_damaged_replies_parse_alike_however_they_are_split(chat_for, family):
    chat, vocabulary = chat_for(TEMPLATES[family])
    whole = rendered_calls(vocabulary, TEMPLATES[family], [("book", TRIP)])
    scraps = ["<think>", "</think>", " \n", "<", '"', "\\", "}", whole, whole[:14], "text"]
    generator = random.Random(family)
    for _ in range(ROUNDS * 2):
        text = whole
        for _ in range(generator.randrange(4)):
            at = generator.choice([0, len(text), generator.randint(0, len(text))])
            text = text[:at] + generator.choice(scraps) + text[at + generator.choice([0, 1, 999]) :]
        one, other = (chat.prepare("Hi", tools=TOOLS).parser for _ in range(2))
        assert parse(one, [text]) == parse(other, by_byte(text)), text
        assert one.incomplete == other.incomplete


@pytest.mark.parametrize("family", EVERY)
def test_a_call_that_is_cut_off_is_reported_and_not_returned(chat_for, family):
    chat, vocabulary = chat_for(TEMPLATES[family])
    prepared = chat.prepare("Hi", tools=TOOLS)
    text = rendered_calls(vocabulary, TEMPLATES[family], [("book", TRIP)])
    text = closing(prepared, vocabulary) + text[: text.index("Tromsø")]
    assert parse(prepared.parser, [text]) == ("", "", [])
    assert prepared.parser.incomplete


@pytest.mark.parametrize("family", EVERY)
def test_history_with_two_calls_shows_both_results(chat_for, family):
    chat, vocabulary = chat_for(TEMPLATES[family])
    calls = [{"id": f"call_{n}", "function": {"name": "book_now", "arguments": "{}"}} for n in "ab"]
    history = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_a", "content": "FIRST"},
        {"role": "tool", "tool_call_id": "call_b", "content": "SECOND"},
    ]
    text = spelled(vocabulary, chat.prepare(history, tools=TOOLS).tokens)
    assert (text.count("FIRST"), text.count("SECOND")) == (1, 1)
    assert text.rpartition("Go")[2].count("book_now") >= 2


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "gemma-4"])
def test_a_number_too_large_for_a_float_is_still_a_valid_argument(chat_for, family):
    chat, vocabulary = chat_for(TEMPLATES[family])
    tool = {"name": "scale", "parameters": {"properties": {"by": {"type": "number"}}}}
    text = rendered_calls(vocabulary, TEMPLATES[family], [("scale", {"by": 1.5})])
    parser = chat.prepare("Hi", tools=[tool]).parser
    calls = parse(parser, by_byte(text.replace("1.5", "7E924")))[2]
    assert calls == [("scale", {"by": sys.float_info.max})]


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("openai-gpt-oss-120b", {"enum": [1, 2], "default": 1}),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", {"type": ["string", "null"]}),
    ],
)
def test_a_schema_that_the_template_trips_over_is_shown_in_a_simpler_form(chat_for, name, schema):
    chat, vocabulary = chat_for(name)
    tool = {"name": "pick", "parameters": {"properties": {"which_one": schema}}}
    assert "which_one" in spelled(vocabulary, chat.prepare("Hi", tools=[tool]).tokens)
