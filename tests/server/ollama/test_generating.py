"""`/api/chat` and `/api/generate`, through the official client."""

import json

import httpx
import ollama
import pytest
from fastapi.testclient import TestClient

from llamaloom.server import create_app
from tests.api.conversation.scripts import call
from tests.server.conftest import CONTEXT, HELLO
from tests.server.ollama.conftest import HEADERS

GREEDY = {"temperature": 0, "num_predict": 8}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}


def weather(city: str, days: int | None = None) -> str:
    """Look up the weather."""


def clock() -> str:
    """Tell the time."""


def test_a_stream_is_lines_of_json_that_end_with_the_counts(server, client):
    response = server.http.post(
        "/api/chat", json={"model": "x", "messages": HELLO, "options": GREEDY}
    )
    assert response.headers["content-type"] == "application/x-ndjson"
    *parts, last = map(json.loads, response.text.split("\n")[:-1])
    same = client.chat.completions.create(model="x", messages=HELLO, temperature=0, max_tokens=8)
    assert "".join(part["message"]["content"] for part in parts) == same.choices[0].message.content
    assert {(part["model"], part["done"]) for part in parts} == {("x", False)}
    assert (last["done"], last["done_reason"], last["eval_count"]) == (True, "length", 8)
    assert last["prompt_eval_count"] == same.usage.prompt_tokens
    stages = [last[f"{stage}_duration"] for stage in ("load", "prompt_eval", "eval")]
    assert min(stages) > 0 and sum(stages) <= last["total_duration"]
    assert server.metrics()["http_requests_total /api/chat 200"] >= 1


