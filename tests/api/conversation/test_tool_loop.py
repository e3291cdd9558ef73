from __future__ import annotations

import asyncio
import contextvars
import datetime
import json
import threading
from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest

import llamaloom as ll
from llamaloom.chat.tools.definitions import as_tools
from tests.api.conversation.scripts import Script, call, contents, roles, saying
from tests.support.tiny_models import CHATML

REQUEST = contextvars.ContextVar("request", default="none")


def add(a: int, b: int):
    """Add two numbers."""
    return a + b


@dataclass
class Total:
    total: int


def test_a_call_is_run_and_its_result_goes_back_to_the_model(llm):
    script = Script(call("add", a=2, b=3), "Five")
    talk = llm.conversation(tools=[add], logits_processor=script)
    result = talk.send("Sum?")
    assert (result.text, result.finish_reason, result.usage.completion_tokens) == (
        "Five",
        "stop",
        4,
    )
    _, asked, answered, _ = talk.messages
    function = {"name": "add", "arguments": '{"a": 2, "b": 3}'}
    made = {"id": answered["tool_call_id"], "type": "function", "function": function}
    assert asked == {"role": "assistant", "content": None, "tool_calls": [made]}
    assert "user\nadd returned: 5\n" in script.prompts[1]
    assert result.usage.cached_tokens >= len(script.prompts[0]) + len(call("add", a=2, b=3))


def test_a_stream_shows_the_call_then_its_result_then_the_answer(llm):
    talk = llm.conversation(tools=[add], **saying(call("add", a=2, b=3), "5"))
    *deltas, outcome, answer = talk.stream("Sum?")
    assert json.loads("".join(delta.arguments for delta in deltas)) == outcome.call.arguments
    assert (outcome.content, outcome.error, answer) == ("5", None, ll.TextEvent("5"))


@pytest.mark.parametrize("front", ["sync", "async"])
def test_calls_run_at_once_whether_sync_or_async_and_keep_their_order(llm, front):
    everyone = threading.Barrier(3, timeout=30)

    def plain(word: str):
        everyone.wait()
        return word + REQUEST.get()

    async def awaited(word: str):
        await asyncio.to_thread(everyone.wait)
        return word + REQUEST.get()

    calls = [call("plain", word="a"), call("awaited", word="b"), call("plain", word="c")]
    options = {"tools": [plain, awaited], **saying("\n".join(calls), "Done")}

    async def main():
        REQUEST.set("!")
        if front == "sync":
            (talk := llm.conversation(**options)).send("Go")
            return talk
        async with ll.AsyncLLM(llm.model, sequences=1, threads=1) as other:
            await (talk := other.conversation(**options)).send("Go")
            return talk

    assert contents(asyncio.run(main()))[2:] == ["a!", "b!", "c!", "Done"]


def test_a_lone_call_runs_on_the_callers_thread(llm):
    def where():
        return threading.get_ident()

    talk = llm.conversation(tools=[where], **saying(call("where"), "Here"))
    talk.send("Where?")
    assert contents(talk)[2] == str(threading.get_ident())


@pytest.mark.parametrize("count", [1, 2])
def test_an_exception_goes_back_to_the_model(llm, count):
    def divide(by: int):
        return 1 // by

    talk = llm.conversation(tools=[divide])
    events = talk.stream("Go", **saying("\n".join([call("divide", by=0)] * count), "Sorry"))
    errors = [type(event.error) for event in events if isinstance(event, ll.ToolResultEvent)]
    assert errors == [ZeroDivisionError] * count
    assert contents(talk)[2].startswith("ZeroDivisionError: ")
    assert events.result.text == "Sorry"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Total(3), '{"total": 3}'),
        ({"é": datetime.date(2024, 2, 29)}, '{"é": "2024-02-29"}'),
        (np.arange(2), "[0, 1]"),
        (None, "null"),
        ("a\udcffb", "a?b"),
    ],
    ids=range(5),
)
def test_a_result_becomes_text(llm, value, text):
    def get():
        return value

    talk = llm.conversation(tools=[get], **saying(call("get"), "Ok"))
    talk.send("Go")
    assert contents(talk)[2] == text


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_is_not_approved_is_not_run(llm, is_async):
    erased = []

    def erase(name: str):
        erased.append(name)

    def approve(asked):
        return asked.arguments["name"] == "junk"

    async def approve_later(asked):
        return approve(asked)

    talk = llm.conversation(tools=[erase], approve=approve_later if is_async else approve)
    talk.send("Go", **saying(f"{call('erase', name='all')}\n{call('erase', name='junk')}", "Ok"))
    assert erased == ["junk"]
    assert contents(talk)[2] == "The user declined this call."


