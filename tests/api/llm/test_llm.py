import asyncio
import itertools
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamaloom as ll
from tests.api.scripts import noise, says, until
from tests.support.tiny_models import write_model

BOS = 256


def test_a_real_model_answers_and_streams_the_same(smol_model):
    with ll.LLM(smol_model, threads=1) as llm:
        result = llm.chat("What is the capital of France?", system="Be brief.", max_tokens=30)
        with llm.stream_chat("What is the capital of France?", system="Be brief.") as stream:
            text = "".join(event.text for event in stream)
    assert "Paris" in result.text
    assert (result.finish_reason, result.usage.completion_tokens) == ("stop", len(result.tokens))
    assert text == stream.result.text == result.text == smol_model.detokenize(result.tokens)
    assert stream.result.usage.cached_tokens == result.usage.prompt_tokens - 1


@pytest.mark.parametrize("limit, text", [(None, "x🦩y"), (3, "x\ufffd")])
def test_characters_split_over_tokens_arrive_whole(new_llm, limit, text):
    with new_llm().stream_complete("a", logits_processor=says("x🦩y"), max_tokens=limit) as stream:
        chunks = [event.text for event in stream]
    assert chunks == list(text)
    assert stream.result.text == text


@pytest.mark.parametrize(
    "said, text", [("go END", "go END"), ("go END!x", "go "), ("go ENDS", "go ENDS")]
)
def test_a_stop_string_is_held_back_until_it_is_certain(new_llm, said, text):
    with new_llm().stream_complete("a", logits_processor=says(said), stop=["END!"]) as stream:
        assert "".join(event.text for event in stream) == text == stream.result.text
    assert stream.result.stop == ("END!" if "!" in said else None)


def test_text_stays_text_unless_special_tokens_are_asked_for(new_llm):
    llm = new_llm()
    assert llm.complete("<|im_end|>", max_tokens=0).usage.prompt_tokens == 11
    assert llm.complete("<|im_end|>", max_tokens=0, parse_special=True).usage.prompt_tokens == 2


def test_seeds_are_honoured_or_drawn_afresh(new_llm):
    llm = new_llm()

    def sample(seed):
        return llm.complete("a", temperature=2, max_tokens=12, seed=seed)

    seeded = [sample(seed).tokens for seed in (0, 2**32 - 1, 2**40, 2**40 + 2**32) * 2]
    assert seeded[:4] == seeded[4:]
    assert len(set(map(tuple, seeded))) == 4
    first, second = sample(None), sample(None)
    assert first.seed != second.seed
    assert sample(first.seed).tokens == first.tokens


@pytest.mark.parametrize(
    "options, named",
    [
        ({"temperature": math.nan}, "nan"),
        ({"temperature": -1}, "-1"),
        ({"top_p": 2}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"seed": "x"}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"stop": 5}, "stop"),
        ({"logit_bias": {2**31: 1}}, "2147483648"),
        ({"logit_bias": {-1: 1}}, "-1"),
        ({"logit_bias": {1: math.inf}}, "inf"),
        ({"penalty_tokens": [9999]}, "9999"),
        ({"dry": 3}, "dry"),
        ({"timeout": -1}, "timeout"),
        ({"priority": 0.5}, "priority"),
        ({"overflow": "drop"}, "overflow"),
        ({"speculate": 4}, "speculate"),
        ({"logprobs": -2}, "logprobs"),
        ({"lora": 3}, "adapter"),
        ({"cache_salt": 3}, "cache_salt"),
    ],
)
def test_a_bad_option_is_named_and_the_next_request_works(new_llm, options, named):
    llm = new_llm()
    with pytest.raises(ll.InputError, match=named):
        llm.complete("a", **{"max_tokens": 1, **options})
    assert len(llm.complete("a", max_tokens=1).tokens) == 1


@pytest.mark.parametrize("prompt", [[], [-1], [260], None, 5, b"bytes", "\ud800", ["a"]])
def test_a_bad_prompt_is_refused(new_llm, prompt):
    with pytest.raises(ll.InputError):
        new_llm().complete(prompt, max_tokens=1)


def test_an_unknown_keyword_is_a_type_error(new_llm):
    llm = new_llm()
    for call in (llm.chat, llm.stream_complete, llm.map, ll.Request):
        with pytest.raises(TypeError, match=r"'temprature'. Did you mean 'temperature'"):
            call("a", temprature=1)
    with pytest.raises(TypeError, match="n_ctx"):
        new_llm(n_ctx=5)


def test_infill_frames_the_text_with_the_models_tokens(new_llm, tmp_path):
    seen = []
    with ll.LLM(write_model(tmp_path / "code.gguf", infill=True), threads=1) as llm:
        llm.infill("a", "b", max_tokens=1, logits_processor=lambda tokens, _: seen.append(tokens))
        special = llm.model.special_tokens
    assert seen == [
        [BOS, special.infill_prefix, 97, special.infill_suffix, 98, special.infill_middle]
    ]
    with pytest.raises(ll.ModelError, match="fill-in-the-middle"):
        new_llm().infill("a", "b")


def test_a_broken_template_fails_chat_alone(new_llm):
    llm = new_llm(chat_template="{% if %}")
    with pytest.raises(ll.Error, match="template"):
        llm.chat("Hi")
    assert llm.complete("Hi", max_tokens=1).tokens


