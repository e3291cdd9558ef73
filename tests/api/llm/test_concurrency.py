"""Requests do not harm each other. `dispatch="manual"` makes them arrive together."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamaloom as ll
from llamaloom.engine.engine import Engine
from llamaloom.engine.scheduling.policies import fair
from tests.api.scripts import noise, until


def finish(stream):
    list(stream)
    return stream.result


def together(llm, prompts, **options):
    streams = [llm.stream_complete(prompt, **options) for prompt in prompts]
    llm.dispatch()
    return list(map(finish, streams))


def counting():
    """A processor that writes a text which depends on the prompt, and on no rounding."""

    def processor(tokens, logits):
        logits[97 + (tokens[0] + len(tokens)) % 26] += 1000

    return processor


def test_eight_threads_on_two_sequences_queue_and_do_not_cross(new_llm, kind):
    llm, solo = new_llm(kind, sequences=2), new_llm(kind)
    prompts = [noise(20, seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda p: llm.complete(p, max_tokens=8).tokens, prompts))
    assert found == [solo.complete(prompt, max_tokens=8).tokens for prompt in prompts]


def test_sixteen_requests_take_the_steps_of_one(new_llm, kind):
    llm = new_llm(kind, dispatch="manual", speculate=False)
    together(llm, [noise(10, seed) for seed in range(16)], max_tokens=40)
    assert llm.stats().computed_tokens == 16 * 49
    assert llm.stats().steps <= 42


def test_streams_get_a_token_in_every_step_of_a_long_prompt(new_llm):
    plans = []

    def watch(demands, budget):
        plans.append((demands, fair(demands, budget)))
        return plans[-1][1]

    # The long prompt is let in once the streams have all begun.
    llm = new_llm(
        batching=watch, speculate=False, dispatch=lambda d: len(d) > 3 or len(plans) < 3 or go
    )
    go = False
    streams = [llm.stream_complete(noise(5, seed), max_tokens=60) for seed in range(3)]
    until(lambda: len(plans) == 3)
    go = True
    llm.complete(noise(2000, 9), max_tokens=1)
    mixed = [(demands, plan) for demands, plan in plans if len(demands) == 4]
    assert len(mixed) > 10
    assert all(len(plan) == 4 and sum(plan.values()) < 200 for _, plan in mixed)
    assert [len(finish(stream).tokens) for stream in streams] == [60] * 3


def test_requests_that_outgrow_the_pool_pause_and_all_finish(new_llm, kind):
    llm, solo = new_llm(kind, pool_size=512), new_llm(kind)
    prompts = [noise(150, seed) for seed in range(3)]
    options = {"template": False, "max_tokens": 100, "logits_processor": counting(), "logprobs": 0}
    for row, alone in zip(llm.map(prompts, **options), solo.map(prompts, **options), strict=True):
        assert row.tokens == alone.tokens
        assert row.logprobs[-1].logprob == pytest.approx(alone.logprobs[-1].logprob, abs=2e-2)
    assert llm.stats().allocated_cells == 512


def test_a_failure_a_timeout_and_a_cancellation_spare_the_others(new_llm):
    llm = new_llm(dispatch="manual")

    def explode(tokens, _):
        if len(tokens) > 8:
            raise KeyError("mine")

    failing = llm.stream_complete(noise(5, 1), logits_processor=explode)
    late = llm.stream_complete(noise(5, 2), timeout=0.01)
    cancelled = llm.stream_complete(noise(5, 3))
    with pytest.raises(ll.RequestTimeoutError):
        list(late)
    good = llm.stream_complete(noise(5, 4), max_tokens=30)
    llm.dispatch()
    next(cancelled)
    cancelled.close()
    with pytest.raises(KeyError, match="mine"):
        list(failing)
    assert finish(good).tokens == new_llm().complete(noise(5, 4), max_tokens=30).tokens
    until(lambda: llm.stats().running == 0)


def test_a_cancelled_request_stops_within_one_step(new_llm):
    llm, streams = new_llm(speculate=False, dispatch="manual"), []

    def close_at_ten(tokens, _):
        if len(tokens) == 10:
            streams[0].close()

    streams.append(llm.stream_complete([65], logits_processor=close_at_ten))
    llm.dispatch()
    until(lambda: llm.stats().steps and not llm.stats().running)
    # A GPU has begun the next step by then.
    assert llm.stats().steps == 10 + llm._requests.runtime.backend.overlaps


def test_abandoned_streams_and_tasks_free_the_only_sequence(tiny_models):
    async def main():
        async with ll.AsyncLLM(tiny_models["attention"], sequences=1, threads=1) as llm:
            for _ in range(50):
                async for _ in llm.stream_complete("a"):
                    break
                task = asyncio.create_task(llm.complete("b"))
                await asyncio.sleep(0.001)
                task.cancel()
            await llm.complete("c", max_tokens=1)
            return llm.stats()

    stats = asyncio.run(main())
    assert (stats.running, stats.queued) == (0, 0)


def test_a_stalled_reader_holds_up_nobody_and_loses_nothing(new_llm):
    llm = new_llm(sequences=1, speculate=False)
    stalled = llm.stream_complete([65], max_tokens=500, logits_processor=counting())
    assert len(llm.complete("b", max_tokens=5).tokens) == 5
    assert llm.stats().generated_tokens == 64 + 5
    assert "".join(event.text for event in stalled) == stalled.result.text
    assert len(stalled.result.text) == 500


def test_a_higher_priority_goes_first(new_llm):
    llm, order = new_llm(sequences=1, dispatch="manual"), []
    streams = [
        llm.stream_complete(
            [n], max_tokens=1, priority=p, logits_processor=lambda t, _: order.append(t[0])
        )
        for n, p in enumerate([0, -1, 0, 5])
    ]
    llm.dispatch()
    list(map(finish, streams))
    assert order == [3, 0, 2, 1]


def test_a_full_queue_refuses_at_once_and_recovers(new_llm):
    llm = new_llm(sequences=1, max_queue=2, dispatch="manual")
    streams = [llm.stream_complete("a", max_tokens=1) for _ in range(3)]
    with pytest.raises(ll.OverloadedError, match="3 requests"):
        llm.complete("a")
    llm.dispatch()
    list(map(finish, streams))
    llm.stream_complete("a").close()


def test_a_refused_request_opens_no_place_in_the_queue(new_llm):
    llm = new_llm(sequences=1, max_queue=0, dispatch="manual")
    with llm.stream_complete("a"):
        for _ in range(3):
            with pytest.raises(ll.OverloadedError):
                llm.stream_complete("a")
            llm.clear_cache()  # Waits until the engine has seen all that was posted.
        assert llm.stats().requests == 1


def test_closing_from_another_thread_or_a_callback_fails_the_waiters(new_llm):
    llm = new_llm(dispatch="manual")
    with ThreadPoolExecutor(3) as pool:
        waiters = [pool.submit(llm.complete, "a") for _ in range(3)]
        until(lambda: llm.stats().requests == 3)
        llm.close()
    assert [type(waiter.exception()) for waiter in waiters] == [ll.ClosedError] * 3
    llm = new_llm()
    with pytest.raises(ll.ClosedError):
        llm.complete("a", logits_processor=lambda *_: llm.close())


def test_a_blocking_call_from_the_engines_thread_raises_at_once(new_llm):
    llm = new_llm()
    with pytest.raises(ll.StateError, match="engine's thread"):
        llm.complete("a", logits_processor=lambda *_: llm.complete("b"))


def test_eight_sequences_read_from_eight_threads_share_batches(new_context, kind, monkeypatch):
    # On a loaded machine a thread may be late by more than a batch would ever wait.
    monkeypatch.setattr("llamaloom.engine.scheduling.dispatch._GRACE_SECONDS", 1.0)
    # No batch waits for a reader's first request, and 50 steps can end before a thread starts.
    asked, pull = set(), Engine.pull
    monkeypatch.setattr(Engine, "pull", lambda engine, job: (pull(engine, job), asked.add(job)))
    options = {"max_tokens": 50, "logits_processor": lambda *_: until(lambda: len(asked) == 8)}
    context = new_context(kind, sequences=8)
    streams = [context.sequence().generate(noise(5, seed), **options) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda stream: len(list(stream)), streams)) == [50] * 8
    assert context.stats().steps < 100
