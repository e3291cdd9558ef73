"""Structured output, from the public interface down to the real engine."""

import asyncio
import json
import math
import re
from dataclasses import dataclass
from typing import Literal, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field, field_validator

import llamaloom as ll
from tests.support.tiny_models import EOS, KINDS


class Order(BaseModel):
    customer: str = Field(max_length=6)
    quantity: int = Field(ge=1, le=99)
    shipping: Literal["standard", "express"]
    paid: bool


@dataclass
class Switch:
    on: bool


class Light(TypedDict):
    colour: Literal["red", "green"]


class Tree(BaseModel):
    label: Literal["a", "b"] | None = None
    children: list["Tree"] = Field(max_length=1)


# The model picks three digits, and the grammar forces the other 27 bytes.
FORM = r"first: \d, second: \d, third: \d\."
FORM_FORCED = 27


class Always:
    """A predictor with one draft."""

    def __init__(self, draft):
        self.draft = list(draft)

    def predict(self, tokens, limit):
        return self.draft[:limit]


class Oracle:
    """A predictor that knows the output."""

    def __init__(self, prompt, output):
        self.tokens = [*prompt, *output]

    def predict(self, tokens, limit):
        return self.tokens[len(tokens) :][:limit]


def open_llm(model):
    return ll.LLM(model, context_size=512, sequences=4, threads=1, speculate=False)


@pytest.fixture
def llm(tiny_models):
    with open_llm(tiny_models["attention"]) as llm:
        yield llm


@pytest.fixture(params=KINDS)
def model(tiny_models, request):
    return tiny_models[request.param]


@pytest.fixture
def any_llm(model):
    with open_llm(model) as llm:
        yield llm


@pytest.fixture
def sequence(model):
    with model.context(context_size=256, sequences=2, threads=1) as context:
        yield context.sequence()


@pytest.fixture(scope="module")
def real(smol_model):
    with ll.LLM(smol_model, context_size=512, threads=1) as llm:
        yield llm


def counted(llm, call):
    """The result of `call` on a cold cache, its steps and its forced tokens."""
    llm.clear_cache()
    before = llm.stats()
    result = call()
    after = llm.stats()
    return result, after.steps - before.steps, after.forced_tokens - before.forced_tokens


@pytest.mark.parametrize(
    ("schema", "kind"), [(Order, Order), (Switch, Switch), (Light, dict), (Tree, Tree)]
)
def test_the_value_is_an_instance_of_the_type(llm, schema, kind):
    for seed in range(5):
        result = llm.chat("Go", schema=schema, temperature=1, seed=seed)
        assert isinstance(result.value, kind) and result.finish_reason == "stop"
        assert result.tokens == list(result.text.encode())


def test_a_json_schema_gives_plain_data_in_a_compact_layout(any_llm):
    schema = Order.model_json_schema()
    result = any_llm.complete("Go", schema=schema, logit_bias={"\\": -math.inf})
    jsonschema.validate(result.value, schema)
    assert result.text == json.dumps(result.value, separators=(",", ":"), ensure_ascii=False)


def test_any_json_is_read_as_data(llm):
    closers = dict.fromkeys('"]}', 4.0)
    for seed in range(5):
        options = {"temperature": 1, "seed": seed, "logit_bias": closers}
        result = llm.chat("Go", grammar=ll.Grammar.json(object=True), **options)
        assert isinstance(result.value, dict) and result.value == json.loads(result.text)


@pytest.mark.parametrize(
    "keywords",
    [
        {"regex": "(yes|no)[0-9]"},
        {"regex": re.compile("(yes|no)[0-9]")},
        {"grammar": 'root ::= ("yes" | "no") [0-9]'},
        {"grammar": 'start: ("yes" | "no") /[0-9]/'},
        {"choices": [f"{word}{digit}" for word in ("yes", "no") for digit in range(10)]},
    ],
    ids=["regex", "compiled regex", "GBNF", "Lark", "choices"],
)
def test_every_spelling_of_one_language_gives_the_same_text(llm, keywords):
    results = [llm.chat("Go", temperature=2, seed=seed, **keywords) for seed in range(6)]
    same = [llm.chat("Go", temperature=2, seed=seed, regex=r"yes\d|no\d") for seed in range(6)]
    assert [result.value for result in results] == [result.text for result in same]
    assert all(re.fullmatch(r"(yes|no)\d", result.value) for result in results)
    assert len({result.value for result in results}) > 1


def test_a_stream_joins_to_the_text_and_ends_with_the_value(llm):
    with llm.stream_chat("Go", schema=Order) as stream:
        text = "".join(event.text for event in stream)
    assert stream.result.value == Order.model_validate_json(text)
    assert text == llm.chat("Go", schema=Order).text


def test_the_async_front_gives_the_same_value(tiny_models, llm):
    async def ask():
        async with ll.AsyncLLM(tiny_models["attention"], context_size=512, threads=1) as other:
            return await other.chat("Go", schema=Order)

    assert asyncio.run(ask()).value == llm.chat("Go", schema=Order).value


