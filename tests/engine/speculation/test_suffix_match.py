from hypothesis import given
from hypothesis import strategies as st

from llamaloom.engine.speculation.suffix_match import History, SuffixMatcher, Text

texts = st.lists(st.integers(0, 2), max_size=12)


def occurs(needle, text):
    return any(text[i : i + len(needle)] == needle for i in range(len(text) - len(needle) + 1))


@given(texts.filter(bool))
def test_the_match_is_the_longest_suffix_seen_before(tokens):
    matcher = SuffixMatcher(History())
    matcher.extend(tokens)
    match = matcher.match()
    assert match.length == max(
        n for n in range(len(tokens)) if occurs(tokens[len(tokens) - n :], tokens[:-1])
    )
    assert tokens[match.end - match.length : match.end] == tokens[len(tokens) - match.length :]


def test_a_loop_goes_round_and_an_earlier_output_stops_at_its_end():
    history = History()
    history.add([7, 8, 9, 6])
    looping, copying = SuffixMatcher(history), SuffixMatcher(history)
    looping.extend([1, 2, 1])
    copying.extend([7, 8])
    assert looping.match().continuation(5) == [2, 1, 2, 1, 2]
    assert copying.match().continuation(5) == [9, 6]


def test_a_copy_resumes_after_a_small_change_rather_than_at_an_earlier_lookalike():
    source = [5, 70, *range(10, 22), 99, 5, 30, 31, 32, 0]
    matcher = SuffixMatcher(History())
    matcher.extend(source, output=False)
    for token in [*range(10, 22), 98, 97, 5]:
        matcher.extend([token])
    assert matcher.match().continuation(3) == [30, 31, 32]


def test_history_is_bounded():
    history = History(100)
    for start in range(0, 1000, 10):
        history.add(list(range(start, start + 10)))
    assert 50 <= sum(len(past.tokens) for past in history.generations) <= 100


@given(st.lists(st.lists(st.sampled_from([0, 1, 0xD800, 0xDC00]), max_size=4), max_size=12))
def test_a_text_given_in_pieces_finds_the_first_copy_of_its_longest_repeat(pieces):
    text = Text()
    for piece in pieces:
        text.extend(piece)
        tokens, (length, end) = text.tokens, text.repeat
        suffix = tokens[len(tokens) - length :]
        assert tokens[end - length : end] == suffix
        assert not length or (end < len(tokens) and not occurs(suffix, tokens[: end - 1]))
        assert not tokens or not occurs(tokens[-length - 1 :], tokens[:-1])


def test_an_id_beyond_the_last_character_is_matched_too():
    text = Text()
    text.extend([2_000_000, 5, 2_000_000])
    assert text.repeat == (1, 1)
