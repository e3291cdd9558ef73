import pytest

from llamaloom.engine.engine import Engine
from llamaloom.engine.jobs.completion import Completion
from llamaloom.engine.jobs.generation import GenerationConfig
from llamaloom.engine.jobs.job import JobConfig
from llamaloom.engine.kv.shift import Shift
from llamaloom.engine.sampling.sampler import Sampling
from llamaloom.engine.scheduling.policies import fifo
from llamaloom.engine.speculation.draft_model import DraftModel
from llamaloom.engine.speculation.predictor import UserProposer
from llamaloom.errors import ComputeError, InsufficientMemoryError
from tests.engine.fake import BOS, END, KINDS, SIZE, FakeBackend, drain, make_core, make_runner
from tests.engine.solo import Oracle, solo

GENERATION = GenerationConfig(max_tokens=5)
ENDLESS = GenerationConfig(max_tokens=8, sampling=Sampling(banned=(END,)))
SHIFTS = JobConfig(overflow=Shift(size=9))


def submit(core, prompt):
    core.add(job := Completion(core.workspace, prompt, JobConfig(), GENERATION))
    return job.mailbox.outcome


def test_a_failed_batch_fails_its_requests_and_leaves_nothing_behind():
    backend = FakeBackend()
    core = make_core(backend, max_running=1)
    failed, queued = submit(core, [1, 2, 3]), submit(core, [1, 2, 3])
    backend.faults = 1
    drain(core)
    assert "lost" in str(failed.exception(0))
    assert queued.result(0).tokens == solo([1, 2, 3], GENERATION, JobConfig(), 40)[0]
    assert core.workspace.memory.ledger.used == backend.used


