"""`/v1/messages` through Anthropic's client, which here validates all that it gets."""

import anthropic
import pydantic
import pytest

from tests.api.conversation.scripts import call
from tests.server.conftest import CONTEXT, HELLO, KEY
from tests.server.openai.test_responses import CITY

WEATHER = {"name": "weather", "description": "", "input_schema": CITY}
ASK = {"model": "any", "max_tokens": 200, "messages": HELLO}
THINKING = {"type": "enabled", "budget_tokens": 100}


def connect(url, **options):
    options = options or {"api_key": KEY}
    return anthropic.Anthropic(
        base_url=url, max_retries=0, _strict_response_validation=True, **options
    )


@pytest.fixture
def messages(scripted):
    with connect(scripted.url) as client:
        yield client.messages


def test_system_blocks_text_and_cache_usage(scripted, messages):
    script = scripted.say("Hi.")
    rules = {"type": "text", "text": "Be very brief.", "cache_control": {"type": "ephemeral"}}
    first, second = (
        messages.create(
            **ASK, system=[{"type": "text", "text": f"x-anthropic-billing-header: {n}"}, rules]
        )
        for n in range(2)
    )
    assert ([block.text for block in first.content], first.stop_reason) == (["Hi."], "end_turn")
    assert script.prompts == ["system\nBe very brief.\nuser\nHello\nassistant\n"]
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == 49
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (1, 48)


def test_the_events_come_in_order_and_join_to_the_message(scripted, messages):
    scripted.say(f"<think>Hm.</think>Look.\n{call('weather', city='Oslo')}")
    fields = {**ASK, "tools": [WEATHER], "thinking": THINKING}
    names = [event.type for event in messages.create(**fields, stream=True)]
    assert [
        name for name, after in zip(names, [*names[1:], None], strict=True) if name != after
    ] == [
        "message_start",
        *("content_block_start", "content_block_delta", "content_block_stop") * 3,
        *("message_delta", "message_stop"),
    ]
    with messages.stream(**fields) as stream:
        joined = stream.get_final_message()
    for message in (joined, messages.create(**fields)):
        thought, text, asked = message.content
        assert (thought.thinking, text.text, asked.input) == ("Hm.", "Look.", {"city": "Oslo"})
        assert thought.signature and message.stop_reason == "tool_use"
        usage = message.usage
        counted = messages.count_tokens(**{k: v for k, v in fields.items() if k != "max_tokens"})
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.output_tokens_details.thinking_tokens == 3


def test_counting_computes_nothing_and_goes_past_the_context(server):
    before = server.idle()["computed_tokens_total"]
    with connect(server.url) as client:
        long = [{"role": "user", "content": "a" * 2 * CONTEXT}]
        assert (
            client.messages.count_tokens(model="any", messages=long).input_tokens
            == 2 * CONTEXT + 20
        )
    assert server.idle()["computed_tokens_total"] == before


def test_a_tool_loop(scripted, messages):
    calls = "\n".join(call("weather", city=city) for city in ("Oslo", "Lima"))
    script = scripted.say(calls, "Cold.")
    search = {"type": "web_search_20250305", "name": "web_search"}
    fields = {**ASK, "tools": [search, WEATHER]}
    first = messages.create(
        **fields, tool_choice={"type": "any", "disable_parallel_tool_use": False}
    )
    oslo, lima = ({"type": "tool_result", "tool_use_id": block.id} for block in first.content)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    results = [
        lima | {"content": "down", "is_error": True},
        oslo | {"content": [{"type": "text", "text": "4"}, image]},
        {"type": "text", "text": "Well?"},
    ]
    history = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    assert messages.create(**fields | {"messages": history}).content[0].text == "Cold."
    assert script.prompts[1].removeprefix(script.prompts[0] + calls) == (
        "\nuser\nweather returned: 4\n(image left out: only text can be read)"
        "\n\nweather returned: Error: down\n\nWell?\nassistant\n"
    )


def test_stop_reasons(scripted, messages):
    scripted.say("One. Two.")
    stopped = messages.create(**ASK, stop_sequences=[" Two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One.",
        "stop_sequence",
        " Two",
    )
    scripted.say(call("weather", city="Oslo"))
    cut = messages.create(**ASK | {"max_tokens": 57}, tools=[WEATHER])
    assert (cut.content, cut.stop_reason) == ([], "max_tokens")


def test_a_full_context_is_a_stop_reason(server):
    long = [{"role": "user", "content": "a" * (CONTEXT - 30)}]
    with connect(server.url) as client:
        full = client.messages.create(**ASK | {"messages": long}, extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_last_assistant_message_is_continued(scripted, messages):
    scripted.say("It is Oslo.")
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert messages.create(**ASK | {"messages": begun}).content[0].text == " Oslo."


def test_parse_gives_a_pydantic_model(scripted, messages):
    class Place(pydantic.BaseModel):
        city: str

    scripted.say('{"city":"Oslo"}')
    assert messages.parse(**ASK, output_format=Place).parsed_output == Place(city="Oslo")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "the image itself"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "content[0]"),
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "prompt is too long"),
        ({"messages": HELLO * 2049}, "the limit is 2,048"),
        ({"tools": [{"name": "f", "description": "a" * 140_000}]}, "limit is 131,072"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        (
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "'web_search_20250305'",
        ),
    ],
)
def test_an_error_has_anthropics_shape(server, fields, named):
    for stream in (False, True):
        response = server.http.post("/v1/messages", json={**ASK, **fields, "stream": stream})
        body = anthropic.types.ErrorResponse.model_validate(response.json())
        assert (response.status_code, body.error.type) == (400, "invalid_request_error")
        assert named in body.error.message


def test_a_failure_during_a_stream_is_an_error_event(messages):
    fields = {"output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}}}
    with pytest.raises(anthropic.APIStatusError, match="logit_bias"):
        list(messages.create(**ASK, **fields, extra_body={"logit_bias": {"49": -100}}, stream=True))


def test_the_key_goes_in_either_header(server):
    for options in ({"api_key": KEY}, {"auth_token": KEY}):
        with connect(server.url, **options) as client:
            assert client.messages.create(**ASK | {"max_tokens": 1}).usage.output_tokens <= 1
            assert [model.id for model in client.models.list()] == ["tiny", "embedder", "reranker"]
    with connect(server.url, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refused:
            client.messages.create(**ASK)
        assert refused.value.body["error"]["type"] == "authentication_error"


def test_a_base_url_that_ends_in_v1_is_explained(server):
    with connect(f"{server.url}/v1") as client, pytest.raises(anthropic.NotFoundError) as refused:
        client.messages.create(**ASK)
    assert refused.value.body["error"]["type"] == "not_found_error"
    assert "Anthropic client's does not" in refused.value.message
