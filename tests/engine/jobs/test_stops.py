import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamaloom.engine.jobs.stops import StopMatcher


def chunks(pieces, stops=()):
    matcher, found = StopMatcher(stops), []
    for piece in pieces:
        if not matcher.stopped_by:
            found.append(matcher.feed(piece))
    return [*found, matcher.finish()]


def test_a_character_waits_for_its_last_byte():
    assert chunks([b"x\xf0\x9f", b"\xa6", b"\xa9y"]) == ["x", "", "🦩y", ""]
    assert chunks([b"x\xf0\x9f"]) == ["x", "\ufffd"]


@pytest.mark.parametrize("last, text", [(b"", "go END"), (b"!x", "go "), (b"S", "go ENDS")])
def test_the_start_of_a_stop_is_held_back(last, text):
    found = chunks([b"go E", b"ND", last], ["END!"])
    assert (found[:2], "".join(found)) == (["go ", ""], text)


@pytest.mark.parametrize(
    "stops, text", [(["\n"], "red);"), (["\n", ";"], "red)"), ([";", "\n"], "red)")]
)
def test_the_earliest_stop_in_a_token_wins(stops, text):
    assert "".join(chunks([b"red", b");\n"], stops)) == text


@given(
    st.lists(st.text("abé", max_size=4)),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_the_text_does_not_depend_on_the_split(pieces, stops):
    data = "".join(pieces).encode()
    by_byte = chunks([bytes([byte]) for byte in data], stops)
    assert "".join(chunks([piece.encode() for piece in pieces], stops)) == "".join(by_byte)
