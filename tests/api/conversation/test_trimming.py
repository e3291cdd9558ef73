from __future__ import annotations

import pytest

import llamaloom as ll
from tests.api.conversation.scripts import LETTERS, call, contents, roles, saying


@pytest.fixture(scope="module")
def small(model_file):
    with ll.LLM(model_file(), context_size=1024, sequences=1, threads=1) as llm:
        yield llm


def test_old_turns_go_in_few_large_steps_and_none_is_lost(small):
    talk = small.conversation(system="Rules", max_tokens=8, **LETTERS)
    questions = [f"Question {turn:02}" for turn in range(60)]
    shifts = []
    for turn, question in enumerate(questions):
        stream = talk.stream(question)
        found = [event for event in stream if isinstance(event, ll.ShiftEvent)]
        usage = stream.result.usage
        assert usage.shifted_tokens == sum(event.tokens for event in found)
        assert found or not turn or usage.prompt_tokens - usage.cached_tokens < 40
        assert roles(talk).startswith("su")
        shifts += found
    # A turn is 40 tokens, so 25 fit, and each step frees half of the context.
    assert len(shifts) == 3
    assert [event.tokens for event in shifts] == [20 * event.messages for event in shifts]
    assert sum(event.messages for event in shifts) == len(talk.dropped)
    everything = talk.dropped + talk.messages
    assert [one["content"] for one in everything if one["role"] == "user"] == questions


def test_a_long_tool_loop_drops_whole_rounds(llm):
    pages = iter("abcd")

    def read():
        return next(pages) * 600

    talk = llm.conversation(tools=[read], **saying(*[call("read")] * 4, "Done"))
    assert talk.send("Go").usage.shifted_tokens > 1200
    assert roles(talk) == "uatata"
    assert [one["role"] for one in talk.dropped] == ["assistant", "tool"] * 2


@pytest.mark.parametrize("is_async", [False, True])
def test_the_strategy_can_be_replaced(small, is_async):
    def summarize(messages, count, limit):
        assert count(messages) > limit == 1024 - 2
        return [{"role": "system", "content": "Summary"}, messages[-1]]

    async def later(*arguments):
        return summarize(*arguments)

    talk = small.conversation(trim=later if is_async else summarize, max_tokens=2, **LETTERS)
    talk.send("a" * 600)
    talk.send("b" * 600)
    assert contents(talk)[:2] == ["Summary", "b" * 600]
    assert len(talk.dropped) == 2


@pytest.mark.parametrize("options", [{"system": "s" * 2000}, {"trim": False}])
def test_what_cannot_be_dropped_raises_with_both_counts(small, options):
    history = [{"role": role, "content": "x" * 600} for role in ("user", "assistant")]
    talk = small.conversation(history, **options)
    with pytest.raises(ll.ContextOverflowError, match=r"\d,\d{3} tokens.*1,024"):
        talk.send("Hi")
    assert talk.messages[-2:] == history


def test_room_is_made_for_the_reply_before_the_prompt_itself_overflows(small):
    history = [{"role": role, "content": "x" * 480} for role in ("user", "assistant")]
    result = small.conversation(history).send("Hi", max_tokens=40, **LETTERS)
    assert (len(result.tokens), result.usage.shifted_tokens) == (40, 981)


def test_a_long_system_message_still_leaves_room_to_remember(small):
    talk = small.conversation(system="s" * 800, **saying("One", "Two"))
    talk.send("Hi")
    talk.send("Again")
    assert roles(talk) == "suaua"
