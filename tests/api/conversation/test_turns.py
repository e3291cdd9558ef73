from __future__ import annotations

import asyncio

import pytest

import llamaloom as ll
from tests.api.conversation.scripts import LETTERS, Script, contents, saying
from tests.support.tiny_models import CHATML, KINDS

THINKING = CHATML + "{# <think></think> #}"


def test_the_history_is_plain_messages_and_the_model_sees_edits(llm):
    script = Script("One", "Two")
    talk = llm.conversation(system="Rules", logits_processor=script)
    assert talk.send("Hi").text == "One"
    assert talk.messages == [
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "One"},
    ]
    talk.messages[-1]["content"] = "Edited"
    talk.send("More")
    assert (
        script.prompts[1] == "system\nRules\nuser\nHi\nassistant\nEdited\nuser\nMore\nassistant\n"
    )


def test_a_turn_is_the_chat_of_its_history_and_overrides_the_defaults(llm):
    history = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    talk = llm.conversation(history, max_tokens=3, **LETTERS)
    assert len(talk.send("c").tokens) == 3
    assert len(history) == 2
    expected = llm.chat([*talk.messages, {"role": "user", "content": "d"}], max_tokens=6, **LETTERS)
    assert talk.send("d", max_tokens=6).text == expected.text


def test_regenerating_replaces_the_last_answer(llm):
    talk = llm.conversation()
    with pytest.raises(ll.StateError, match="no user message"):
        talk.regenerate()
    talk.send("Hi", **saying("One"))
    result = talk.regenerate(**saying("Two"))
    assert contents(talk) == ["Hi", "Two"]
    assert result.usage.cached_tokens == result.usage.prompt_tokens - 1


def test_a_fork_goes_its_own_way_and_shares_what_was_computed(llm):
    talk = llm.conversation(max_tokens=4, **LETTERS)
    first = talk.send("Fork here")
    other = talk.fork()
    assert other.send("Left").usage.cached_tokens >= first.usage.prompt_tokens
    other.messages[0]["content"] = "Changed"
    assert contents(talk) == ["Fork here", first.text]


def test_a_stream_that_is_left_keeps_what_was_read_and_frees_the_conversation(llm):
    talk = llm.conversation()
    with talk.stream("Hi", **saying("abcdefgh")) as stream:
        seen = next(stream).text + next(stream).text
        with pytest.raises(ll.StateError, match="middle of a turn"):
            talk.send("Too soon")
    assert contents(talk) == ["Hi", seen] == ["Hi", "ab"]
    assert talk.send("Again", **saying("Yes")).text == "Yes"


@pytest.mark.parametrize(
    ("message", "options", "error"),
    [
        ("Hi", {"temprature": 1}, TypeError),
        ("Hi", {"max_tokens": "many"}, ll.InputError),
        (3, {}, ll.InputError),
        ({"role": "robot", "content": "Hi"}, {}, ll.InputError),
        ("Hi", {"regex": "a{9}", "max_tokens": 2}, ll.IncompleteError),
        ("Hi" * 4000, {}, ll.ContextOverflowError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_turn_that_fails_leaves_the_history_as_it_was(llm, message, options, error):
    talk = llm.conversation()
    talk.send("Before", **saying("Fine"))
    with pytest.raises(error):
        talk.send(message, **options)
    assert (contents(talk), talk.dropped) == (["Before", "Fine"], [])


@pytest.mark.parametrize(
    "options", [{"max_rounds": 0}, {"approve": True}, {"trim": "old"}, {"system": 1}, {"tools": 1}]
)
def test_bad_options_are_refused_at_the_start(llm, options):
    with pytest.raises(ll.InputError, match=next(iter(options))):
        llm.conversation(**options)


def test_an_answer_that_was_cut_off_can_be_continued(llm):
    talk = llm.conversation(**saying("abcdef"))
    assert talk.send("Hi", max_tokens=2).finish_reason == "length"
    assert talk.send(continue_final=True).text == "cdef"
    assert contents(talk) == ["Hi", "abcdef"]


@pytest.mark.parametrize("begun", [None, "<think>2 <"])
def test_reasoning_is_kept_beside_the_answer(model_file, begun):
    with ll.LLM(model_file(template=THINKING), sequences=1, threads=1) as llm:
        talk = llm.conversation("Hi", **saying("<think>2 < 3</think>Yes"))
        talk.messages += [{"role": "assistant", "content": begun}] if begun else []
        events = list(talk.stream(continue_final=bool(begun)))
    assert talk.messages[1:] == [
        {"role": "assistant", "content": "Yes", "reasoning_content": "2 < 3"}
    ]
    assert (type(events[0]), type(events[-1])) == (ll.ReasoningEvent, ll.TextEvent)


@pytest.mark.parametrize("kind", KINDS)
def test_turn_twenty_computes_only_what_is_new(model_file, kind):
    with ll.LLM(model_file(kind), context_size=2048, threads=1, speculate=False) as llm:
        talk = llm.conversation(system="Rules", max_tokens=8, **LETTERS)
        for turn in range(19):
            seen = talk.send(f"Turn {turn}").usage
        before = llm.stats().computed_tokens
        usage = talk.send("The last").usage
        # A reply's last token is sampled but never computed.
        assert usage.cached_tokens == seen.prompt_tokens + 7
        assert llm.stats().computed_tokens - before == usage.prompt_tokens - usage.cached_tokens + 7


def test_an_async_conversation_is_the_same_and_survives_cancellation(llm, model_file):
    expected = llm.conversation(max_tokens=5, **LETTERS).send("Hi").text

    async def main():
        async with ll.AsyncLLM(model_file(), sequences=1, threads=1) as llm:
            talk = llm.conversation(**LETTERS)
            assert (await talk.send("Hi", max_tokens=5)).text == expected
            began = asyncio.Event()

            async def read():
                async with talk.stream("Go on") as stream:
                    async for _ in stream:
                        began.set()

            task = asyncio.create_task(read())
            await began.wait()
            task.cancel()
            await asyncio.wait([task])
            assert len(talk.messages) == 4
            assert (await talk.regenerate(max_tokens=1)).text == talk.messages[3]["content"]

    asyncio.run(main())
