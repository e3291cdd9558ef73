"""A model's recommended sampling: from its files, to `inspect`, to a request."""

import json

import pytest
from click.testing import CliRunner

import llamaloom as ll
from llamaloom.cli import inspect, run
from llamaloom.models.recommendations import recommended_sampling, sampling_metadata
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


def test_it_applies_only_on_request_and_under_the_keywords_given(folder):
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