def test_requests_in_one_batch_keep_their_own_grammars(any_llm):
    rows = [{"schema": Order}, {"regex": FORM}, {"choices": ["ab", "cd"]}, {"max_tokens": 9}] * 2
    requests = [ll.Request(f"Row {index}", **row) for index, row in enumerate(rows)]
    alone = [any_llm.chat(f"Row {index}", **row).tokens for index, row in enumerate(rows)]
    any_llm.clear_cache()
    assert [result.tokens for result in any_llm.map(requests)] == alone


@pytest.mark.parametrize("call", ["chat", "complete", "stream_chat"])
def test_what_cannot_be_enforced_is_refused_before_any_step(llm, call):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(ll.GrammarError, match="'uniqueItems' at #/properties/tags"):
        getattr(llm, call)("Go", schema=schema)
    assert llm.stats().steps == 0


def test_json_cut_off_by_max_tokens_is_an_error_that_carries_the_text(llm):
    whole = llm.chat("Go", schema=Order)
    count = len(whole.tokens)
    with pytest.raises(ll.IncompleteError, match="max_tokens") as caught:
        llm.chat("Go", schema=Order, max_tokens=count - 1)
    cut = caught.value.result
    assert (cut.text, cut.finish_reason, cut.value) == (whole.text[:-1], "length", None)
    assert llm.chat("Go", schema=Order, max_tokens=count).value == whole.value


def test_a_number_cut_off_is_not_taken_for_a_smaller_one(llm):
    with pytest.raises(ll.IncompleteError):
        llm.chat("Go", schema=int, max_tokens=2, logit_bias={"7": 100})


def test_output_cut_off_by_the_context_is_incomplete(llm):
    with pytest.raises(ll.IncompleteError, match="context_size"):
        llm.complete("Go", regex="a{600}")


def test_a_row_that_is_cut_off_fails_alone(llm):
    first, cut, last = llm.map(["a", ll.Request("b", max_tokens=3), "c"], schema=Switch)
    assert isinstance(cut.error, ll.IncompleteError)
    assert isinstance(first.value, Switch) and isinstance(last.value, Switch)


def test_a_validator_that_refuses_keeps_the_text(llm):
    class Never(BaseModel):
        on: bool

        @field_validator("on")
        @classmethod
        def _refuse(cls, on):
            raise ValueError("neither will do")

    with pytest.raises(ll.GrammarError, match=r"at on: .*neither will do") as caught:
        llm.chat("Go", schema=Never)
    assert caught.value.result.text in ('{"on":true}', '{"on":false}')


@pytest.mark.parametrize("temperature", [0, 1])
def test_forced_tokens_are_computed_together_and_change_nothing(any_llm, temperature):
    def ask(**options):
        options |= {"regex": FORM, "temperature": temperature, "seed": 3}
        return counted(any_llm, lambda: any_llm.complete("Go", **options))

    fast, fast_steps, fast_forced = ask()
    slow, slow_steps, slow_forced = ask(force_tokens=False)
    assert re.fullmatch(FORM, fast.value) and fast.tokens == slow.tokens
    assert (fast_forced, slow_forced) == (FORM_FORCED, 0)
    # One step for each digit. A recurrent model may split its prompt for a checkpoint.
    assert 3 <= fast_steps <= 4
    assert slow_steps >= len(slow.tokens)


def test_forced_tokens_have_their_raw_logprobs_and_still_share_steps(any_llm):
    def ask(**options):
        return counted(any_llm, lambda: any_llm.complete("Go", regex=FORM, logprobs=0, **options))

    (fast, fast_steps, _), (slow, slow_steps, _) = ask(), ask(force_tokens=False)
    assert [entry.id for entry in fast.logprobs] == slow.tokens
    assert [entry.logprob for entry in fast.logprobs] == pytest.approx(
        [entry.logprob for entry in slow.logprobs], abs=2e-2
    )
    assert fast_steps <= 10 < slow_steps


@pytest.mark.parametrize("force_tokens", [True, False])
def test_forced_tokens_obey_max_tokens_and_stop_strings(any_llm, force_tokens):
    def cut(**options):
        with pytest.raises(ll.IncompleteError) as caught:
            any_llm.complete("Go", regex=FORM, force_tokens=force_tokens, **options)
        return caught.value.result

    short, stopped = cut(max_tokens=4), cut(stop="rs")
    assert (short.text, short.finish_reason) == ("firs", "length")
    assert (stopped.text, stopped.stop, len(stopped.tokens)) == ("fi", "rs", 4)


def test_a_stop_string_that_leaves_a_whole_output_is_no_error(llm):
    assert llm.complete("Go", regex="(ab;)*ab", stop=";", ignore_eos=True).value == "ab"


