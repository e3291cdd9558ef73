"""Beside a device that works alone, steps follow one another before their tokens are committed."""

import pytest

from llamaloom.engine.jobs.job import JobConfig
from llamaloom.engine.sampling.sampler import Sampling
from tests.engine.fake import BOS, END, KINDS, FakeBackend, drain, make_core
from tests.engine.solo import solo
from tests.engine.test_step import HOT, add


def open_core(kind="attention", loops=True):
    backend = FakeBackend(kind, slots=8, cells=512, batch_size=64)
    backend.overlaps = True
    core = make_core(backend, context_size=64, max_running=8)
    if not loops:
        core.workspace.sampler.loops = None
    return core, backend


def assert_equals_solo(job, prompt):
    outcome = job.mailbox.outcome.result(0)
    expected = solo(prompt, job.generation, JobConfig(), 64)
    assert (outcome.tokens, outcome.text, outcome.reason) == expected


@pytest.mark.parametrize("loops", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_committed_while_the_next_batch_runs_and_no_row_is_wasted(kind, loops):
    core, backend = open_core(kind, loops)
    jobs, beside = [add(core, [n, 1], max_tokens=20) for n in range(5)], []
    deliver = jobs[0]._deliver
    jobs[0]._deliver = lambda *given: beside.append(backend.launched is not None) or deliver(*given)
    drain(core)
    assert beside == [False, *[True] * 18, False] or (kind != "attention" and sum(beside) >= 17)
    assert core.workspace.stats.computed_tokens == 5 * 21
    assert core.workspace.stats.steps == len(backend.batches)
    for n, job in enumerate(jobs):
        assert_equals_solo(job, [n, 1])


def test_nothing_is_computed_past_a_stop_string_or_an_end_token():
    def rows(**options):
        core, _ = open_core()
        job = add(core, [1, 2], max_tokens=60, **options)
        drain(core)
        assert_equals_solo(job, [1, 2])
        assert 3 < len(job.output) < 60
        return core.workspace.stats.computed_tokens - 2 - len(job.output)

    text = solo([1, 2], add(open_core()[0], [1, 2], max_tokens=9).generation, JobConfig(), 64)[1]
    assert rows(stops=[text[5:]]) == 0
    assert rows(sampling=Sampling(seed=1, temperature=5, banned=(BOS,))) == 0


def test_other_work_gets_its_turn_after_the_batch_in_flight():
    core, backend = open_core()
    add(core, [1], max_tokens=50)
    launch = backend.launch

    def interrupt_the_seventh(spans):
        core.interrupted = len(backend.batches) == 6
        return launch(spans)

    backend.launch = interrupt_the_seventh
    core.step(core.ready(), 64)
    assert len(backend.batches) == core.workspace.stats.generated_tokens == 7


def test_a_request_that_copies_still_gets_its_drafts():
    core, _ = open_core()
    core.scheduler.speculator.throttle.costs.seconds = lambda rows: 1 + rows / 100
    sampling = Sampling(banned=(0, *range(2, END + 1)))
    add(core, [1], drafts=True, sampling=sampling, max_tokens=50)
    drain(core)
    assert core.workspace.stats.steps < 15


def test_a_processor_sees_each_position_once():
    core, seen = open_core()[0], []
    sampling = Sampling(banned=HOT.banned, processor=lambda tokens, _: seen.append(len(tokens)))
    add(core, [1], sampling=sampling, max_tokens=12)
    drain(core)
    assert seen == list(range(1, 13))


@pytest.mark.parametrize("method", ["launch", "collect"])
def test_a_batch_that_fails_loses_no_earlier_token_and_no_cell(method):
    core, backend = open_core()
    job = add(core, [1], max_tokens=50)
    backend.fail(method, after=5)
    drain(core)
    assert isinstance(job.mailbox.outcome.exception(0), MemoryError)
    assert len(job.output) == 5
    assert backend.used == core.workspace.memory.ledger.used == 0
    later = add(core, [1], max_tokens=9)
    drain(core)
    assert_equals_solo(later, [1])


def test_a_pool_that_could_not_grow_is_tried_again_amid_pipelined_steps():
    backend = FakeBackend(cells=2048, pool_size=4096, batch_size=64)
    backend.overlaps = True
    core = make_core(backend, context_size=1024)
    add(core, [1], max_tokens=900)
    core.step(core.ready())
    core.workspace.memory.ceiling = backend.cells
    while (ready := core.ready()) and core.workspace.memory.ceiling < backend.pool_size:
        core.step(ready, 64)
    assert 256 <= len(backend.batches) <= 256 + 64


def test_a_failure_on_the_host_leaves_no_batch_in_flight_and_no_thread_borrowed(monkeypatch):
    core, backend = open_core()
    job = add(core, [1], max_tokens=50)
    with monkeypatch.context() as patch:
        patch.setattr(core.scheduler, "schedule_ahead", lambda _: 1 / 0)
        drain(core)
    assert isinstance(job.mailbox.outcome.exception(0), ZeroDivisionError)
    assert backend.launched is None
    assert backend.used == core.runner._claim._budget._lent == 0
    later = add(core, [1], max_tokens=9)
    drain(core)
    assert_equals_solo(later, [1])
