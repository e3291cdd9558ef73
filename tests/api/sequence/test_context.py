import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.native.context import NativeContext
from llamaloom.runtime import sizing
from tests.api.scripts import noise, until
from tests.support.tiny_models import write_adapter


@pytest.mark.parametrize(
    "asked, size",
    [(300, 300), ((100, 700), 700), (range(100, 701), 700), ("auto", 4096), ((100, 10**9), 4096)],
)
def test_context_size_takes_a_number_a_range_or_auto(new_context, asked, size):
    assert new_context(context_size=asked).context_size == size


@pytest.mark.parametrize(
    "options",
    [
        {"context_size": 0},
        {"context_size": (9, 3)},
        {"context_size": "big"},
        {"context_size": 600, "pool_size": 300},
        {"sequences": 0},
        {"sequences": 257},
        {"batch_size": 0},
        {"threads": 0},
        {"threads": (1, 2)},
        {"key_type": "q3"},
        {"flash_attention": "yes"},
        {"batching": "random"},
        {"dispatch": -1},
        {"on_close": 1},
    ],
)
def test_a_bad_option_is_refused(new_context, options):
    with pytest.raises(ll.InputError):
        new_context(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 3, "sequences": 256},
        {"batch_size": 8192, "context_size": 64},
        {"context_size": 50, "sequences": 1},
        {"flash_attention": False},
        {"flash_attention": True, "full_window": True},
        {"key_type": "dominant", "value_type": "dominant"},
        {"threads": (2, 1)},
    ],
)
def test_options_change_no_result(new_context, kind, fresh_logits, options):
    logits = new_context(kind, **options).sequence().logits(noise(50))
    np.testing.assert_allclose(logits, fresh_logits(kind, noise(50)), atol=2e-2)


def test_a_quantized_cache_is_smaller(smol_model):
    def size(kind):
        with smol_model.context(threads=1, key_type=kind, value_type=kind) as context:
            (seq := context.sequence()).feed(noise(8))
            return context.state_size() if seq.tokens else 0

    assert size("dominant") == size("q8_0") == pytest.approx(size("f16") * 8.5 / 16, rel=0.05)


@pytest.mark.usefixtures("cpu_sizes")
def test_it_reports_its_size_threads_and_timings(new_context):
    context, during = new_context(context_size=300, sequences=2, track_performance=True), []
    seq = context.sequence()
    list(
        seq.generate(
            noise(20), max_tokens=4, logits_processor=lambda *_: during.append(context.threads)
        )
    )
    timings = context.timings()
    assert (context.allocated_size, context.pool_size, context.sequences_left) == (512, 600, 1)
    assert (timings.batched_tokens, timings.single_tokens, during) == (20, 3, [1] * 4)
    until(lambda: context.threads == 0)
    with pytest.raises(ll.StateError, match="track_performance"):
        new_context().timings()


def test_auto_fits_the_free_memory_and_an_explicit_size_is_refused(new_context, monkeypatch):
    for module in ("runtime.sizing", "host.reservations"):
        monkeypatch.setattr(f"llamaloom.{module}.available_ram", lambda: 6_000_000)
    assert 256 <= new_context().context_size < 4096
    with pytest.raises(ll.InsufficientMemoryError, match="8,192 tokens needs about"):
        new_context(context_size=8192)
    assert new_context(context_size=8192, check_memory=False).allocated_size == 8192


def test_a_size_that_no_machine_has_is_refused(new_context):
    with pytest.raises(ll.InsufficientMemoryError):
        new_context(context_size=10**10)


def test_a_failed_creation_shrinks_by_16_percent_and_retries(new_context, monkeypatch):
    tried = []

    def picky(model, params):
        tried.append(params.pool_size)
        if params.pool_size > 3000:
            raise ll.InsufficientMemoryError("No.")
        return NativeContext(model, params)

    monkeypatch.setattr(sizing, "NativeContext", picky)
    assert new_context(sequences=1).context_size == 2889
    assert tried == [4096, 3440, 2889]
    assert new_context(sequences=1, shrink=0.5).context_size == 2048
    for options in ({"retries": 1}, {"retries": 0}, {"context_size": (3500, 4096)}):
        with pytest.raises(ll.InsufficientMemoryError):
            new_context(sequences=1, **options)


def feed_together(context, counts, **options):
    with ThreadPoolExecutor(len(counts)) as pool:
        calls = []
        for count in counts:
            calls.append(pool.submit(context.sequence().feed, noise(count), **options))
            until(lambda: context.stats().requests == len(calls))
        context.dispatch()
        return [call.exception() for call in calls]


