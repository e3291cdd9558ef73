import pickle

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.native.context import NativeContext
from tests.api.scripts import Knows, noise

BOS = 256


@pytest.mark.parametrize("count", [256, 257])
def test_a_prompt_that_leaves_no_room_is_refused_with_both_counts(new_llm, new_context, count):
    llm, seq = new_llm(context_size=256), new_context(context_size=256).sequence()
    for call in (llm.complete, llm.stream_complete, seq.generate):
        with pytest.raises(ll.ContextOverflowError, match=f"{count} tokens .* holds 256"):
            call(noise(count))
    assert seq.tokens == []


def test_an_oversized_system_message_is_refused(new_llm):
    with pytest.raises(ll.ContextOverflowError, match="holds 256"):
        new_llm(context_size=256).chat("Hi", system="x" * 300)


def test_a_full_context_ends_a_request_unless_it_asked_for_more(new_llm):
    llm = new_llm(context_size=256)
    result = llm.complete(noise(255))
    assert (result.finish_reason, len(result.tokens)) == ("length", 1)
    with pytest.raises(ll.ContextOverflowError, match=r"256 tokens.* 255 and 1") as raised:
        llm.complete(noise(255), max_tokens=5)
    assert raised.value.result.tokens == result.tokens


def test_a_sequence_fills_to_its_last_cell_and_then_raises(new_context):
    seq = new_context(context_size=256).sequence()
    seq.feed(noise(250))
    with pytest.raises(ll.ContextOverflowError):
        list(seq.generate())
    assert len(seq.tokens) == 256
    seq.logits()
    with pytest.raises(ll.ContextOverflowError, match="257"):
        seq.feed([65])


def test_a_shift_drops_100_from_the_front_keeps_bos_and_is_reported(
    new_context, kind, fresh_logits
):
    context = new_context(kind, context_size=256)
    seq, prompt = context.sequence(overflow="shift"), [BOS, *noise(250)]
    made = list(seq.generate(prompt, max_tokens=10))
    assert [token.shifted for token in made] == [0] * 5 + [100] + [0] * 4
    assert seq.tokens == [BOS, *prompt[101:], *(token.id for token in made)]
    if kind == "attention":
        assert seq.meter.replayed_tokens == 0
    elif seq.meter.replayed_tokens:
        np.testing.assert_allclose(seq.logits(), fresh_logits(kind, seq.tokens), atol=1e-2)
    else:
        assert kind == "window"


def test_size_and_strategy_can_be_the_users_and_set_for_one_call(new_context):
    seq = new_context(context_size=64).sequence()
    seq.feed(noise(64))
    policy = ll.Shift(size=lambda tokens: len(tokens) // 8, strategy=lambda _, n: [(10, 10 + n)])
    seq.feed([1], overflow=policy)
    assert seq.tokens == [*noise(64)[:10], *noise(64)[18:], 1]
    with pytest.raises(ll.InputError, match="must drop some"):
        seq.feed(noise(20), overflow=ll.Shift(strategy=lambda *_: []))
    assert seq.tokens == [*noise(64)[:10], *noise(64)[18:], 1]


def test_input_that_a_shift_would_drop_is_never_computed(new_context):
    context = new_context(context_size=256)
    seq = context.sequence(overflow="shift")
    seq.feed(noise(1000))
    assert seq.tokens == noise(1000)[800:]
    assert (context.stats().computed_tokens, seq.meter.shifted_tokens) == (200, 800)


def test_evaluate_reads_every_position_across_shifts(new_context, kind):
    seq = new_context(kind, context_size=64).sequence(overflow="shift")
    found = seq.evaluate(noise(200), dict.fromkeys(range(0, 200, 7), ll.Output(token=True)))
    assert list(found) == list(range(0, 200, 7))


def test_a_shift_never_disturbs_a_fork(new_context, kind, fresh_logits):
    seq = new_context(kind, context_size=64).sequence(overflow="shift")
    seq.feed(noise(60))
    twin = seq.fork()
    seq.feed(noise(20, 1))
    expected = fresh_logits(kind, [*noise(60), 65])
    np.testing.assert_allclose(twin.logits([65]), expected, atol=1e-2)


def test_state_saved_right_after_a_shift_loads_as_it_was(new_context, tmp_path):
    context = new_context()
    seq, other = context.sequence(), context.sequence()
    seq.feed(noise(60))
    seq.erase([(5, 25)], shift=True)
    seq.save(tmp_path / "state")
    other.load(tmp_path / "state")
    np.testing.assert_allclose(other.logits([65]), seq.logits([65]), atol=1e-2)


def test_an_llm_shifts_on_request_and_caches_no_shifted_cell(new_llm, kind):
    llm = new_llm(kind, context_size=128, overflow="shift")
    with llm.stream_complete(noise(100), max_tokens=60) as stream:
        shifts = [event for event in stream if isinstance(event, ll.ShiftEvent)]
    assert shifts == [ll.ShiftEvent(64)]
    assert stream.result.usage.shifted_tokens == 64
    held = (noise(100) + stream.result.tokens)[64:]
    (warm,), (cold,) = llm.score(held, [[65]]), new_llm(kind).score(held, [[65]])
    assert warm.total == pytest.approx(cold.total, abs=1e-2)


def test_a_draft_causes_no_shift(new_llm):
    llm = new_llm(context_size=64, overflow="shift")
    plain = llm.complete(noise(50), max_tokens=14, speculate=False)
    drafted = llm.complete(
        noise(50), max_tokens=14, speculate=Knows(noise(50) + plain.tokens * 2, 30)
    )
    assert (drafted.tokens, drafted.usage.shifted_tokens) == (plain.tokens, 0)
    assert drafted.drafts.accepted == 12


def test_a_replacement_can_be_replaced_unless_it_caused_a_shift(new_context):
    seq = new_context(context_size=64).sequence(overflow="shift")
    with seq.generate(noise(60)) as stream:
        next(stream)
        stream.replace([1, 2])
        stream.replace([3] * 10)
        with pytest.raises(ll.StateError):
            stream.replace([4])
    assert seq.tokens == noise(60)[32:] + [3] * 10


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.usefixtures("cpu_sizes")
def test_a_pool_that_cannot_grow_fails_the_request_and_not_the_process(
    new_llm, monkeypatch, failures
):
    llm, create, left = new_llm(), NativeContext._create, [None] * failures

    def failing(backend, params):
        if left:
            raise ll.InsufficientMemoryError(left.pop())
        create(backend, params)

    monkeypatch.setattr(NativeContext, "_create", failing)
    with pytest.raises(ll.InsufficientMemoryError, match="tried to grow"):
        llm.complete(noise(1500), max_tokens=1)
    assert llm.complete(noise(9, 1), max_tokens=1).tokens
    assert llm.complete(noise(1500), max_tokens=1).tokens
    llm.clear_cache()


def test_an_error_has_its_cause_and_its_remedy_apart(new_llm):
    with pytest.raises(ll.ContextOverflowError) as caught:
        new_llm(context_size=64).complete(noise(70))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert error.cause == "The prompt has 70 tokens but the context holds 64."
        assert error.remedy == 'Raise context_size or pass overflow="shift".'
        assert str(error) == f"{error.cause} {error.remedy}"
