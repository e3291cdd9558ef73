"""The lm-evaluation-harness backend's rules, on a tiny model whose tokens are bytes."""

import logging
import random

import pytest

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

import llamaloom as ll
from llamaloom.integrations.lm_eval import HarnessModel
from llamaloom.integrations.lm_eval.generation import generation_keywords
from tests.support.tiny_models import BOS, IM_START

SIZE = 64


@pytest.fixture
def harness(tiny_models):
    with ll.LLM(tiny_models["attention"], context_size=SIZE, threads=1) as llm:
        yield HarnessModel(llm)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def test_the_harness_builds_it_from_its_command_line_and_keeps_its_own_backends(tiny_paths):
    given = f"pretrained={tiny_paths['attention']},context_size=100,threads=1"
    always = {"batch_size": "auto", "device": "cuda:0", "max_batch_size": None}
    with get_model("llamaloom").create_from_arg_string(given, always) as model:
        assert model.max_length == 100
    assert model.llm.closed
    assert get_model("dummy")


def test_choices_share_their_context_and_keep_their_order(harness):
    pairs = [("b" * 40, "1"), ("a" * 40, "22"), ("b" * 40, "3"), ("a" * 40, "44"), ("", "x")]
    found = harness.loglikelihood(requests(*pairs))
    assert harness.llm.stats().computed_tokens < 2 * 41 + 10
    for (context, answer), (total, greedy) in zip(pairs, found, strict=True):
        (score,) = harness.llm.score(context, [answer])
        assert (total, greedy) == (pytest.approx(score.total, abs=0.01), score.greedy)


def test_a_long_context_loses_its_start_with_a_warning(harness, caplog):
    text = "".join(random.Random(0).choices("abcdef", k=200))
    with caplog.at_level(logging.WARNING):
        ((total, _),) = harness.loglikelihood(requests((text, "xyz")))
        (written,) = harness.generate_until(requests((text, {"max_gen_toks": 4})))
    tokens = list(text.encode())
    assert total == pytest.approx(harness.llm.score(tokens[-62:], ["xyz"])[0].total, abs=0.01)
    assert written == harness.llm.complete(tokens[-60:], max_tokens=4).text
    assert caplog.text.count("1 of the prompts lost") == 2
    with pytest.raises(ll.ContextOverflowError, match="65 tokens"):
        harness.loglikelihood(requests(("a", "b" * 65)))


def test_generation_keeps_its_order_and_stops_where_told(harness):
    prompts = ["zebra", "apple", ""]
    whole = [harness.llm.complete(prompt, max_tokens=20).text for prompt in prompts]
    stop = next(letter for letter in whole[0][2:] if letter.isascii())
    asked = requests(*[(prompt, {"until": [stop, ""], "max_gen_toks": 20}) for prompt in prompts])
    assert harness.generate_until(asked) == [text.partition(stop)[0] for text in whole]
    thinking = HarnessModel(harness.llm, think_end_token=stop)
    assert thinking.generate_until(asked[:1]) == [whole[0].rpartition(stop)[2].lstrip()]


def test_samples_differ_between_repeats_and_follow_the_harnesss_seed(harness):
    def sample():
        random.seed(0)
        return harness.generate_until(
            requests(*[("a", {"do_sample": True, "max_gen_toks": 8})] * 3)
        )

    assert len(set(sample())) == 3
    assert sample() == sample()


def test_a_tasks_keywords_are_translated_or_refused():
    given = {"until": "\n", "max_new_tokens": 5, "repetition_penalty": 1.1, "num_beams": 1}
    assert generation_keywords(given, SIZE) == {
        "stop": ["\n"],
        "max_tokens": 5,
        "repeat_penalty": 1.1,
        "penalty_window": SIZE,
    }
    with pytest.raises(ll.InputError, match="num_beams"):
        generation_keywords({**given, "num_beams": 4}, SIZE)
    with pytest.raises(ll.InputError, match="up to 256 tokens"):
        generation_keywords({}, SIZE)


def test_a_chat_goes_through_the_template_and_gets_one_bos(harness):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    opened = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert harness.apply_chat_template(chat[:1]) == opened
    assert harness.apply_chat_template(chat, add_generation_prompt=False) == opened + "So"
    assert (
        harness.tok_encode(opened)[:2] == harness.tok_encode("<s>" + opened)[:2] == [BOS, IM_START]
    )
    assert HarnessModel(harness.llm, add_bos_token=False).tok_encode("a") == [ord("a")]


def test_a_missing_model_or_a_late_option_is_refused(harness):
    with pytest.raises(ll.InputError, match="pretrained=SOURCE"):
        HarnessModel()
    with pytest.raises(ll.InputError, match="sequences cannot change"):
        HarnessModel(harness.llm, sequences=2)