def test_a_draft_is_cut_to_what_the_grammar_allows(any_llm):
    options = {"regex": "[0-9]{12}", "logit_bias": {"7": 100}}
    result, steps, _ = counted(
        any_llm, lambda: any_llm.complete("Go", speculate=Always(b"77x77"), **options)
    )
    assert result.text == "7" * 12
    assert (result.drafts.accepted, result.drafts.refuted) == (8, 0)
    assert result.drafts.proposed == 8 and steps <= 6


@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_right_or_wrong_change_no_structured_output(any_llm, temperature):
    prompt, options = list(b"Go"), {"schema": Order, "temperature": temperature, "seed": 1}
    plain = any_llm.complete(prompt, **options)
    for predictor in (Always(b"qqq"), "auto", Oracle(prompt, plain.tokens)):
        result = any_llm.complete(prompt, speculate=predictor, **options)
        assert result.tokens == plain.tokens
    assert result.drafts.accepted > 0 and result.drafts.refuted == 0


@pytest.mark.parametrize("regex", ["[ab]", "a"], ids=["sampled", "forced"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bias_that_bans_all_that_is_allowed_fails_that_request_alone(llm, regex, temperature):
    bias = dict.fromkeys(b"ab", -math.inf)
    with pytest.raises(ll.GrammarError, match="logit_bias"):
        llm.complete("Go", regex=regex, logit_bias=bias, temperature=temperature)
    assert llm.complete("Go", regex="[abc]", logit_bias=bias).value == "c"


def test_a_sequence_generates_what_a_request_does_and_holds_it(sequence, any_llm):
    prompt = list(b"Go")
    with sequence.generate(prompt, schema=Order) as stream:
        tokens = [token.id for token in stream]
    assert stream.result.value == any_llm.complete(prompt, schema=Order).value
    assert sequence.tokens == prompt + tokens


def test_a_state_goes_on_across_generations_and_its_copy_stays(sequence, model):
    state = ll.Grammar.regex(FORM).start(model)
    untouched = state.copy()
    with sequence.generate(list(b"Go"), grammar=state, max_tokens=8) as stream:
        first = [token.id for token in stream]
    assert state.allows(ord(",")) and not state.allows(EOS) and not state.complete
    with sequence.generate(grammar=state) as stream:
        rest = [token.id for token in stream]
    assert state.finished and re.fullmatch(FORM, bytes(first + rest).decode())
    assert untouched.forced() == list(b"first: ")


def test_a_state_can_be_advanced_past_tokens_that_were_fed(sequence, model):
    state, begun = ll.Grammar.choice(["north", "nowhere"]).start(model), list(b"now")
    for token in begun:
        state.advance(token)
    with sequence.generate([*b"Go", *begun], grammar=state) as stream:
        assert "".join(token.text for token in stream) == "here"


def test_a_grammar_follows_a_replaced_token_and_refuses_a_wrong_one(sequence):
    with sequence.generate(list(b"Go"), choices=["ab", "cd"], logit_bias={"a": 100}) as stream:
        assert next(stream).text == "a"
        stream.replace([ord("c")])
        assert [token.text for token in stream] == ["d"]
    assert stream.result.value == "cd"
    with pytest.raises(ll.GrammarError), sequence.generate(choices=["ab", "cd"]) as stream:
        next(stream)
        stream.replace([ord("x")])
        next(stream)


def test_a_state_of_another_model_is_refused(tiny_models):
    state = ll.Grammar.json().start(tiny_models["hybrid"])
    with tiny_models["attention"].context(context_size=256, threads=1) as context:
        stream = context.sequence().generate([1], grammar=state)
        with pytest.raises(ll.InputError, match="another model"):
            list(stream)


class Person(BaseModel):
    name: str
    city: str
    age: int


def test_a_real_model_extracts_a_record_in_its_own_tokens_and_fewer_steps(real):
    def ask(**options):
        text = "Extract the name, city and age as JSON: Maria is 31 years old and lives in Lisbon."
        options |= {"schema": Person, "max_tokens": 60, "speculate": False}
        return counted(real, lambda: real.chat(text, **options))

    fast, fast_steps, forced = ask()
    slow, slow_steps, _ = ask(force_tokens=False)
    assert fast.value == Person(name="Maria", city="Lisbon", age=31)
    assert fast.tokens == slow.tokens == real.model.tokenize(fast.text)
    assert ask(temperature=0.3, seed=0)[0].tokens == fast.tokens
    assert forced >= 4 and slow_steps - fast_steps == forced


def test_a_banned_token_is_not_brought_back_by_joining(real):
    (joined,) = real.model.tokenize('":"')
    options = {"schema": Person, "max_tokens": 60, "logit_bias": {joined: -math.inf}}
    result = real.chat("As JSON: Maria, 31, of Lisbon.", **options)
    assert '":"' in result.text and joined not in result.tokens


def test_a_real_model_answers_within_choices_and_a_regex(real):
    cities = ["Rome", "Paris", "Berlin"]
    assert real.chat("What is the capital of France?", choices=cities).value == "Paris"
    assert real.complete("The Second World War ended in", regex=r" \d{4}").value == " 1945"
