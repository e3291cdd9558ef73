"""A new source of drafts needs nothing but the interface."""

from llamaloom.engine.speculation.proposer import Offer, Proposer
from tests.engine.fake import END, FakeBackend, drain, make_core
from tests.engine.solo import Oracle
from tests.engine.test_faults import ENDLESS
from tests.engine.test_pipelining import assert_equals_solo
from tests.engine.test_step import add


class Head(Proposer):
    """Always right, and makes its drafts only once they are wanted."""

    def __init__(self, seconds):
        self._seconds, self.batches, self.seen, self.forgotten = seconds, [], {}, []

    def offer(self, request, room):
        return Offer([1.0] * min(room.most, 3))

    def seconds(self, lengths, target):
        return self._seconds

    def propose(self, offers):
        self.batches.append(len(offers))
        oracle = Oracle(3, banned=(END,))
        return {r: oracle.predict(list(r.text_tokens), len(o.chances)) for r, o in offers.items()}

    def observe(self, request, token, forced):
        self.seen.setdefault(request, []).append(token)

    def forget(self, request):
        self.forgotten.append(request)


def run(head):
    core = make_core(FakeBackend(), draft=head)
    core.scheduler.speculator.throttle.costs.seconds = lambda rows: 1 + rows / 100
    jobs = [add(core, [n], drafts=True, sampling=ENDLESS.sampling, max_tokens=9) for n in range(2)]
    drain(core)
    for n, job in enumerate(jobs):
        assert_equals_solo(job, [n])
    assert head.seen == {job: job.output for job in jobs}
    assert head.forgotten == jobs
    return core.workspace.stats.steps


def test_a_proposer_drafts_for_all_requests_in_one_call_a_step():
    assert run(head := Head(seconds=0)) == 3
    assert head.batches == [2, 2]


def test_a_proposer_that_costs_more_than_it_saves_is_never_asked_to_propose():
    assert run(head := Head(seconds=100)) == 9
    assert head.batches == []
