"""A model's recommended sampling: from its files, to `inspect`, to a request."""

import json
import re

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

import llamaloom as ll
from llamaloom.cli.commands import chat, inspect, run
from llamaloom.models.recommendations import recommended_sampling, sampling_metadata
from llamaloom.server import create_app
from tests.models.checkpoints import edit_json

GIVEN = {"do_sample": True, "temperature": 1.7, "top_k": 20, "repetition_penalty": 1.05}
KEYWORDS = {"temperature": 1.7, "top_k": 20, "top_p": 1.0, "repeat_penalty": 1.05}


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (GIVEN, KEYWORDS),
        ({"eos_token_id": 1}, {}),
        ({"do_sample": False, "temperature": 0.7, "top_k": 5}, {"temperature": 0}),
        ({"top_p": 0.9, "top_k": "many"}, {"temperature": 1, "top_p": 0.9}),
        ({"temperature": float("nan"), "top_p": 7, "top_k": True}, {}),
    ],
)
def test_generation_config_becomes_keywords(generation, expected):
    assert recommended_sampling(sampling_metadata(generation)) == expected


def test_inspect_shows_it(folder):
    edit_json(folder / "generation_config.json", **GIVEN)
    shown = CliRunner().invoke(inspect.command, [str(folder)]).stdout
    assert "temperature=1.7, top_k=20, top_p=1.0, repeat_penalty=1.05" in shown
    record = json.loads(CliRunner().invoke(inspect.command, [str(folder), "--json"]).stdout)
    assert record["recommended_sampling"] == KEYWORDS


def test_the_library_applies_it_only_on_request_and_under_the_keywords_given(folder):
    edit_json(folder / "generation_config.json", **GIVEN)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    with ll.LLM(folder, threads=1) as llm:

        def text(**keywords):
            return llm.chat("The loom", max_tokens=24, seed=3, **keywords).text

        recommended = text(recommended_sampling=True)
        assert text() == text(temperature=0) != recommended == text(**KEYWORDS)
        assert text(recommended_sampling=True, top_k=2) == text(**KEYWORDS | {"top_k": 2})
    flags = ["--recommended-sampling", "--seed=3", "--max-tokens=24", "--threads=1"]
    printed = CliRunner().invoke(run.command, ["-m", str(folder), *flags, "The loom"]).stdout
    assert printed.split() == recommended.split()


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95}),
        ({"temperature": 1.7}, {"temperature": 1.7, "top_k": 40, "top_p": 0.95}),
        (GIVEN, KEYWORDS),
    ],
)
def test_run_chat_and_the_server_fill_in_what_is_left_out(folder, generation, expected):
    edit_json(folder / "generation_config.json", **generation)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    asked = {"seed": 3, "max_tokens": 24}
    with ll.LLM(folder, threads=1) as llm:

        def words(**keywords):
            return _letters(llm.chat("The loom", **asked, **keywords).text)

        sampled, served = words(**expected), words(**expected, penalty_window="output")
        narrow = words(**expected | {"top_k": 2}, penalty_window="output")
        held = words(regex="[a-z ]{12}")
        assert words() != sampled and narrow != served

    def printed(command, *flags, **stdin):
        shared = ["-m", str(folder), "--seed=3", "--max-tokens=24", "--threads=1"]
        return _letters(CliRunner().invoke(command, [*shared, *flags], **stdin).stdout)

    assert printed(run.command, "The loom") == printed(chat.command, input="The loom") == sampled
    assert printed(run.command, "The loom", "--regex=[a-z ]{12}") == held

    messages = [{"role": "user", "content": "The loom"}]
    with TestClient(create_app(ll.AsyncLLM(folder, threads=1))) as http:

        def post(route, **fields):
            return http.post(f"/v1/{route}", json=asked | fields).json()

        for fields, right in (({"temperature": None}, served), ({"top_k": 2}, narrow)):
            (choice,) = post("chat/completions", messages=messages, **fields)["choices"]
            assert _letters(choice["message"]["content"]) == right
        assert _letters(post("messages", messages=messages)["content"][0]["text"]) == served
        response = post("responses", input=messages)
        assert _letters(response["output"][0]["content"][0]["text"]) == served
        assert response["temperature"] == expected["temperature"]
        assert (
            post("completions", prompt="The")["choices"]
            == post("completions", prompt="The", **expected)["choices"]
        )


def _letters(text):
    """`chat` replaces control characters, and the commands end a line."""
    return re.sub("[^a-zA-Z]", "", text)
