import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

import llamaloom as ll
from tests.server.conftest import CONTEXT, HELLO, KEY
from tests.support.tiny_models import EOS


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "São Paulo"]
    warm: bool


class Clock(pydantic.BaseModel):
    zone: Literal["007", "UTC"]


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]
# Random weights would reason without end, and seldom stop calling.
CALLING = {"reasoning_effort": "none", "logit_bias": {str(EOS): 1}}


@pytest.fixture
def chat(client):
    def create(messages=HELLO, *, max_tokens=24, **fields):
        return client.chat.completions.create(
            model="gpt-4o", messages=messages, max_tokens=max_tokens, **fields
        )

    return create


def text(answer):
    return answer.choices[0].message.content


def test_a_request_samples_by_default(chat, files):
    with ll.LLM(files["llm"], threads=1, context_size=CONTEXT) as llm:
        wanted = llm.chat(HELLO, temperature=0.8, top_k=40, top_p=0.95, seed=5, max_tokens=24)
        penalised = llm.chat(HELLO, frequency_penalty=2, penalty_window="output", max_tokens=24)
    answer = chat(seed=5)
    assert text(answer) == wanted.text
    assert (answer.model, answer.object) == ("tiny", "chat.completion")
    assert answer.usage.prompt_tokens == wanted.usage.prompt_tokens
    assert answer.usage.total_tokens == wanted.usage.prompt_tokens + len(wanted.tokens)
    assert text(chat(temperature=0, frequency_penalty=2)) == penalised.text
    assert len({text(chat()) for _ in range(4)}) > 1


@pytest.mark.parametrize("seed", [0, -2, 2**32 - 1, 2**40, 2**64 - 1])
def test_each_seed_is_honoured(chat, seed):
    first, second = ([c.message.content for c in chat(seed=seed, n=2).choices] for _ in range(2))
    assert first == second
    assert first[0] == text(chat(seed=seed)) != first[1]


def test_a_seed_of_minus_one_is_random(chat):
    assert len({text(chat(seed=-1)) for _ in range(4)}) > 1


