from hypothesis import given
from hypothesis import strategies as st

from llamaloom.engine.scheduling.policies import Demand, checked_plan, fair, fifo

kinds = st.tuples(st.integers(1, 900), st.integers(0, 2), st.booleans(), st.booleans())


@given(st.lists(kinds, min_size=1, max_size=20), st.integers(1, 600))
def test_plans_are_valid_and_fair_starves_nobody(wishes, budget):
    demands = [Demand(index, *wish) for index, wish in enumerate(wishes)]
    checked_plan(fifo(demands, budget), demands, budget)
    plan = checked_plan(fair(demands, budget), demands, budget)
    prompts = [demand for demand in demands if not demand.generating]
    oldest = {demand.priority: demand for demand in reversed(prompts)}.values()
    owed = {demand.id for demand in (*oldest, *(d for d in demands if d.generating))}
    assert budget < len(demands) or owed <= set(plan)


def test_fair_serves_generation_then_priority_and_fifo_serves_arrival():
    demands = [Demand(0, 500), Demand(1, 1, generating=True), Demand(2, 500, priority=1)]
    assert fair(demands, 256) == {0: 1, 1: 1, 2: 254}
    assert fifo(demands[:2], 256) == {0: 256}
