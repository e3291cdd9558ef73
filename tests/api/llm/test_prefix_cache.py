import pytest

from llamaloom.native.context import NativeContext
from tests.api.llm.test_concurrency import together
from tests.api.scripts import noise


def computed_by(llm, prompt, **options):
    before = llm.stats().computed_tokens
    result = llm.complete(prompt, **{"max_tokens": 1, "speculate": False, **options})
    return llm.stats().computed_tokens - before, result


def test_a_full_hit_computes_one_token(new_llm, kind):
    llm = new_llm(kind)
    _, cold = computed_by(llm, noise(300), max_tokens=100)
    count, warm = computed_by(llm, noise(300))
    assert (count, warm.usage.cached_tokens, warm.tokens) == (1, 299, cold.tokens[:1])


@pytest.mark.parametrize(("length", "again"), [(40, 40), (41, 1 + 8), (200, 1)])
def test_a_short_prompt_gets_fewer_checkpoints_until_it_is_repeated(new_llm, length, again):
    llm = new_llm("hybrid")
    assert [computed_by(llm, noise(length))[0] for _ in range(3)] == [length, again, 1]


def test_a_changed_ending_gives_the_logits_of_a_fresh_context(new_llm, kind):
    llm, options = new_llm(kind), {"max_tokens": 1, "logprobs": 5}
    for start in ("", "x" * 100):
        llm.complete(start + "one two three", **options)
        warm, cold = (
            one.complete(start + "one two four", **options) for one in (llm, new_llm(kind))
        )
        assert dict(warm.logprobs[0].top) == pytest.approx(dict(cold.logprobs[0].top), abs=1e-2)


def test_requests_that_arrive_together_compute_their_prefix_once(new_llm, kind):
    llm = new_llm(kind, dispatch="manual", speculate=False)
    prompts = [[*noise(500), seed, *noise(39, seed)] for seed in range(32)]
    results = together(llm, prompts, max_tokens=4)
    assert llm.stats().computed_tokens == 500 + 32 * (40 + 3)
    assert sorted(result.usage.cached_tokens for result in results) == [0] + [500] * 31


def test_interleaved_conversations_compute_only_what_is_new(new_llm, kind):
    llm = new_llm(kind, sequences=4)
    talks = [[*noise(50), seed, *noise(60, seed)] for seed in range(12)]
    for turn in range(4):
        for talk in talks:
            count, result = computed_by(llm, talk, max_tokens=5)
            assert turn == 0 or count == 1 + 10 + 4
            talk += result.tokens + noise(10, turn)


def test_a_template_that_rewrites_the_end_of_its_prompt_still_hits(new_llm):
    llm = new_llm("hybrid")
    llm.complete(noise(300), max_tokens=20)
    assert computed_by(llm, noise(300)[:296] + [1] * 10)[0] <= 10 + 8


def test_evicted_prefixes_come_back_from_host_memory(new_llm, kind):
    llm = new_llm(kind, pool_size=256, sequences=1)
    for seed in range(6):
        llm.complete(noise(200, seed), max_tokens=1)
    assert llm.stats().cache_bytes > 0
    assert [computed_by(llm, noise(200, seed))[0] for seed in range(6)] == [1] * 6


def test_host_memory_stays_under_its_limit_and_the_oldest_goes_first(new_llm):
    llm = new_llm(pool_size=256, cache_bytes=250_000)
    for seed in range(6):
        llm.complete(noise(200, seed), max_tokens=1)
        assert llm.stats().cache_bytes <= 250_000
    assert (computed_by(llm, noise(200, 4))[0], computed_by(llm, noise(200, 0))[0]) == (1, 200)


def test_salts_keep_tenants_apart_and_the_cache_can_be_cleared(new_llm):
    llm = new_llm()
    counts = [computed_by(llm, noise(50), cache_salt=salt)[0] for salt in ("a", "b", None, "a")]
    llm.clear_cache()
    assert llm.stats().used_cells == 0
    assert [*counts, computed_by(llm, noise(50))[0]] == [50, 50, 50, 1, 50]


@pytest.mark.usefixtures("cpu_sizes")
def test_the_pool_grows_as_it_is_needed_and_keeps_what_it_holds(new_llm, kind):
    llm = new_llm(kind)
    first = llm.stats().allocated_cells
    for seed in range(3):
        llm.complete(noise(700, seed), max_tokens=1)
    count, warm = computed_by(llm, noise(700, 0), logprobs=0)
    cold = new_llm(kind).complete(noise(700, 0), max_tokens=1, logprobs=0)
    assert count == 1
    assert warm.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=1e-2)
    assert kind == "recurrent" or first < 2100 <= llm.stats().allocated_cells


@pytest.mark.usefixtures("cpu_sizes")
def test_a_bulk_job_fills_neither_the_pool_nor_host_memory(new_llm):
    llm = new_llm(sequences=4)
    rows = [[*noise(1500), *noise(100, seed)] for seed in range(1, 60)]
    assert len(list(llm.map(rows, template=False, max_tokens=2))) == 59
    # A pool under 2,048 cells may grow by half once more. Keeping every slot full takes 3,500.
    assert llm.stats().allocated_cells <= 3072
    assert llm.stats().cache_bytes == 0


def test_conversations_behind_a_long_system_prompt_are_kept_once_they_show(new_llm):
    llm = new_llm(sequences=4)
    talks = [[*noise(1500), *noise(100, seed)] for seed in range(1, 40)]
    for turn in range(3):
        for talk in talks:
            count, result = computed_by(llm, talk)
            assert turn < 2 or count == 1 + 20
            talk += result.tokens + noise(20, turn)


@pytest.mark.parametrize("openings", [16, 8])
@pytest.mark.usefixtures("cpu_sizes")
def test_the_pool_grows_once_for_a_wave_of_requests_before_they_fill_it(
    new_llm, monkeypatch, openings
):
    llm, grow, copied = new_llm(dispatch="manual"), NativeContext.grow, []

    def watched(backend, cells):
        copied.append(llm.stats().computed_tokens)
        return grow(backend, cells)

    monkeypatch.setattr(NativeContext, "grow", watched)
    # Where two share an opening, one waits a step for the other.
    prompts = [[*noise(500), *[seed % openings] * 8, *noise(32, seed)] for seed in range(16)]
    together(llm, prompts, max_tokens=64)
    assert copied == [512]


@pytest.mark.usefixtures("cpu_sizes")
def test_text_that_waiting_requests_share_is_counted_once_when_the_pool_grows(new_llm):
    llm, system = new_llm(dispatch="manual"), noise(300)
    others = [noise(40, 1), [*system, *noise(20, 2)]]
    together(llm, [*others, *[[*system, *noise(600, 3)]] * 14], max_tokens=4)
    assert llm.stats().allocated_cells <= 2048


@pytest.mark.parametrize(("salt", "continues"), [("a", True), ("b", False)])
def test_a_prompt_continues_only_one_with_the_same_salt(new_llm, salt, continues):
    llm = new_llm()
    llm.complete(noise(100), max_tokens=1, cache_salt="a")
    llm.complete([*noise(100), *noise(40, 1)], max_tokens=1, cache_salt=salt)
    assert llm._requests.runtime.engine.core.scheduler.cache.conversations.active == continues
