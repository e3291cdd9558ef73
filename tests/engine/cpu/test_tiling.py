from hypothesis import given
from hypothesis import strategies as st

from llamaloom.engine.cpu.tiling import Pass, Run, passes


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
