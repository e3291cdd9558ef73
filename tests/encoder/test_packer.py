from hypothesis import given, settings
from hypothesis import strategies as st

from llamaloom.encoder.packer import Call, Packer
from llamaloom.native.encoder import Piece


def test_inputs_are_packed_to_end_on_the_edges_of_tiles():
    packer = Packer(batch_size=128, slots=8)
    packer.calls.append(Call([Piece([0] * n) for n in (24, 28, 30, 36, 40)], None))
    assert [len(item.piece.tokens) for item in packer.next_shared(512)] == [40, 24, 36, 28]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=12), max_size=5), st.integers(1, 4)
)
def test_every_input_is_packed_once_within_the_limits(calls, lanes):
    packer = Packer(batch_size=16, slots=5)
    packer.calls.extend(Call([Piece([0] * n) for n in lengths], None) for lengths in calls)
    left = {(call, index) for call in packer.calls for index in range(len(call.inputs))}
    while packer.calls:
        batches = packer.next_round(lanes, longest_shared=32)
        assert 1 <= len(batches) <= lanes
        for batch in batches:
            tokens = sum(len(item.piece.tokens) for item in batch)
            assert len(batch) == 1 or (tokens <= 16 and 1 < len(batch) <= 5)
            assert tokens <= 32 or len(batches) == 1
            for item in batch:
                left.remove((item.call, item.position))
    assert not left
