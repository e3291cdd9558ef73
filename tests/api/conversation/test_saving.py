from __future__ import annotations

import asyncio
import json
from pathlib import Path

import pytest

import llamaloom as ll
from tests.api.conversation.scripts import LETTERS, contents
from tests.support.tiny_models import KINDS

SAMPLE = Path(__file__).with_name("version-1.json")
OPTIONS = {"context_size": 2048, "threads": 1, "speculate": False}
SHORT = {"max_tokens": 8, **LETTERS}


def computed(result):
    return result.usage.prompt_tokens - result.usage.cached_tokens


def test_version_one_loads_and_is_saved_as_the_same_json(llm, tmp_path):
    talk = llm.conversation("Replaced")
    talk.load(SAMPLE)
    assert contents(talk) == ["Rules", "Tromsø?", "Cold."]
    talk.save(tmp_path / "talk.json")
    assert json.loads((tmp_path / "talk.json").read_bytes()) == json.loads(SAMPLE.read_bytes())


@pytest.mark.parametrize("kind", KINDS)
def test_twenty_turns_a_regeneration_and_a_restart_compute_only_new_tokens(
    model_file, tmp_path, kind
):
    with ll.LLM(model_file(kind), **OPTIONS) as llm:
        talk = llm.conversation(system="Rules", **SHORT)
        for turn in range(20):
            last = talk.send(f"Turn {turn}")
        again = talk.regenerate()
        assert (again.text, computed(again)) == (last.text, 1)
        talk.save(tmp_path / "talk", state=True)
        expected = talk.send("Next")
    for step in ("send", "regenerate"):
        with ll.LLM(model_file(kind), **OPTIONS) as llm:
            talk = llm.conversation(**SHORT)
            talk.load(tmp_path / "talk")
            result = talk.send("Next") if step == "send" else talk.regenerate()
            assert result.text == (expected if step == "send" else last).text
            new = len("Next..assistant..") if step == "send" else 1
            assert result.usage.prompt_tokens > 600
            assert llm.stats().computed_tokens <= new + 8


def test_saving_state_computes_a_history_that_the_model_has_not_seen(model_file, tmp_path):
    async def main():
        async with ll.AsyncLLM(model_file(), **OPTIONS) as llm:
            await llm.conversation(system="Long rules. " * 50).save(tmp_path / "talk", state=True)
            await llm.clear_cache()
            talk = llm.conversation(**SHORT)
            await talk.load(tmp_path / "talk")
            return await talk.send("Hi")

    assert computed(asyncio.run(main())) == len("Hi...assistant.")


def test_state_that_does_not_fit_is_refused_and_the_messages_can_still_be_had(
    llm, model_file, tmp_path
):
    path = tmp_path / "talk"
    with ll.LLM(model_file(seed=1), **OPTIONS) as other:
        other.conversation("Saved").save(path, state=True)
    talk = llm.conversation("Mine")
    with pytest.raises(ll.StateError, match=r"other weights.*state=False"):
        talk.load(path)
    assert contents(talk) == ["Mine"]
    talk.load(path, state=False)
    assert contents(talk) == ["Saved"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a saved conversation"),
        (lambda data: data[:40], "not a saved conversation"),
        (lambda data: b"[]", "not a saved conversation"),
        (lambda data: data.replace(b'"version": 1', b'"version": 3'), "format version 3"),
        (lambda data: data.replace(b'"user"', b'"robot"'), r"damaged: messages\[0\]"),
        (lambda data: data[:-100], "cut short"),
    ],
)
def test_a_damaged_file_changes_nothing(llm, tmp_path, change, message):
    path = tmp_path / "talk"
    llm.conversation("Saved").save(path, state=True)
    path.write_bytes(change(path.read_bytes()))
    talk = llm.conversation("Mine")
    with pytest.raises(ll.StateError, match=message):
        talk.load(path)
    assert contents(talk) == ["Mine"]


def test_a_save_that_fails_leaves_the_earlier_file(llm, tmp_path):
    path, talk = tmp_path / "talk", llm.conversation("Hi")
    talk.save(path)
    before = path.read_bytes()
    talk.messages[0]["extra"] = object()
    with pytest.raises(ll.InputError, match="cannot be written as JSON"):
        talk.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_path_that_cannot_be_used_is_named(llm, tmp_path):
    with pytest.raises(ll.StateError, match="missing cannot be read"):
        llm.conversation().load(tmp_path / "missing")
    with pytest.raises(ll.StateError, match="cannot be written"):
        llm.conversation().save(tmp_path)
