from hypothesis import given
from hypothesis import strategies as st

from llamaloom.engine.kv.trie import Trie, common_length

texts = st.lists(st.integers(0, 2), max_size=12)


@given(st.lists(texts, max_size=10), st.integers(0, 10), texts)
def test_the_trie_lists_what_is_left_by_common_length(stored, removed, query):
    trie = Trie()
    for index, tokens in enumerate(stored):
        trie.add(tokens, index)
    for index, tokens in enumerate(stored[:removed]):
        trie.remove(tokens, index)
    found = list(trie.matches(query))
    assert sorted(found) == sorted(
        (common_length(t, query), i) for i, t in enumerate(stored) if i >= removed
    )
    assert [length for length, _ in found] == sorted((length for length, _ in found), reverse=True)
