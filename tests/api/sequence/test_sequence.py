import asyncio
import contextlib
import gc
import math

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.engine.jobs.mailbox import Mailbox
from tests.api.scripts import EOS, Knows, noise, says


def ids(stream):
    return [token.id for token in stream]


def test_feed_computes_each_token_once_and_logits_then_cost_nothing(new_context, kind):
    context = new_context(kind, batch_size=64)
    seq = context.sequence()
    seq.feed(noise(150))
    seq.logits()
    assert (context.stats().steps, context.stats().computed_tokens) == (3, 150)


def test_generate_computes_only_what_is_read(new_context):
    context = new_context()
    seq = context.sequence()
    with seq.generate(noise(10)) as stream:
        read = [next(stream).id for _ in range(4)]
    assert seq.tokens == noise(10) + read
    assert context.stats().computed_tokens == 13
    assert seq.meter == ll.Meter(input_tokens=10, output_tokens=4)


@pytest.mark.parametrize("others", [[65], [65, 66, 67]])
def test_replace_goes_on_as_if_the_model_had_written_it(new_context, kind, others):
    context = new_context(kind)
    seq = context.sequence()
    with seq.generate(noise(30), max_tokens=6) as stream:
        first = next(stream).id
        next(stream)
        stream.replace(others)
        rest = ids(stream)
    assert seq.meter.replayed_tokens == 0
    assert stream.result.tokens == [first, *others, *rest]
    assert rest == ids(context.sequence().generate([*noise(30), first, *others], max_tokens=4))


def test_replace_needs_a_token_that_was_just_read(new_context):
    with new_context().sequence().generate([65], max_tokens=1) as stream:
        with pytest.raises(ll.StateError, match="no token to replace"):
            stream.replace([66])
        ids(stream)
        with pytest.raises(ll.StateError, match="no token to replace"):
            stream.replace([66])


def test_the_end_token_is_yielded_and_kept_only_on_request(new_context):
    seq = new_context().sequence()
    assert ids(seq.generate([65], logits_processor=says("b"))) == [98]
    assert seq.tokens == [65, 98]
    assert ids(seq.generate(logits_processor=says("c"), yield_end=True)) == [99, EOS]
    assert seq.tokens == [65, 98, 99, EOS]


def test_a_replaced_end_token_does_not_end_the_stream(new_context):
    stream = (
        new_context().sequence().generate([65], logits_processor=says([EOS, 98]), yield_end=True)
    )
    assert next(stream).id == EOS
    stream.replace([97])
    assert ids(stream) == [98, EOS]


def test_token_texts_join_to_whole_characters(new_context):
    stream = new_context().sequence().generate([65], logits_processor=says("x🦩y"))
    assert [token.text for token in stream] == ["x", "", "", "", "🦩", "y"]


def test_confidence_follows_the_sampler_and_logprobs_do_not(new_context, fresh_logits):
    raw = fresh_logits("attention", noise(5)).astype(np.float64)
    options = {"temperature": 0.5, "top_k": 3, "top_p": 1, "seed": 1, "logprobs": 2}
    seq = new_context().sequence()
    token = next(seq.generate(noise(5), confidence=True, probabilities=True, **options))
    best = np.argsort(-raw)[:3]
    weights = np.exp(raw[best] / 0.5)
    assert list(token.probabilities) == best.tolist()
    assert list(token.probabilities.values()) == pytest.approx(weights / weights.sum(), abs=1e-3)
    assert token.confidence == token.probabilities[token.id]
    assert token.logprobs.logprob == pytest.approx(
        raw[token.id] - math.log(np.exp(raw).sum()), abs=1e-3
    )
    assert [i for i, _ in token.logprobs.top] == best[:2].tolist()


def test_bias_and_penalty_functions_see_what_the_reader_just_did(new_context):
    wanted, seen = [70], []
    stream = (
        new_context()
        .sequence()
        .generate(
            [65],
            max_tokens=3,
            logit_bias=lambda: {wanted[-1]: 100, 90: 90},
            penalty_tokens=lambda: seen,
            presence_penalty=1000,
        )
    )
    assert next(stream).id == 70
    wanted.append(71)
    assert next(stream).id == 71
    seen.append(71)
    assert next(stream).id == 90


def test_evaluate_answers_each_position_as_it_was_asked(new_context, kind, fresh_logits):
    tokens, called = noise(100), []
    outputs = {
        3: ll.Output(token=True, confidence=True),
        50: ll.Output(logits=True),
        -1: ll.Output(token=True, logit_bias={7: 100}, logprobs=True),
    }
    seq = new_context(kind, batch_size=16).sequence()
    found = seq.evaluate(tokens, outputs, on_result=called.append)
    assert [prediction.index for prediction in called] == list(found) == [3, 50, 99]
    assert found[3].token == fresh_logits(kind, tokens[:4]).argmax()
    assert 0 < found[3].confidence < 1
    assert (found[3].logits, found[50].token, found[99].token) == (None, None, 7)
    np.testing.assert_allclose(found[50].logits, fresh_logits(kind, tokens[:51]), atol=1e-2)
    assert seq.tokens == tokens


