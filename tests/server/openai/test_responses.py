"""`/v1/responses` through OpenAI's client, which here validates all that it gets."""

import json

import openai
import pydantic
import pytest

from llamaloom.server.store import Store
from tests.api.conversation.scripts import call
from tests.server.conftest import KEY

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
THINKING = {"enable_thinking": True}


class Report(pydantic.BaseModel):
    city: str
    degrees: int


@pytest.fixture
def responses(scripted):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{scripted.url}/v1", **options) as client:
        yield client.responses


def test_text_and_instructions(scripted, responses):
    script = scripted.say("Héllo")
    response = responses.create(model="any", input="Hi", instructions="Be brief.")
    assert (response.output_text, response.status, response.model) == (
        "Héllo",
        "completed",
        "scripted",
    )
    assert script.prompts == ["system\nBe brief.\nuser\nHi\nassistant\n"]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (41, 6)


def test_parse_gives_a_pydantic_model(scripted, responses):
    scripted.say('{"city":"Oslo","degrees":4}')
    parsed = responses.parse(model="any", input="Oslo?", text_format=Report).output_parsed
    assert parsed == Report(city="Oslo", degrees=4)


def test_the_events_come_in_order_and_join_to_the_response(scripted, responses):
    scripted.say(f"<think>Hm.</think>Look.\n{call('weather', city='Oslo')}")
    with responses.stream(
        model="any", input="Oslo?", tools=[WEATHER], extra_body=THINKING
    ) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = [event.type.removeprefix("response.") for event in events]
    assert [
        name for name, after in zip(names, [*names[1:], None], strict=True) if name != after
    ] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    thought, message, asked = response.output
    texts = [thought.content[0].text, message.content[0].text, asked.arguments]
    assert texts == ["Hm.", "Look.", '{"city": "Oslo"}']
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert ["".join(e.delta for e in deltas if e.item_id == i.id) for i in response.output] == texts
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert [item.id for item in responses.retrieve(response.id).output] == [
        item.id for item in response.output
    ]


@pytest.mark.parametrize("how", ["items", "references", "previous"])
def test_a_tool_loop_shows_the_model_the_same_history(scripted, responses, how):
    calls = "\n".join(call("weather", city=city) for city in ("Oslo", "Lima"))
    script = scripted.say(f"Wait.\n{calls}", "Cold, warm.")
    fields = {"model": "any", "tools": [WEATHER], "parallel_tool_calls": True}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Both?"}]}
    first = responses.create(**fields, input=[question])
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": item.arguments}
        for item in reversed(first.output[1:])
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    more = {
        "items": {"input": [question, *first.output, *results]},
        "references": {"input": [question, *references, *results]},
        "previous": {"input": results, "previous_response_id": first.id},
    }
    second = responses.create(**fields, **more[how])
    assert second.output_text == "Cold, warm."
    returned = 'weather returned: {"city": "Oslo"}\n\nweather returned: {"city": "Lima"}'
    assert script.prompts[1].startswith(f"{script.prompts[0]}Wait.\n{calls}\nuser\n{returned}")


def test_instructions_are_not_carried_over(scripted, responses):
    script = scripted.say("One", "Two")
    first = responses.create(model="any", input="A", instructions="OLD")
    responses.create(model="any", input="B", previous_response_id=first.id)
    assert script.prompts[1] == "user\nA\nassistant\nOne\nuser\nB\nassistant\n"


def test_a_call_that_is_cut_off_is_incomplete_and_the_chat_goes_on(scripted, responses):
    scripted.say(call("weather", city="Oslo"), "Sorry.")
    fields = {"model": "any", "input": "Oslo?", "tools": [WEATHER]}
    first = responses.create(**fields, max_output_tokens=57)
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.status, item.arguments) for item in first.output] == [
        ("incomplete", '{"city": "Os')
    ]
    assert responses.create(**fields, previous_response_id=first.id).output_text == "Sorry."


def test_a_stored_response_is_found_only_with_its_salt_and_until_it_is_deleted(responses):
    fields = {"model": "any", "input": "Hi", "max_output_tokens": 2}
    first = responses.create(**fields, extra_body={"cache_salt": "a"})
    for salt in ({}, {"x-cache-salt": "b"}):
        for method in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                method(first.id, extra_headers=salt)
        with pytest.raises(openai.BadRequestError) as refused:
            responses.create(**fields, previous_response_id=first.id, extra_headers=salt)
        assert refused.value.code == "previous_response_not_found"
    own = {"extra_headers": {"x-cache-salt": "a"}}
    second = responses.create(**fields, previous_response_id=first.id, **own)
    assert responses.retrieve(first.id, **own) == first
    responses.delete(first.id, **own)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id, **own)
    third = responses.create(**fields, previous_response_id=second.id, **own)
    assert third.usage.input_tokens > second.usage.input_tokens > first.usage.input_tokens


@pytest.mark.parametrize("fields", [{"store": False}, {"metadata": {"a": "b" * 200_000}}])
def test_a_response_that_is_not_stored_says_so(responses, fields):
    response = responses.create(model="any", input="Hi", max_output_tokens=2, **fields)
    assert response.store is False
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)


def test_the_store_drops_what_was_least_recently_used():
    store = Store(limit=3500)
    for name in "abac":
        store.get("", name) or store.put("", name, bytes(1000))
    assert [name for name in "abc" if store.get("", name)] == ["a", "c"]
    assert store.size <= 3500


def test_hosted_tools_are_left_out_and_a_namespace_is_kept(scripted, responses, caplog):
    script = scripted.say(call("maps.weather", city="Oslo"))
    maps = {"type": "namespace", "name": "maps", "description": "", "tools": [WEATHER]}
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    history = [searched, {"role": "user", "content": "Oslo?"}]
    (asked,) = responses.create(
        model="any", input=history, tools=[{"type": "web_search"}, maps]
    ).output
    assert (asked.namespace, asked.name) == ("maps", "weather")
    assert "web_search" not in script.prompts[0]
    assert "Left out: 'web_search'." in caplog.text


def test_log_probabilities_cover_the_text(responses):
    fields = {"top_logprobs": 2, "max_output_tokens": 4, "extra_body": {"logit_bias": {"97": 100}}}
    (part,) = responses.create(model="any", input="Hi", **fields).output[0].content
    assert [(one.token, len(one.top_logprobs)) for one in part.logprobs] == [("a", 2)] * 4


def test_a_failure_during_a_stream_is_an_error_and_a_failed_response(server, client):
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": 1}}}
    fields = {"model": "any", "input": "Hi", "text": text, "reasoning": {"effort": "none"}}
    banned = {"logit_bias": {str(ord("1")): -100}}
    with pytest.raises(openai.APIError, match="logit_bias"):
        list(client.responses.create(**fields, extra_body=banned, stream=True))
    lines = server.http.post("/v1/responses", json=fields | banned | {"stream": True}).iter_lines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [(e["sequence_number"], e["type"]) for e in events[2:]] == [
        (2, "error"),
        (3, "response.failed"),
    ]
    assert server.idle()["http_requests_total /v1/responses 400"] >= 2
