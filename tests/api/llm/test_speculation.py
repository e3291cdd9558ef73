import math

import pytest

import llamaloom as ll
from llamaloom.engine.speculation.throttle import StepCosts
from tests.api.llm.test_concurrency import together
from tests.api.scripts import Knows, noise, says
from tests.support.tiny_models import write_model


@pytest.fixture
def row_cost(monkeypatch):
    """Sets what a further row costs, as a share of a step, in place of the measured time."""

    def choose(share):
        monkeypatch.setattr(StepCosts, "seconds", lambda _, rows: 1 + share * (rows - 1))

    return choose


def looping(tokens, logits):
    logits[97 + len(tokens) % 7] += 1000


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3, "repeat_penalty": 1.3}])
def test_a_perfect_draft_of_four_yields_five_tokens_a_step(new_llm, kind, sampling):
    plain = new_llm(kind, speculate=False).complete(noise(8), max_tokens=41, **sampling)
    llm = new_llm(kind, speculate=Knows(noise(8) + plain.tokens, 4))
    drafted = llm.complete(noise(8), max_tokens=41, **sampling)
    assert drafted.tokens == plain.tokens
    assert drafted.drafts == llm.stats().drafts == ll.DraftStats(proposed=32, accepted=32)
    # Recurrent memory stops once in the prompt, for a checkpoint.
    assert llm.stats().steps == 1 + 8


def test_so_it_does_on_the_real_model(smol_model):
    prompt = smol_model.tokenize("1, 2, 3, 4, 5, 6, 7, 8,")
    with ll.LLM(smol_model, threads=1) as llm:
        plain = llm.complete(prompt, max_tokens=21, speculate=False)
        drafted = llm.complete(prompt, max_tokens=21, speculate=Knows(prompt + plain.tokens, 4))
        assert (drafted.tokens, llm.stats().steps) == (plain.tokens, 21 + 5)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3, "dry": True}])
def test_an_always_wrong_predictor_changes_nothing(new_llm, kind, sampling):
    plain = new_llm(kind, speculate=False).complete(noise(30), max_tokens=30, **sampling)
    llm = new_llm(kind, speculate=Knows(noise(30) + plain.tokens, 3, error=1))
    drafted = llm.complete(noise(30), max_tokens=30, **sampling)
    drafts = drafted.drafts
    assert drafted.tokens == plain.tokens
    assert drafts.accepted == 0 < drafts.refuted == drafts.proposed - drafts.unused
    assert llm.stats().replayed_tokens <= 30


@pytest.mark.parametrize(
    "options, text", [({}, "abcdef"), ({"stop": "cd"}, "ab"), ({"max_tokens": 3}, "abc")]
)
def test_a_draft_that_crosses_the_end_is_cut_there(new_llm, kind, options, text):
    predictor = Knows([65, *b"abcdef", 257, *b"more"], 20)
    result = new_llm(kind).complete(
        [65], speculate=predictor, logits_processor=says("abcdef"), **options
    )
    assert result.text == text
    assert result.drafts.accepted > 0


def test_a_sequence_verifies_drafts_as_they_are_read(new_context, kind):
    context = new_context(kind)
    plain = [token.id for token in context.sequence().generate(noise(8), max_tokens=21)]
    seq = context.sequence(speculate=Knows(noise(8) + plain, 4))
    with seq.generate(noise(8), max_tokens=21) as stream:
        for count, _ in enumerate(stream, 1):
            assert seq.tokens == noise(8) + plain[:count]
    assert context.stats().steps == 21 + 5


def test_a_predictors_hooks_follow_its_generation(new_context):
    class Recorder:
        def __getattr__(self, name):
            return lambda *args: calls.append((name, *args)) or []

    calls = []
    with new_context(context_size=10).sequence(speculate=Recorder()) as seq:
        list(seq.generate([65], logits_processor=says("b")))
    assert calls == [
        ("reset", [65]),
        ("extend", [98]),
        ("predict", [65, 98], 7),
        ("stop",),
        ("close",),
    ]


@pytest.mark.parametrize("draft", [[-1], [10**9], None, ["a"]])
def test_a_bad_draft_fails_its_own_request(new_llm, draft):
    class Bad:
        def predict(self, tokens, limit):
            return draft

    llm = new_llm()
    with pytest.raises(ll.InputError, match="predictor"):
        llm.complete("a", max_tokens=5, speculate=Bad())
    assert len(llm.complete("a", max_tokens=5).tokens) == 5


def test_the_default_predictor_copies_from_the_text_where_that_pays(new_llm, kind, row_cost):
    row_cost(0.05)
    llm = new_llm(kind)
    llm.complete([65], max_tokens=200, logits_processor=looping)
    assert llm.stats().steps < 40


def test_it_drafts_nothing_where_a_row_costs_a_step(new_llm, row_cost):
    row_cost(1.0)
    llm = new_llm(dispatch="manual")
    together(llm, [[n] for n in range(8)], max_tokens=40, logits_processor=looping)
    assert llm.stats().drafts.proposed == 0


def test_it_copies_from_earlier_outputs_of_the_same_tenant(new_llm, row_cost):
    row_cost(0.05)
    llm, text = new_llm(), "The quick brown fox jumps"
    accepted = [
        llm.complete([n], logits_processor=says(text), cache_salt=salt).drafts.accepted
        for n, salt in enumerate("aab")
    ]
    assert accepted[0] == accepted[2] == 0
    assert accepted[1] > 15


@pytest.mark.parametrize("size", [4096, 20])
def test_a_draft_model_changes_no_output(new_llm, tiny_paths, kind, row_cost, monkeypatch, size):
    row_cost(0.01)
    monkeypatch.setattr("llamaloom.engine.speculation.speculator.Speculator._extra", lambda *_: 0.0)
    prompts = [noise(8, seed) for seed in range(3)]
    options = {"template": False, "max_tokens": 30, "ignore_eos": True}
    llm = new_llm(kind, draft=tiny_paths[kind], draft_confidence=0, draft_context_size=size)
    plain = new_llm(kind, speculate=False).map(prompts, **options)
    assert [row.tokens for row in llm.map(prompts, **options)] == [row.tokens for row in plain]
    assert llm.stats().drafts.accepted > (45 if size > 20 else 15)


def test_a_draft_model_that_is_unsure_drafts_nothing(new_llm, tiny_paths, row_cost, monkeypatch):
    row_cost(0.01)
    monkeypatch.setattr("llamaloom.engine.speculation.speculator.Speculator._extra", lambda *_: 0.0)
    llm = new_llm(draft=tiny_paths["attention"], draft_confidence=math.nextafter(1, 0))
    assert llm.complete([1], logits_processor=says("abcdefgh")).drafts.proposed == 0


@pytest.mark.parametrize(
    "mine, theirs, fault",
    [
        ({}, {"add_bos": False}, "adds_bos"),
        ({}, {"user_tokens": [f"<{n}>" for n in range(129)]}, "more than 128"),
        ({"user_tokens": ["<a>"]}, {"user_tokens": ["<b>"]}, "token 260 is '<b>', not '<a>'"),
    ],
)
def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path, mine, theirs, fault):
    with pytest.raises(ll.ModelError, match=fault):
        ll.LLM(
            write_model(tmp_path / "a.gguf", **mine),
            draft=write_model(tmp_path / "b.gguf", **theirs),
        )
