"""Agent frameworks, each at its defaults but for the base URL, and what a long loop computes."""

import asyncio
import os

import anthropic
import openai
import pytest

from tests.api.conversation.scripts import call
from tests.server.conftest import KEY
from tests.server.openai.test_responses import CITY, Report

OSLO = Report(city="Oslo", degrees=4)


@pytest.fixture
def configured(scripted, monkeypatch):
    """All that a framework is told. No trace and no telemetry leaves the process."""
    for name in list(os.environ):
        if name.upper().startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{scripted.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    return scripted


def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"4 degrees in {city}"


def test_the_openai_agents_sdk_calls_a_tool_and_gives_a_typed_answer(configured):
    import agents

    agents.set_tracing_disabled(True)
    script = configured.say(*[call("weather", city="Oslo"), OSLO.model_dump_json()] * 2)
    agent = agents.Agent("Forecaster", tools=[agents.function_tool(weather)], output_type=Report)

    async def main():
        whole = await agents.Runner.run(agent, "Oslo?")
        streamed = agents.Runner.run_streamed(agent, "Oslo?")
        assert [event async for event in streamed.stream_events()]
        return whole.final_output, streamed.final_output

    assert asyncio.run(main()) == (OSLO, OSLO)
    assert "weather returned: 4 degrees in Oslo" in script.prompts[1]


@pytest.mark.parametrize("streamed", [False, True])
def test_pydantic_ai_calls_a_tool_and_gives_a_typed_answer(configured, streamed):
    import pydantic_ai

    script = configured.say(call("weather", city="Oslo"), call("final_result", **dict(OSLO)))
    agent = pydantic_ai.Agent("openai:local", tools=[weather], output_type=Report)

    async def main():
        if not streamed:
            return (await agent.run("Oslo?")).output
        async with agent.run_stream("Oslo?") as result:
            return await result.get_output()

    assert asyncio.run(main()) == OSLO
    assert "weather returned: 4 degrees in Oslo" in script.prompts[1]


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["default", "responses"])
def test_langchain_calls_a_tool_streams_and_gives_a_typed_answer(configured, options):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    script = configured.say(call("weather", city="Oslo"), "Cold.", OSLO.model_dump_json())
    model, forecast = ChatOpenAI(model="local", **options), tool(weather)
    asked = model.bind_tools([forecast]).invoke("Oslo?")
    history = ["Oslo?", asked, forecast.invoke(asked.tool_calls[0])]
    assert "".join(chunk.text for chunk in model.bind_tools([forecast]).stream(history)) == "Cold."
    assert "weather returned: 4 degrees in Oslo" in script.prompts[1]
    assert model.with_structured_output(Report).invoke("Oslo?") == OSLO


def test_langchains_embeddings_work_with_the_switch_that_the_error_names(
    configured, server, client
):
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(base_url=f"{server.url}/v1", check_embedding_ctx_length=False)
    wanted = client.embeddings.create(model="any", input="a cat").data[0].embedding
    assert embeddings.embed_query("a cat") == pytest.approx(wanted, abs=1e-3)


def chat_turns(url):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    messages = [{"role": "user", "content": "Chat on."}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        while True:
            answer = client.chat.completions.create(model="any", messages=messages, tools=tools)
            message, usage = answer.choices[0].message, answer.usage
            yield (
                usage.prompt_tokens,
                usage.prompt_tokens_details.cached_tokens,
                usage.completion_tokens,
            )
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "4"}
            messages += [message, result]


def response_turns(url):
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    fields = {"input": "Respond on."}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        while True:
            answer = client.responses.create(model="any", tools=tools, **fields)
            usage = answer.usage
            yield usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
            result = {
                "type": "function_call_output",
                "call_id": answer.output[0].call_id,
                "output": "4",
            }
            fields = {"input": [result], "previous_response_id": answer.id}


def message_turns(url):
    fields = {
        "model": "any",
        "max_tokens": 99,
        "tools": [{"name": "weather", "input_schema": CITY}],
    }
    messages = [{"role": "user", "content": "Message on."}]
    with anthropic.Anthropic(base_url=url, api_key=KEY) as client:
        while True:
            answer = client.messages.create(**fields, messages=messages)
            cached = answer.usage.cache_read_input_tokens
            yield answer.usage.input_tokens + cached, cached, answer.usage.output_tokens
            result = {"type": "tool_result", "tool_use_id": answer.content[0].id, "content": "4"}
            messages.append({"role": "assistant", "content": answer.content})
            messages.append({"role": "user", "content": [result]})


@pytest.mark.parametrize("protocol", [chat_turns, response_turns, message_turns])
def test_each_turn_of_a_long_tool_loop_computes_only_its_new_tokens(scripted, protocol):
    scripted.say(*(call("weather", city=f"Town {turn}") for turn in range(20)))
    turns = protocol(scripted.url)
    prompt, _, output = next(turns)
    for _ in range(19):
        known, before = prompt + output, scripted.llm.stats().computed_tokens
        prompt, cached, output = next(turns)
        computed = scripted.llm.stats().computed_tokens - before
        # A reply that its grammar ends leaves its last, forced tokens for the next turn.
        assert known - len("}\n</tool_call>") - 1 <= cached <= known
        assert prompt - cached < computed <= prompt - cached + output
    turns.close()
