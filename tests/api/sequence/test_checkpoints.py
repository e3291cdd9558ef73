import numpy as np
import pytest

import llamaloom as ll
from tests.api.scripts import noise

STICKY = ["window", "recurrent", "hybrid"]


def test_attention_needs_none(new_context):
    seq = new_context().sequence()
    seq.feed(noise(20))
    seq.checkpoint()
    assert (seq.needs_checkpoints, seq.last_checkpoint, seq.checkpoint_bytes) == (False, None, 0)


@pytest.mark.parametrize("kind", STICKY)
@pytest.mark.parametrize("after", [10, 30, 900])
def test_rewinding_computes_only_what_follows_the_checkpoint(
    new_context, fresh_logits, kind, after
):
    context = new_context(kind)
    seq = context.sequence()
    seq.feed(noise(2000))
    seq.checkpoint()
    seq.feed(noise(after, 1))
    before = context.stats().computed_tokens
    seq.erase([(1990 + after, 2000 + after)])
    logits = seq.logits()
    assert context.stats().computed_tokens - before == seq.meter.replayed_tokens <= after - 10
    np.testing.assert_allclose(logits, fresh_logits(kind, seq.tokens), atol=1e-2)


def test_one_long_prompt_takes_checkpoints_at_the_interval(new_context):
    seq = new_context("hybrid").sequence(checkpoints=ll.Checkpoints(interval=300))
    seq.feed(noise(1000))
    assert seq.last_checkpoint == 900
    seq.erase([(650, 1000)])
    seq.logits()
    assert (seq.last_checkpoint, seq.meter.replayed_tokens) == (600, 50)


def test_they_are_capped_by_count_and_by_bytes(new_context):
    context = new_context("recurrent")

    def held(**limits):
        with context.sequence(checkpoints=ll.Checkpoints(interval=10, **limits)) as seq:
            seq.feed(noise(500))
            return seq.checkpoint_bytes

    one = held(max_count=1)
    assert (held(), held(max_bytes=int(3.5 * one)), held(max_count=0)) == (32 * one, 3 * one, 0)


@pytest.mark.parametrize("kind", STICKY)
@pytest.mark.parametrize("change", ["erase", "load"])
def test_a_stale_one_is_never_restored(new_context, fresh_logits, tmp_path, kind, change):
    context = new_context(kind, batch_size=32)
    seq, other = context.sequence(), context.sequence()
    other.feed(noise(400, 2))
    other.save(tmp_path / "state")
    seq.feed(noise(100))
    seq.checkpoint()
    seq.erase([(5, 6)]) if change == "erase" else seq.load(tmp_path / "state")
    seq.feed(noise(400, 1))
    seq.erase([(110, len(seq.tokens))])
    np.testing.assert_allclose(seq.logits(), fresh_logits(kind, seq.tokens), atol=1e-2)


def test_an_answer_can_be_erased_and_made_again_without_its_prompt(new_context):
    seq = new_context("hybrid").sequence()
    first = [token.id for token in seq.generate(noise(200), max_tokens=10)]
    seq.erase([(200, 210)])
    assert [token.id for token in seq.generate(max_tokens=10)] == first
    assert seq.meter.replayed_tokens == 0
