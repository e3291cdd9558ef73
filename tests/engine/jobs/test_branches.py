from hypothesis import given
from hypothesis import strategies as st

from llamaloom.engine.jobs.branches import Text, branches, windows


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