def test_a_failed_batch_spares_running_requests_that_were_not_in_it():
    backend = FakeBackend(slots=6, cells=200)
    core = make_core(backend, max_running=6, policy=fifo)
    prompts = [[n] * 20 for n in range(6)]
    failed, *others = (submit(core, prompt) for prompt in prompts)
    backend.faults = 1
    drain(core)
    assert "lost" in str(failed.exception(0))
    for prompt, outcome in zip(prompts[1:], others, strict=True):
        assert outcome.result(0).tokens == solo(prompt, GENERATION, JobConfig(), 40)[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
def test_a_request_that_makes_nan_harms_no_other(kind, overlaps, ending):
    backend = FakeBackend(kind, slots=5, cells=200, batch_size=8)
    backend.poison, backend.overlaps = BOS, overlaps
    core = make_core(backend, max_running=4)
    clean = GenerationConfig(max_tokens=6, sampling=Sampling(banned=(BOS, END)))

    def start(prompt):
        core.add(job := Completion(core.workspace, prompt, JobConfig(), clean))
        return job

    bad, good = start([1, 2, BOS, *STEM * 3]), [start([1, 2, *STEM * 2]), start(STEM * 2)]
    while not backend.spoiled:
        core.step(core.ready())
    if ending == "is cancelled":
        core.fail([bad], ComputeError)
    good += [start([3]), start([1, 2, 3])]
    drain(core)
    good.append(start([1, 2, 4]))
    drain(core)
    assert type(bad.mailbox.outcome.exception(0)) is ComputeError
    for job in good:
        assert job.mailbox.outcome.result(0).tokens == solo(job._input, clean, JobConfig(), 40)[0]
    assert core.workspace.memory.ledger.used == backend.used


def test_a_backend_that_never_has_room_is_an_error_and_no_hang():
    backend = FakeBackend()
    core = make_core(backend)
    outcomes = [submit(core, [n]) for n in range(2)]
    backend.refusals = 10**9
    drain(core)
    assert [type(outcome.exception(0)) for outcome in outcomes] == [InsufficientMemoryError] * 2


def test_a_pool_that_loses_its_state_as_it_grows_replays():
    backend = FakeBackend(cells=4, pool_size=64)
    grow = backend.grow
    backend.grow = lambda cells: not grow(cells)
    core = make_core(backend)
    outcome = submit(core, [1, 2, 3])
    core.step(core.ready())
    submit(core, [4] * 20)
    drain(core)
    assert outcome.result(0).tokens == solo([1, 2, 3], GENERATION, JobConfig(), 40)[0]
    assert core.workspace.stats.replayed_tokens > 0


METHODS = (
    *("launch", "collect", "set_adapters", "set_threads", "clear", "grow"),
    *("copy", "save", "saved_size", "load", "truncate", "can_truncate", "can_shift", "shift"),
)
STEM = [1, 2, 3, 4, 5, 6, 7, 8]


def busy_day(core):
    """Requests that share, draft, shift, grow the pool, and go to the host and come back."""
    jobs = []
    own = [[seed, *[9 - seed, seed] * 10] for seed in range(4)]
    for wave in ([[*STEM, 1], [*STEM, 2], [*STEM[:3], 9, 9]], own, [[*p, 1] for p in own]):
        for prompt in wave:
            proposers = [UserProposer(Oracle(3, 1, banned=(END,)), SIZE)]
            jobs.append(Completion(core.workspace, prompt, SHIFTS, ENDLESS, proposers=proposers))
            core.add(jobs[-1])
        drain(core)
    return jobs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", METHODS)
def test_any_method_of_the_backend_may_fail_and_the_engine_goes_on(kind, method):
    for after, times in [(0, 1), (1, 1), (2, 2), (5, 1), (11, 3)]:
        backend = FakeBackend(kind, slots=3, cells=12, pool_size=90)
        core = make_core(backend, context_size=26)
        left = backend.fail(method, after, times)
        jobs = busy_day(core)
        left.clear()
        later = busy_day(core)
        assert not any(job.error for job in later)
        # Only the batch in hand is lost with its device, and only a request that needs more cells.
        assert method in METHODS[:6] or not any(job.error for job in jobs)
        for job in (job for job in jobs + later if not job.error):
            assert job.output == solo(job._input, ENDLESS, SHIFTS, 26)[0]
        core.scheduler.cache.clear()
        assert core.workspace.memory.ledger.used == backend.used == 0


@pytest.mark.parametrize("method", METHODS)
def test_the_busy_day_reaches_every_method(method):
    reached = []
    for kind in KINDS:
        backend = FakeBackend(kind, slots=3, cells=12, pool_size=90)
        left = backend.fail(method)
        busy_day(make_core(backend, context_size=26))
        reached.append(not left)
    assert any(reached)


@pytest.mark.parametrize("method", ["state_size", "timings", "close"])
def test_a_failed_question_or_close_reaches_only_its_caller(method):
    backend = FakeBackend()
    backend.state_size = backend.timings = lambda: 0
    backend.fail(method)
    engine = Engine(make_core(backend), 4, "immediate")
    if method != "close":
        assert type(getattr(engine, method)().exception(60)) is MemoryError
        assert getattr(engine, method)().result(60) == 0
    engine.close()
    engine.join()
    assert engine.stopped


def cached(backend, **options):
    core = make_core(backend, **options)
    submit(core, [1, 2] * 10)
    drain(core)
    assert len(core.scheduler.cache.entries) == 1
    return core


def test_an_entry_that_cannot_be_parked_is_dropped():
    core = cached(backend := FakeBackend())
    backend.fail("save")
    assert core.scheduler.cache.evict()
    assert (core.scheduler.cache.entries, core.scheduler.cache.host_bytes, backend.used) == (
        set(),
        0,
        0,
    )


def test_an_entry_larger_than_the_cache_is_never_copied():
    core = cached(backend := FakeBackend(), cache_bytes=50)
    unused = backend.fail("save")
    assert core.scheduler.cache.evict()
    assert unused
    assert not core.scheduler.cache.entries


@pytest.mark.parametrize("method", ["launch", "collect", "set_threads", "truncate", "clear"])
def test_a_draft_model_that_fails_drafts_nothing_and_then_drafts_again(method):
    small = FakeBackend(slots=2)
    sizes = {"context_size": 40, "vocabulary_size": SIZE, "target_size": SIZE}
    draft = DraftModel(small, make_runner(), **sizes, confidence=0, weight=0)
    core = make_core(FakeBackend(), draft=draft)
    core.scheduler.speculator.throttle.costs.seconds = lambda rows: 1 + rows / 100
    left = small.fail(method)
    for prompt in ([1, 2], [3], [4, 5], [6]):
        proposers = core.scheduler.speculator.proposers
        job = Completion(core.workspace, prompt, JobConfig(), ENDLESS, proposers=proposers)
        core.add(job)
        drain(core)
        outcome = job.mailbox.outcome.result(0)
        assert outcome.tokens == solo(prompt, ENDLESS, JobConfig(), 40)[0]
    assert not left
    assert outcome.drafts.accepted > 0