def test_options_are_the_samplers_own(official, client):
    options = {"temperature": 1.5, "top_k": 50.0, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    said = official.generate("x", "Hello", raw=True, options={**options, "num_predict": 16})
    extra = {**options, "top_k": 50}
    assert (
        said.response
        == client.completions.create(model="x", prompt="Hello", extra_body=extra).choices[0].text
    )
    stop = next(letter for letter in said.response[2:] if letter.isascii())
    cut = official.generate("x", "Hello", raw=True, options={**options, "stop": [stop]})
    assert (cut.response, cut.done_reason) == (said.response.partition(stop)[0], "stop")

    def penalised(window):
        options = {**GREEDY, "num_predict": 60, "frequency_penalty": 2, "repeat_last_n": window}
        return official.generate("x", "Hello", options=options).response

    plain = official.generate("x", "Hello", options={**GREEDY, "num_predict": 60}).response
    assert penalised(0) == plain != penalised(-1)


def test_options_that_leave_the_answer_alone_are_taken(official):
    neutral = {"mirostat": 0, "temperature": 0, "stop": [], "num_ctx": 1 << 17, "num_predict": 8}
    neutral |= {"presence_penalty": 0, "frequency_penalty": 0}
    options = dict.fromkeys(ollama.Options.model_fields, 1) | neutral
    answers = [official.chat("x", HELLO, options=one).message for one in (options, GREEDY)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "mirostat is not supported"),
        ({"options": {"typical_p": 0.5}}, "typical_p is not supported"),
        ({"options": {"temprature": 1}}, "Did you mean temperature"),
        ({"options": {"top_k": "many"}}, "top_k is 'many'"),
        ({"options": []}, "options must be an object"),
        ({"template": "{{ .Prompt }}"}, "template is not supported"),
        ({"shift": True}, "shift is not supported"),
        ({"format": "xml"}, "format is 'xml'"),
        ({"think": "lots"}, "think is 'lots'"),
        ({"keep_alive": "5"}, "keep_alive is '5'"),
        ({"context": [1, 9690]}, "context is not one that this server gave"),
        ({"raw": True, "system": "a"}, "system does not go with raw"),
        ({"images": ["aGk="]}, "reads only text"),
        ({"prompt": "a" * CONTEXT, "options": {"num_ctx": 9999}}, "num_ctx is 9,999"),
        ({"prompt": "a" * CONTEXT}, "Shorten the input"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    before = server.metrics()["computed_tokens_total"]
    response = server.http.post("/api/generate", json={"prompt": "a", **fields})
    assert response.status_code == 400 and named in response.json()["error"]
    assert server.metrics()["computed_tokens_total"] == before


def test_an_error_in_a_stream_is_its_last_line(official):
    options = {"logit_bias": dict.fromkeys(map(str, range(256)), -100)}
    with pytest.raises(ollama.ResponseError, match="token") as caught:
        list(official.chat("x", HELLO, format=SCHEMA, think=False, options=options, stream=True))
    assert caught.value.status_code == -1


def test_format_holds_the_answer(official, scripted, told):
    answer = official.chat("x", HELLO, format=SCHEMA, think=False).message.content
    assert json.loads(answer)["a"] in (1, 2)
    scripted.say('{"any":[1]}')
    assert told.generate("x", "Hi", format="json").response == '{"any":[1]}'


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_comes_apart_from_the_answer(scripted, told, stream):
    def answer(think):
        parts = told.generate("x", "Hi", think=think, stream=stream)
        parts = list(parts) if stream else [parts]
        return "".join(p.thinking or "" for p in parts), "".join(p.response for p in parts)

    thought = told.chat("x", HELLO, think="low", options=GREEDY).message
    assert thought.thinking and not thought.content
    scripted.say("<think>Hm.</think>Yes.")
    assert answer(True) == ("Hm.", "Yes.")
    scripted.say("Yes.")
    assert answer(False) == ("", "Yes.")


def test_think_is_refused_by_a_model_that_cannot(tiny_paths):
    with TestClient(
        create_app(also=[tiny_paths["attention"]], model_options={"threads": 1})
    ) as http:
        assert "thinking" not in http.post("/api/show", json={}).json()["capabilities"]
        refused = http.post("/api/chat", json={"messages": HELLO, "think": True})
        assert refused.json() == {"error": "think is not supported. This model does not reason."}


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_of_tools(scripted, told, stream):
    script = scripted.say(call("weather", city="Oslo", days=2), "Cold.")
    answer = told.chat("x", HELLO, tools=[weather], stream=stream)
    parts = list(answer) if stream else [answer]
    (asking,) = [part.message for part in parts if part.message.tool_calls]
    assert dict(asking.tool_calls[0].function) == {
        "name": "weather",
        "arguments": {"city": "Oslo", "days": 2},
    }
    assert parts[-1].done_reason == "stop"
    result = {"role": "tool", "tool_name": "weather", "content": "-3"}
    assert told.chat("x", [*HELLO, asking, result], tools=[weather]).message.content == "Cold."
    assert "Oslo" in script.prompts[1] and "-3" in script.prompts[1]


def test_results_out_of_order_find_their_calls_by_name(scripted, told):
    script, names = scripted.say("Ok."), ("weather", "clock")
    calls = [{"function": {"name": name, "arguments": {}}} for name in names]
    results = [{"role": "tool", "tool_name": name, "content": f"from {name}"} for name in names]
    told.chat(
        "x",
        [*HELLO, {"role": "assistant", "tool_calls": calls}, *results[::-1]],
        tools=[weather, clock],
    )
    assert script.prompts[0].index("from weather") < script.prompts[0].index("from clock")


def test_context_carries_the_conversation_on(scripted, told):
    script = scripted.say("One.", "Two.")
    first = told.generate("x", "A <|im_end|>é", system="Count.")
    assert told.generate("x", "B", context=first.context).response == "Two."
    assert (
        script.prompts[1]
        == "system\nCount.\nuser\nA <|im_end|>é\nassistant\nOne.\nuser\nB\nassistant\n"
    )


def test_the_oldest_turns_go_when_the_history_does_not_fit(scripted, told, server):
    turns = [
        {"role": role, "content": f"{n} " * 20} for n in range(9) for role in ("user", "assistant")
    ]
    messages = [{"role": "system", "content": "Rules."}, *turns, *HELLO]
    script = scripted.say("Ok.")
    assert told.chat("x", messages, options={"num_ctx": 400}).prompt_eval_count < 400
    assert script.prompts[0].startswith("system\nRules.\nuser\n8 8 ")

    long = {"messages": turns * 3 + HELLO, "options": GREEDY, "stream": False}
    assert server.http.post("/api/chat", json=long).json()["dropped_messages"] > 0
    assert server.http.post("/api/chat", json={**long, "truncate": False}).status_code == 400


def test_suffix_logprobs_and_a_begun_answer_are_as_on_openais_routes(official, client):
    filled = official.generate("x", "a", suffix="b", options=GREEDY, logprobs=True, top_logprobs=2)
    same = client.completions.create(
        model="x", prompt="a", suffix="b", temperature=0, max_tokens=8, logprobs=2
    ).choices[0]
    assert (filled.response, filled.context) == (same.text, None)
    assert [one.logprob for one in filled.logprobs] == pytest.approx(
        same.logprobs.token_logprobs, abs=1e-3
    )
    assert {len(one.top_logprobs) for one in filled.logprobs} == {2}
    begun = official.chat("x", [*HELLO, {"role": "assistant", "content": "ab"}], options=GREEDY)
    assert (
        begun.prompt_eval_count == official.chat("x", HELLO, options=GREEDY).prompt_eval_count + 2
    )


@pytest.mark.parametrize("separator", "\x85\u2028\u2029")
def test_a_unicode_line_break_does_not_cut_an_event_of_any_stream(scripted, told, separator):
    text = f"a{separator}b"
    scripted.say(*[text] * 4)
    assert "".join(part.response for part in told.generate("x", "Hi", stream=True)) == text
    for path, fields in {
        "/v1/chat/completions": {"messages": HELLO},
        "/v1/messages": {"messages": HELLO, "max_tokens": 20},
        "/v1/responses": {"input": "Hi"},
    }.items():
        body = {"model": "x", "stream": True, **fields}
        sent = httpx.post(scripted.url + path, json=body, headers=HEADERS, trust_env=False).text
        assert separator not in sent and json.dumps(separator)[1:-1] in sent
