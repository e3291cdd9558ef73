import functools

import pytest

import llamaloom as ll
from llamaloom.server.openai.logprobs import TextLogprobs
from tests.server.conftest import CONTEXT
from tests.support.engine_source import engine_source
from tests.support.tiny_models import BOS, FIM_MIDDLE, FIM_PREFIX, FIM_SUFFIX, IM_END

# Newer clients mark this route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def complete(client):
    return functools.partial(client.completions.create, model="any", temperature=0)


@pytest.fixture(scope="module")
def llm(files):
    with ll.LLM(files["llm"], threads=1, context_size=CONTEXT) as llm:
        yield llm


def test_every_form_of_prompt(complete, llm):
    one, two = (llm.complete(prompt, max_tokens=16).text for prompt in ("one", "two!"))
    ids = [BOS, *b"one"], [BOS, *b"two!"]
    assert complete(prompt="one").choices[0].text == one
    assert complete(prompt=ids[0]).choices[0].text == one
    for prompts in (["one", "two!"], ids):
        answer = complete(prompt=prompts, n=2)
        assert [(c.index, c.text) for c in answer.choices] == [*enumerate([one, one, two, two])]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (9, 64)


def test_a_raw_prompt_may_hold_control_tokens(complete):
    assert complete(prompt="<|im_end|>").usage.prompt_tokens == 2
    plain = complete(prompt="<|im_end|>", extra_body={"parse_special": False})
    assert plain.usage.prompt_tokens == 11
    assert complete(prompt=[IM_END, 65], echo=True, max_tokens=0).choices[0].text == "<|im_end|>A"


def test_suffix_fills_in_the_middle(complete, llm):
    wanted = llm.complete([BOS, FIM_PREFIX, *b"a", FIM_SUFFIX, *b"z", FIM_MIDDLE], max_tokens=16)
    assert complete(prompt="a", suffix="z").choices[0].text == wanted.text
    chunks = complete(prompt="a", suffix="z", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted.text


@pytest.mark.parametrize("top", [0, 3])
def test_echo_with_no_new_tokens_scores_the_prompt(complete, llm, server, top):
    before = server.idle()["generated_tokens_total"]
    answer = complete(prompt=["aé b", "x"], echo=True, logprobs=top, max_tokens=0)
    choice, (score,) = answer.choices[0], llm.score([BOS], [list("aé b".encode())])
    assert (choice.text, choice.finish_reason) == ("aé b", "length")
    listed = choice.logprobs
    assert listed.tokens == ["", "a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert listed.text_offset == [0, 0, 1, 1, 2, 3]
    assert listed.token_logprobs[0] is listed.top_logprobs[0] is None
    assert listed.token_logprobs[1:] == pytest.approx(score.logprobs, abs=0.02)
    for token, best in zip(listed.tokens[1:], listed.top_logprobs[1:], strict=True):
        assert token in best
        assert top <= len(best) <= top + 1
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 0)
    assert server.idle()["generated_tokens_total"] == before


def test_echo_of_one_token_and_of_a_full_context(complete):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 0}
    assert complete(prompt=[65], **fields).choices[0].logprobs.token_logprobs == [None]
    assert len(complete(prompt=[65] * CONTEXT, **fields).choices[0].logprobs.tokens) == CONTEXT


def test_echo_and_generation_compute_the_prompt_once(complete, server):
    before = server.idle()["computed_tokens_total"]
    answer = complete(prompt=list(b"harness " * 40), echo=True, logprobs=1, max_tokens=1)
    assert len(answer.choices[0].logprobs.token_logprobs) == 321
    assert answer.usage.prompt_tokens_details.cached_tokens == 0
    assert server.idle()["computed_tokens_total"] - before <= 322


def test_a_stream_with_echo_joins_to_the_whole_answer(complete):
    fields = {"prompt": ["ab", "cde"], "echo": True, "logprobs": 2}
    chunks = [chunk.choices[0] for chunk in complete(**fields, stream=True)]
    for choice in complete(**fields).choices:
        parts = [part for part in chunks if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert parts[-1].finish_reason == "length"
        for column in ("tokens", "text_offset"):
            joined = [value for part in parts for value in getattr(part.logprobs, column)]
            assert joined == getattr(choice.logprobs, column)


def test_offsets_skip_the_space_that_sentencepiece_adds():
    path = engine_source() / "models" / "ggml-vocab-llama-spm.gguf"
    with ll.Model(path, vocab_only=True) as model:
        first, *rest = model.tokenize("Hello big world", add_bos=True)
        logprobs = TextLogprobs(model)
        logprobs.add_prompt("Hello big world", first, [ll.TokenLogprob(t, -1) for t in rest])
        assert logprobs.take()["text_offset"] == [0, 0, 5, 9]


def test_a_limit_of_minus_one_is_none(client):
    fields = {"model": "any", "prompt": "a", "extra_body": {"regex": "x{40}"}}
    assert client.completions.create(**fields, max_tokens=-1).choices[0].text == "x" * 40
