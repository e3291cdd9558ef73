from hypothesis import given
from hypothesis import strategies as st

from llamaloom.core.branches import Text, branches, windows
from llamaloom.core.scheduler import Demand, checked_plan, fair, fifo
from llamaloom.core.tiling import Pass, Run, passes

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


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), max_size=6))
def test_branches_read_each_token_once_and_no_prefix_twice(tails):
    texts = [Text([7, 7, *tail], 2) for tail in tails]
    read = [
        (index, tuple(branch.tokens[: position + 1]))
        for branch in branches(texts)
        for position, indexes in branch.readers.items()
        for index in indexes
    ]
    wanted = [
        (i, tuple(t.tokens[:end])) for i, t in enumerate(texts) for end in range(2, len(t.tokens))
    ]
    assert sorted(read) == sorted(wanted)
    assert sum(len(b.readers) for b in branches(texts)) == len({prefix for _, prefix in wanted})


@given(st.integers(2, 60), st.integers(2, 12), st.integers(1, 12))
def test_windows_score_every_token_but_the_first_once(count, size, stride):
    found = windows(list(range(count)), size, min(stride, size), None)
    assert [token for text in found for token in text.tokens[text.start :]] == list(range(1, count))
    assert all(len(text.tokens) <= size + 1 and text.start >= 1 for text in found)


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 900)), min_size=1, max_size=20))
def test_passes_hold_every_run_once(shapes):
    runs = [Run(rows, rows + before, before // 2) for rows, before in shapes]
    assert sorted(i for one in passes(runs, 9000, 100) for i in one.runs) == list(range(len(runs)))


def test_prompts_are_tiled_apart_from_the_single_rows_of_long_sequences():
    generating, prompts = [Run(1, 1500, 500)] * 15, [Run(40, 540, 500)] * 3
    assert passes(generating + prompts, 16000, 4000) == [
        Pass([15, 16, 17], True),
        Pass(list(range(15))),
    ]
    assert len(passes(generating + prompts, 16000, 1e9)) == 1