def test_a_users_policy_plans_the_batches(new_context):
    seen = []

    def last_first(demands, budget):
        seen.append([demand.tokens for demand in demands])
        return {demands[-1].id: min(10, demands[-1].tokens)}

    assert (
        feed_together(new_context(batching=last_first, dispatch="manual"), [10, 20]) == [None] * 2
    )
    assert seen == [[10, 20], [10, 10], [10]]


@pytest.mark.parametrize("plan", [{}, {99: 1}, {0: 11}, {0: -1}, None, {0: 1.5}])
def test_a_bad_plan_fails_the_call_and_feeds_nothing(new_context, plan):
    seq = new_context(batching=lambda *_: plan).sequence()
    with pytest.raises(ll.InputError, match="policy"):
        seq.feed(noise(10))
    assert seq.tokens == []


@pytest.mark.parametrize("dispatch", ["manual", 3600, lambda demands: len(demands) == 3])
def test_held_back_work_goes_in_one_batch(new_context, dispatch):
    context = new_context(dispatch=dispatch)
    assert feed_together(context, [5, 6, 7]) == [None] * 3
    assert context.stats().steps == 1


def test_a_gather_delay_runs_out_by_itself(new_context):
    assert new_context(dispatch=0.01).sequence().logits([65]).shape == (260,)


def test_the_thread_limit_caps_a_context(new_context):
    context, during = new_context(threads=2), []
    ll.set_thread_limit(1)
    try:
        next(
            context.sequence().generate(
                [65], logits_processor=lambda *_: during.append(context.threads)
            )
        )
    finally:
        ll.set_thread_limit(None)
    assert during == [1]


def test_a_dropped_context_stops_its_thread(tiny_models):
    before = set(threading.enumerate())
    tiny_models["attention"].context().sequence().feed([65])
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before)


class TestAdapters:
    @pytest.fixture
    def paths(self, tmp_path):
        return [write_adapter(tmp_path / f"{seed}.gguf", seed=seed) for seed in range(2)]

    def test_scales_add_up_and_zero_is_none(self, fresh_logits, new_context, paths):
        def logits(lora):
            return fresh_logits("attention", noise(20), lora=lora)

        a, b = paths
        distinct = [logits(lora) for lora in (None, a, b, (a, 0.5), {a: 1, b: 1})]
        assert all(np.abs(x - y).max() > 0.05 for i, x in enumerate(distinct) for y in distinct[:i])
        np.testing.assert_array_equal(logits((a, 0)), distinct[0])
        np.testing.assert_array_equal(logits([(a, 0.5), (a, 0.5)]), distinct[1])
        np.testing.assert_array_equal(new_context(lora=a).sequence().logits(noise(20)), distinct[1])

    def test_state_is_never_shared_across_adapters(self, new_llm, paths):
        options = {"max_tokens": 6, "logprobs": 0}
        loras = [(paths[0], 1), (paths[0], 0), paths[1], (paths[0], 1)]
        requests = [ll.Request(noise(30), lora=lora) for lora in loras]
        rows = list(new_llm().map(requests, template=False, **options))
        for row, lora in zip(rows, loras, strict=True):
            cold = new_llm().complete(noise(30), lora=lora, **options)
            assert row.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=1e-2)
        assert [row.usage.cached_tokens for row in rows] == [0, 0, 0, 29]

    def test_a_call_with_another_adapter_recomputes_the_sequence(
        self, new_context, fresh_logits, paths
    ):
        seq = new_context().sequence()
        seq.feed(noise(20))
        expected = fresh_logits("attention", noise(20), lora=paths[0])
        np.testing.assert_allclose(seq.logits(lora=paths[0]), expected, atol=1e-2)

    def test_it_is_loaded_once_with_progress_and_freed_when_unused(self, tiny_paths, paths):
        reports = []
        with ll.Model(tiny_paths["attention"], on_progress=reports.append) as model:
            with model.context(lora=paths[0]) as first, model.context(lora=str(paths[0])):
                first.sequence().feed([65])
                adapter = weakref.ref(model.adapter(paths[0]))
            assert [r.fraction for r in reports if r.stage == "adapter"] == [0, 1]
            del first
            gc.collect()
            assert adapter() is None

    def test_clearing_the_cache_frees_the_adapter_of_the_last_request(self, new_llm, paths):
        llm = new_llm()
        first = llm.complete(noise(20), max_tokens=5, lora=paths[0]).tokens
        adapter = weakref.ref(llm.model.adapter(paths[0]))
        llm.clear_cache()
        gc.collect()
        assert adapter() is None
        assert llm.complete(noise(20), max_tokens=5, lora=paths[0]).tokens == first

    def test_the_wrong_file_is_named(self, new_context, tiny_paths, paths):
        with pytest.raises(ll.ModelError, match="not a LoRA adapter"):
            new_context(lora=tiny_paths["attention"])
        with pytest.raises(ll.ModelError, match="adapter"):
            new_context("recurrent", lora=paths[0])