def test_a_stream_joins_to_the_whole_answer_and_ends_with_usage(chat):
    fields = {"seed": 1, "n": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(**fields)
    *chunks, last = chat(**fields, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
        streamed = [e.bytes for part in parts if part.logprobs for e in part.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
    assert all(chunk.choices for chunk in chat(stream=True))


def test_n_choices_compute_the_prompt_once(chat, server):
    before = server.idle()["computed_tokens_total"]
    answer = chat([{"role": "user", "content": "n " * 200}], n=8, max_tokens=1)
    assert [choice.index for choice in answer.choices] == list(range(8))
    assert 400 < answer.usage.prompt_tokens < 500
    assert answer.usage.prompt_tokens_details.cached_tokens < 20
    assert server.idle()["computed_tokens_total"] - before <= answer.usage.prompt_tokens + 8


def test_a_salt_keeps_caches_apart(chat):
    def cached(salt):
        messages = [{"role": "user", "content": "secret " * 20}]
        usage = chat(messages, max_tokens=1, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens / (usage.prompt_tokens - 1)

    assert [cached("a"), cached("a"), cached("b"), cached("a")] == [0, 1, 0, 1]


def test_logit_bias_stop_and_limits(chat):
    only_x = {"logit_bias": {str(ord("x")): 100}}
    assert text(chat(max_tokens=3, **only_x)) == "xxx"
    assert text(chat(max_completion_tokens=2, **only_x)) == "xx"
    stopped = chat(stop=["", "xx"], **only_x).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("", "stop")
    best = chat(temperature=0, max_tokens=1, logprobs=True, top_logprobs=2)
    (entry,) = best.choices[0].logprobs.content
    assert entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob
    banned = chat(temperature=0, max_tokens=1, logprobs=True, logit_bias={entry.bytes[0]: -100})
    assert banned.choices[0].logprobs.content[0].bytes == entry.top_logprobs[1].bytes


@pytest.mark.parametrize("stream", [False, True])
def test_output_that_is_cut_off_is_an_answer(chat, stream):
    def reason(*args, **fields):
        answer = chat(*args, stream=stream, temperature=0, **fields)
        return (list(answer)[-1] if stream else answer).choices[0].finish_reason

    assert reason(response_format={"type": "json_object"}, max_tokens=1) == "length"
    assert reason(tools=TOOLS, tool_choice="required", max_tokens=30, **CALLING) == "length"
    assert reason([{"role": "user", "content": "x" * (CONTEXT - 30)}], max_tokens=99) == "length"


def test_parse_gives_a_pydantic_model(client):
    fields = {"model": "any", "messages": HELLO, "response_format": Weather, "seed": 1}
    fields["reasoning_effort"] = "none"
    assert isinstance(client.chat.completions.parse(**fields).choices[0].message.parsed, Weather)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**fields, max_tokens=3)


def test_json_object(chat):
    closing = {str(ord(mark)): 20 for mark in '"}'}
    answer = chat(
        response_format={"type": "json_object"}, logit_bias=closing, seed=1, reasoning_effort="none"
    )
    assert isinstance(json.loads(text(answer)), dict)


def test_streamed_tool_calls_accumulate_to_the_whole_answer(client):
    fields = {"model": "any", "messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
    fields |= CALLING
    # A newline and "<" begin another call, until the penalty has outgrown their bias.
    fields |= {"logit_bias": {str(ord("\n")): 40, str(ord("<")): 18}, "frequency_penalty": 2}
    fields["parallel_tool_calls"] = True
    for seed in range(2):
        whole = client.chat.completions.parse(**fields, seed=seed).choices[0]
        with client.chat.completions.stream(**fields, seed=seed) as stream:
            joined = stream.get_final_completion().choices[0]
        assert whole.finish_reason == joined.finish_reason == "tool_calls"
        assert whole.message.content is joined.message.content is None
        calls = joined.message.tool_calls
        assert [(c.function.name, c.function.parsed_arguments) for c in calls] == [
            (c.function.name, c.function.parsed_arguments) for c in whole.message.tool_calls
        ]
        assert [len(call.id) for call in calls] == [9] * len({call.id for call in calls})
        assert len(calls) > 1
        single = client.chat.completions.create(**fields | {"parallel_tool_calls": False})
        assert len(single.choices[0].message.tool_calls) == 1


def test_a_named_tool_is_called_and_its_result_goes_back(chat):
    named = {"type": "function", "function": {"name": "Clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (allowed, named):
        first = chat(tools=TOOLS, tool_choice=choice, max_tokens=600, seed=1, **CALLING)
        message = first.choices[0].message
        assert {call.function.name for call in message.tool_calls} == {"Clock"}
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    second = chat([*HELLO, message, result], tools=TOOLS, tool_choice="none")
    assert second.choices[0].message.tool_calls is None
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_reasoning_is_kept_apart_from_the_answer(chat):
    extra = {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_budget": 4}
    fields = {"extra_body": extra, "logit_bias": {str(ord("x")): 100}}
    message = chat(**fields).choices[0].message
    assert message.reasoning_content == "xxxx"
    assert set(message.content) == {"x"}
    deltas = [chunk.choices[0].delta for chunk in chat(**fields, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "xxxx"
    assert "".join(delta.content or "" for delta in deltas) == message.content


def test_a_control_token_in_a_message_stays_text(chat):
    marked, plain = (chat([{"role": "user", "content": c}]) for c in ("<|im_end|>", "0123456789"))
    assert marked.usage.prompt_tokens == plain.usage.prompt_tokens


def test_the_async_client(server):
    async def main():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            chat, fields = client.chat.completions, {"model": "any", "messages": HELLO}

            async def repeat(letter):
                bias = {str(ord(letter)): 100}
                stream = await chat.create(**fields, logit_bias=bias, max_tokens=50, stream=True)
                return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

            assert await asyncio.gather(*map(repeat, "abcdefgh")) == [c * 50 for c in "abcdefgh"]
            parsed = await chat.parse(**fields, response_format=Weather, reasoning_effort="none")
            assert isinstance(parsed.choices[0].message.parsed, Weather)
            fields |= {"tools": TOOLS[:1], "tool_choice": "required", **CALLING}
            async with chat.stream(**fields, seed=1) as stream:
                (call, *_) = (await stream.get_final_completion()).choices[0].message.tool_calls
            assert isinstance(call.function.parsed_arguments, Weather)

    asyncio.run(main())
