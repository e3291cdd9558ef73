from llamaloom.engine.jobs.completion import Completion
from llamaloom.engine.jobs.generation import GenerationConfig
from llamaloom.engine.jobs.job import JobConfig
from llamaloom.errors import InsufficientMemoryError
from tests.engine.fake import FakeBackend, drain, make_batcher
from tests.engine.solo import solo

GENERATION = GenerationConfig(max_tokens=5)


def submit(batcher, prompt):
    batcher.add(job := Completion(batcher.workspace, prompt, JobConfig(), GENERATION))
    return job.mailbox.outcome


def test_a_failed_batch_fails_its_requests_and_leaves_nothing_behind():
    backend = FakeBackend()
    batcher = make_batcher(backend, max_running=1)
    failed, queued = submit(batcher, [1, 2, 3]), submit(batcher, [1, 2, 3])
    backend.faults = 1
    drain(batcher)
    assert "lost" in str(failed.exception(0))
    assert queued.result(0).tokens == solo([1, 2, 3], GENERATION, JobConfig(), 40)[0]
    assert batcher.workspace.memory.ledger.used == backend.used


def test_a_backend_that_never_has_room_is_an_error_and_no_hang():
    backend = FakeBackend()
    batcher = make_batcher(backend)
    outcomes = [submit(batcher, [n]) for n in range(2)]
    backend.refusals = 10**9
    drain(batcher)
    assert [type(outcome.exception(0)) for outcome in outcomes] == [InsufficientMemoryError] * 2


def test_a_pool_that_loses_its_state_as_it_grows_replays():
    backend = FakeBackend(cells=4, pool_size=64)
    grow = backend.grow
    backend.grow = lambda cells: not grow(cells)
    batcher = make_batcher(backend)
    outcome = submit(batcher, [1, 2, 3])
    batcher.step(batcher.ready())
    submit(batcher, [4] * 20)
    drain(batcher)
    assert outcome.result(0).tokens == solo([1, 2, 3], GENERATION, JobConfig(), 40)[0]
    assert batcher.workspace.stats.replayed_tokens > 0