def test_evaluate_takes_more_outputs_than_one_batch_holds(new_context):
    context = new_context()
    found = context.sequence().evaluate(
        noise(300), dict.fromkeys(range(300), ll.Output(token=True))
    )
    assert len(found) == context.stats().computed_tokens == 300


def test_fork_copies_no_cells_and_computes_nothing(new_context, kind):
    context = new_context(kind)
    seq = context.sequence()
    logits = seq.logits(noise(100))
    twin = seq.fork()
    assert twin.tokens == seq.tokens
    np.testing.assert_array_equal(twin.logits(), logits)
    assert (context.stats().used_cells, context.stats().computed_tokens) == (100, 100)


def test_adapt_keeps_the_common_prefix_and_meters_it(new_context):
    seq = new_context().sequence()
    seq.feed(list(b"one two three"))
    assert seq.first_difference(list(b"one two four")) == 8
    assert seq.adapt(list(b"one two four")) == 8
    assert (bytes(seq.tokens), seq.meter.cached_tokens) == (b"one two ", 8)


def test_adapt_with_shift_keeps_later_runs_without_computing(new_context):
    context = new_context()
    seq, tokens = context.sequence(), noise(100)
    seq.feed(tokens)
    target = tokens[:10] + tokens[40:] + [1, 2]
    assert seq.adapt(target, shift=True) == 70
    seq.feed(target[70:])
    assert (seq.tokens, context.stats().computed_tokens) == (target, 102)


def test_a_sequence_runs_one_operation_at_a_time(new_context):
    seq = new_context().sequence()
    with seq.generate([65]), pytest.raises(ll.StateError, match="another operation"):
        seq.feed([66])
    seq.feed([66])
    assert seq.tokens == [65, 66]


def test_leaving_a_stream_in_any_way_frees_the_sequence(new_context):
    seq = new_context(sequences=1).sequence(speculate=Knows([1] * 500, 3))
    for round_ in range(100):
        with pytest.raises(KeyError) if round_ % 2 else contextlib.nullcontext():
            for _ in seq.generate([65]):
                if round_ % 2:
                    raise KeyError
                break
    assert len(seq.tokens) == 200


def test_closed_and_collected_sequences_free_their_places(new_context):
    context, closed = new_context(sequences=2), []
    first, second = context.sequence(on_close=lambda: closed.append(1)), context.sequence()
    second.feed(noise(20))
    with pytest.raises(ll.OverloadedError, match="All 2"):
        context.sequence()
    first.close()
    del second
    gc.collect()
    assert (context.sequences_left, closed) == (2, [1])
    context.sequence().feed([65])
    assert context.stats().used_cells <= 1
    with pytest.raises(ll.ClosedError):
        first.feed([65])


@pytest.mark.parametrize(
    "call",
    [
        lambda seq: seq.feed([-1]),
        lambda seq: seq.feed("text"),
        lambda seq: seq.logits([10**6]),
        lambda seq: seq.generate([1.5]),
        lambda seq: seq.evaluate([65], {1: ll.Output(token=True)}),
        lambda seq: seq.evaluate([65], {0: True}),
        lambda seq: seq.erase([(0, 4)]),
        lambda seq: seq.erase([(2, 1)]),
        lambda seq: seq.erase((0, 1)),
        lambda seq: seq.adapt([None]),
        lambda seq: seq.save(None),
    ],
)
def test_bad_input_changes_nothing(new_context, call):
    seq = new_context().sequence()
    seq.feed([65, 66, 67])
    with pytest.raises(ll.InputError):
        call(seq)
    assert seq.tokens == [65, 66, 67]


def test_a_range_with_a_step_is_not_erased_whole(new_context):
    seq = new_context().sequence()
    seq.feed(range(8))
    with pytest.raises(ll.InputError, match="step"):
        seq.erase([range(0, 8, 2)])
    assert seq.tokens == list(range(8))


def test_an_empty_sequence_has_nothing_to_go_on_from(new_context):
    seq = new_context().sequence()
    for call in (seq.logits, seq.generate):
        with pytest.raises(ll.InputError, match="at least"):
            call()


def test_the_async_view_does_what_the_sync_one_does(tiny_paths, new_context, tmp_path):
    async def main():
        async with (
            ll.AsyncModel(tiny_paths["hybrid"]) as model,
            model.context(threads=1) as context,
            context.sequence() as seq,
        ):
            await seq.feed(model.tokenize("abc"))
            await seq.save(tmp_path / "state")
            await seq.clear()
            await seq.load(tmp_path / "state")
            twin = await seq.fork()
            async with twin.generate(max_tokens=3) as stream:
                await anext(stream)
                stream.replace([65])
                async for _ in stream:
                    pass
            tokens = twin.tokens
        assert twin.closed
        return tokens

    expected = ids(new_context("hybrid").sequence().generate(list(b"abcA"), max_tokens=2))
    assert asyncio.run(main()) == [*b"abcA", *expected]


def test_a_wake_with_nothing_to_read_does_not_end_a_stream(new_context, monkeypatch):
    news = Mailbox.news

    def early(mailbox):
        promise = news(mailbox)
        promise.settle()
        return promise

    monkeypatch.setattr(Mailbox, "news", early)
    assert len(list(new_context().sequence().generate([65], max_tokens=5))) == 5
