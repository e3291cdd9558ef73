from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from llamaloom.engine.scheduling.fair_share import beyond_share, next_in_turn
from llamaloom.engine.scheduling.policies import Demand, checked_plan, fair


@dataclass(frozen=True)
class Job:
    id: int
    caller: int | None = None
    priority: int = 0

    @property
    def rank(self):
        return -self.priority, self.id


def test_a_caller_that_holds_nothing_goes_before_those_that_came_earlier():
    waiting = [Job(9, 1, priority=1), Job(2, 1), Job(3, 1), Job(4, 2), Job(5, 2), Job(6)]
    assert [job.id for job in next_in_turn(waiting, [Job(1, 1)], 5)] == [9, 4, 6, 5, 2]


def test_jobs_with_no_caller_keep_their_order_and_only_the_first_are_looked_at():
    waiting = iter(map(Job, range(100)))
    assert [job.id for job in next_in_turn(waiting, [Job(-1), Job(-2)], 3)] == [0, 1, 2]
    assert next(waiting).id == 3


def test_only_a_caller_with_two_more_gives_up_a_sequence():
    running = [Job(0, 1), Job(1, 1), Job(2, 2), Job(3), Job(4), Job(5)]
    assert beyond_share(Job(6, 3), running) == beyond_share(Job(6), running) == running[:2]
    assert beyond_share(Job(6, 2), running) == beyond_share(Job(6, 3, -1), running) == []


def test_further_choices_are_slowed_only_beside_a_lone_request():
    choices = [Demand(index, 1, generating=True, caller=index % 2) for index in range(14)]
    assert len(fair(choices, 512)) == 14
    assert set(fair([*choices, Demand(14, 30, caller=2)], 512)) == {0, 1, 2, 3, 14}


@given(st.lists(st.tuples(st.integers(1, 900), st.sampled_from([None, 0, 1, 2])), min_size=1))
def test_every_callers_oldest_generation_goes_on(wishes):
    demands = [
        Demand(index, tokens, generating=tokens < 3, caller=caller)
        for index, (tokens, caller) in enumerate(wishes)
    ]
    plan = checked_plan(fair(demands, 512), demands, 512)
    oldest = {demand.caller: demand for demand in reversed(demands)}.values()
    assert all(demand.id in plan for demand in oldest if demand.generating)