def test_map_is_lazy_ordered_and_keeps_errors_to_their_rows(new_llm):
    llm, taken = new_llm(sequences=2, context_size=64), itertools.count()

    def prompts():
        yield from ["a", "b" * 100, None, ll.Request("a", max_tokens=5), ll.Request("a", top_p=9)]
        yield from (str(next(taken)) for _ in itertools.count())

    with llm.map(prompts(), template=False, max_tokens=2) as results:
        rows = list(itertools.islice(results, 8))
    assert [row.index for row in rows] == list(range(8))
    assert [type(row.error) for row in rows[1:3]] == [ll.ContextOverflowError, ll.InputError]
    assert [len(row.tokens) for row in rows] == [2, 0, 0, 5, 0, 2, 2, 2]
    assert rows[6].tokens == llm.complete("1", max_tokens=2).tokens
    assert next(taken) < 70


def test_map_refuses_a_bad_shared_option_at_once(new_llm):
    with pytest.raises(ll.InputError, match="temperature"):
        new_llm().map(["a"], temperature=-1)
    with pytest.raises(ll.InputError, match="iterable of prompts"):
        new_llm().map("one prompt")


def test_the_sync_map_refuses_an_async_iterable_rather_than_lose_rows(new_llm):
    async def letters():
        yield "a"

    with pytest.raises(ll.InputError, match="AsyncLLM"):
        new_llm().map(letters())


def test_map_delivers_the_rows_before_a_failing_input(new_llm):
    def prompts():
        yield from "abc"
        raise OSError("The disk is gone.")

    rows = []
    with pytest.raises(OSError, match="disk"):
        rows.extend(new_llm().map(prompts(), max_tokens=3))
    assert len(rows) == 3


def test_map_paces_itself_under_a_short_queue(new_llm):
    rows = list(new_llm(sequences=2, max_queue=0).map(list("abcdefghij"), max_tokens=4))
    assert [row.error for row in rows] == [None] * 10


def test_async_requests_from_two_loops_equal_sync_ones(tiny_paths, new_llm):
    expected = [new_llm().complete(letter, max_tokens=5).tokens for letter in "abc"]

    async def letters():
        for letter in "abc":
            yield letter

    async def use(llm):
        together = await asyncio.gather(*(llm.complete(x, max_tokens=5) for x in "abc"))
        mapped = [row async for row in llm.map(letters(), template=False, max_tokens=5)]
        async with llm.stream_complete("a", max_tokens=5) as stream:
            async for _ in stream:
                pass
        return [result.tokens for result in (*together, *mapped, stream.result)]

    llm = asyncio.run(ll.AsyncLLM.open(tiny_paths["attention"], threads=1))
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: asyncio.run(use(llm)), range(2)))
    asyncio.run(llm.close())
    assert found == [expected * 2 + expected[:1]] * 2
    assert llm.closed and llm.model.closed


def test_an_async_llm_loads_off_the_loop_and_can_be_cancelled(tiny_paths):
    loading, go_on, threads = threading.Event(), threading.Event(), set()

    def on_progress(_):
        threads.add(threading.current_thread())
        loading.set()
        go_on.wait()

    async def main():
        with pytest.raises(ll.StateError, match="async with"):
            await ll.AsyncLLM(tiny_paths["attention"]).chat("Hi")
        task = asyncio.create_task(
            ll.AsyncLLM.open(tiny_paths["attention"], on_progress=on_progress)
        )
        await asyncio.to_thread(loading.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        go_on.set()

    before = threading.active_count()
    asyncio.run(main())
    assert threading.main_thread() not in threads
    until(lambda: threading.active_count() <= before)


def test_closing_a_parent_closes_its_children_and_calls_back(tiny_paths):
    order = []
    model = ll.Model(tiny_paths["attention"], on_close=lambda: order.append("model"))
    context = model.context(on_close=lambda: order.append("context"))
    seq, llm = context.sequence(on_close=lambda: order.append("sequence")), ll.LLM(model)
    model.close()
    model.close()
    assert order == ["sequence", "context", "model"]
    for call in (lambda: llm.chat("a"), lambda: seq.feed([1]), context.sequence, model.context):
        with pytest.raises(ll.ClosedError):
            call()
    with pytest.raises(ll.ClosedError):
        model.tokenize("a")


def test_a_stream_keeps_its_llm_alive(tiny_paths):
    stream = ll.LLM(tiny_paths["attention"], threads=1).stream_complete(noise(5), max_tokens=200)
    list(stream)
    assert len(stream.result.tokens) == 200


def test_handles_refuse_pickling_and_results_do_not(new_llm):
    llm = new_llm()
    for handle in (llm, llm.model):
        with pytest.raises(ll.StateError, match="spawn"):
            pickle.dumps(handle)
    result = llm.complete("a", max_tokens=2)
    assert pickle.loads(pickle.dumps(ll.IncompleteError("Cut.", result))).result == result


def test_a_bias_takes_tokens_or_text_and_ignore_eos_bans_the_end(new_llm):
    llm = new_llm()
    assert llm.complete("a", max_tokens=2, logit_bias={"z": 100}).text == "zz"
    ending = {"<|im_end|>": 200, 121: 100}
    assert llm.complete("a", max_tokens=2, logit_bias=ending).finish_reason == "stop"
    assert llm.complete("a", max_tokens=2, logit_bias=ending, ignore_eos=True).text == "yy"
