"""What the host does in a step, and when."""

import asyncio
import sys

import pytest

from llamaloom.api.drivers.flow import run_async, wait_for
from llamaloom.engine.jobs.completion import Completion
from llamaloom.engine.jobs.generation import GenerationConfig
from llamaloom.engine.jobs.job import JobConfig
from llamaloom.engine.kv import trie
from llamaloom.engine.profile import CPU, GPU
from llamaloom.engine.sampling.sampler import Sampling
from llamaloom.engine.speculation.suffix import _Search
from llamaloom.host.wakeups import wake
from tests.engine.fake import BOS, END, FakeBackend, drain, make_core
from tests.engine.solo import Pattern

HOT = Sampling(seed=1, temperature=5, banned=(BOS, END))


def add(core, prompt, *, streaming=False, drafts=False, **options):
    generation = GenerationConfig(**{"sampling": HOT, "max_tokens": 6, **options})
    proposers = core.scheduler.speculator.proposers if drafts else ()
    job = Completion(
        core.workspace, prompt, JobConfig(), generation, proposers=proposers, streaming=streaming
    )
    core.add(job)
    return job


def steps(core, count):
    for _ in range(count):
        core.step(core.ready())


def test_a_step_samples_all_its_requests_in_one_pass(monkeypatch):
    core, passes = make_core(FakeBackend(slots=8, cells=256), max_running=8), []
    sampler, prepare = core.workspace.sampler, core.workspace.sampler.prepare
    monkeypatch.setattr(sampler, "prepare", lambda d, n: passes.append(len(d)) or prepare(d, n))
    for seed in range(8):
        add(core, [seed])
    drain(core)
    assert passes == [8] * 6


@pytest.mark.parametrize("overlaps", [True, False])
def test_masks_and_wakeups_fall_inside_the_next_batch_where_the_device_works_alone(overlaps):
    backend, seen = FakeBackend(), []
    backend.overlaps = overlaps

    class Watched(Pattern):
        def mask(self):
            seen.append(("mask", backend.launched is not None))
            return super().mask()

    core, pattern = make_core(backend), Watched((None,) * 9)
    job = add(core, [1], streaming=True, constraint=lambda: pattern)
    job.mailbox.news().when_done(
        lambda: wake(lambda: seen.append(("woken", backend.launched is not None)))
    )
    steps(core, 1)
    assert len(seen) == (1 if overlaps else 2)
    steps(core, 1)
    assert seen == [("mask", overlaps), ("woken", overlaps), ("mask", overlaps)]


def test_an_event_loop_is_woken_once_for_all_the_streams_of_a_step():
    async def main():
        core, posts = make_core(FakeBackend(slots=8, cells=256), max_running=8), []
        loop = asyncio.get_running_loop()
        loop.call_soon_threadsafe = lambda call: posts.append(loop.call_soon(call))
        jobs = [add(core, [seed], streaming=True) for seed in range(8)]
        readers = [asyncio.create_task(run_async(wait_for(job.mailbox.news()))) for job in jobs]
        await asyncio.sleep(0)
        steps(core, 1)
        await asyncio.gather(*readers)
        return len(posts)

    assert asyncio.run(main()) == 1


def test_in_a_crowd_only_a_request_whose_last_guess_came_true_is_asked(monkeypatch):
    asked, offer = [], _Search.draft
    monkeypatch.setattr(_Search, "draft", lambda d, n: asked.append(d) or offer(d, n))
    core = make_core(FakeBackend(slots=8, cells=256, batch_size=64), max_running=8)
    core.scheduler.speculator.throttle.costs.seconds = lambda rows: rows

    def says(following):
        def processor(tokens, logits):
            logits[following(tokens)] += 100

        return Sampling(processor=processor)

    looping = add(core, [1, 1], drafts=True, sampling=says(lambda _: 1))
    for _ in range(7):
        add(core, [0, 1], drafts=True, sampling=says(len))
    search = looping.proposers[0]._searches[looping]
    drain(core)
    assert set(asked) == {search}


@pytest.mark.parametrize("cached", [True, False])
def test_admitting_a_request_compares_as_many_prompts_in_a_large_wave_as_in_a_small(cached):
    def comparisons(count):
        backend = FakeBackend(slots=count + 2, cells=2000, batch_size=128)
        core, calls = make_core(backend, context_size=1100, max_running=count), []
        if cached:
            add(core, [5] * 1000)
            drain(core)
        for n in range(count):
            add(core, [5] * 1000 + [n // 10, n % 10, 0], max_tokens=1)
        code = trie.common_length.__code__
        sys.setprofile(lambda f, event, _: event == "call" and f.f_code is code and calls.append(0))
        try:
            drain(core)
        finally:
            sys.setprofile(None)
        assert core.workspace.stats.cached_tokens >= 1000 * (count - 1)
        return len(calls) / count

    assert comparisons(60) < 1.5 * comparisons(12) < 30


@pytest.mark.parametrize(
    "profile, row_seconds, rows",
    [(CPU, 1e-6, 64), (GPU, 1e-2, 64), (GPU, 3e-4, 256), (GPU, 0, 512)],
)
def test_a_prompt_beside_a_stream_gets_the_rows_that_fit_the_time(profile, row_seconds, rows):
    backend = FakeBackend(cells=1000, batch_size=512)
    core = make_core(backend, context_size=900, profile=profile)
    core.scheduler.speculator.throttle.costs.seconds = lambda count: count * row_seconds
    add(core, [1], streaming=True)
    steps(core, 1)
    add(core, [2] * 800)
    steps(core, 1)
    assert sum(len(span.tokens) for span in backend.batches[-1]) == rows


def test_a_draft_must_also_pay_for_a_change_of_shape(monkeypatch):
    def proposed(reshape_seconds):
        core = make_core(FakeBackend())
        monkeypatch.setattr(type(core.runner), "reshape_seconds", reshape_seconds)
        core.scheduler.speculator.throttle.costs.seconds = lambda rows: 1 + rows / 100
        add(core, [1] * 9, drafts=True, sampling=Sampling(bias=lambda: {1: 100.0}))
        drain(core)
        return core.workspace.stats.drafts.proposed

    assert proposed(0.0) > proposed(10.0) == 0