def test_after_max_rounds_the_model_has_to_answer(llm):
    again = call("add", a=1, b=1)
    talk = llm.conversation(tools=[add], max_rounds=2, **saying(again, again, again))
    result = talk.send("Go")
    assert (roles(talk), result.tool_calls) == ("uatata", ())


def test_a_required_call_binds_the_first_round_only(llm):
    def now():
        return "noon"

    talk = llm.conversation(tools=[now], tool_choice="required", **saying("No call", "Noon"))
    assert talk.send("When?").text == "Noon"
    assert roles(talk) == "uata"


@pytest.mark.parametrize(
    "options",
    [{"tools": [add], "run_tools": False}, {"tools": [as_tools([add])["add"].definition()]}],
)
def test_in_manual_mode_the_calls_are_returned_and_the_results_sent(llm, options):
    talk = llm.conversation(**options, **saying(call("add", a=2, b=3), "Five"))
    result = talk.send("Sum?")
    (asked,) = result.tool_calls
    assert (result.finish_reason, asked.arguments) == ("tool_calls", {"a": 2, "b": 3})
    assert talk.send({"role": "tool", "tool_call_id": asked.id, "content": "5"}).text == "Five"
    assert roles(talk) == "uata"


def test_an_interrupted_call_still_has_a_result_and_the_turn_can_go_on(llm):
    def slow():
        raise KeyboardInterrupt

    talk = llm.conversation(tools=[slow], **saying(call("slow"), "Ok"))
    with pytest.raises(KeyboardInterrupt):
        talk.send("Go")
    assert (roles(talk), contents(talk)[2]) == (
        "uat",
        "The call was interrupted and has no result.",
    )
    assert talk.send().text == "Ok"


def test_reasoning_tools_and_a_schema_work_in_one_send(model_file):
    replies = (f"<think>Add.</think>{call('add', a=2, b=3)}", '<think>Done.</think>{"total":5}')
    with ll.LLM(model_file(template=CHATML + "{# <think> #}"), sequences=1, threads=1) as llm:
        talk = llm.conversation(tools=[add], **saying(*replies))
        result = talk.send("Sum?", schema=ll.Grammar.json_schema(Total, layout="compact"))
    assert (result.reasoning, result.value, roles(talk)) == ("Done.", Total(5), "uata")


def test_the_required_calls_of_a_real_model_validate():
    schema = as_tools([add])["add"].parameters
    with ll.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", context_size=512, threads=1) as llm:
        prompts = ["What is 2 + 3?", "Add 40 and 2.", "Hello!", "Write a poem."]
        options = {"tool_choice": "required", "max_tokens": 80}
        for result in llm.map(prompts, tools=[add], **options):
            assert result.error is None
            (asked,) = result.tool_calls
            jsonschema.validate(asked.arguments, schema)


def test_a_model_that_goes_for_prose_after_its_results_gives_the_typed_answer(llm):
    def look() -> str:
        return "4"

    script = Script(call("look"), '{"n":4}')

    def prefers_prose_and_then_a_call(tokens, logits):
        script(tokens, logits)
        if len(script.prompts) == 2 and tokens[-1] == ord("\n"):
            logits[[ord("I"), ord("<")]] = 3000, 2000

    schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    talk = llm.conversation(tools=[look], schema=schema)
    assert talk.send("N?", logits_processor=prefers_prose_and_then_a_call).value == {"n": 4}
    assert roles(talk) == "uata"


def test_with_a_schema_the_model_may_still_call_again(llm):
    def look() -> str:
        return "4"

    talk = llm.conversation(tools=[look], schema=list[int])
    assert talk.send("N?", **saying(call("look"), call("look"), "[4]")).value == [4]
    assert roles(talk) == "uatata"
