from contextlib import closing

import pytest

from benchmarks import contestants
from benchmarks.contestants.base import Setup
from tests.support.tiny_models import write_model

ITEMS = [
    ("Rules first. Who?", [" me", " men", " m", " you"]),
    ("Rules first. Why?", [" so", " as"]),
]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    model = str(write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", add_bos=False))
    return lambda who, job: closing(
        contestants.start(Setup(job=job, contestant=who, model=model, threads=1, seed=0))
    )


def test_llama_scores_as_if_afresh_but_computes_the_preamble_once(start):
    afresh, rows = [], 0
    for context, choices in ITEMS:
        for choice in choices:
            with start("Llama", "score") as llama:
                afresh += llama.score([(context, [choice])])[0]
                rows += llama.counters()["rows"]
    with start("Llama", "score") as llama:
        totals = [total for row in llama.score(ITEMS) for total in row]
        assert llama.counters()["rows"] < rows / 3
    assert totals == pytest.approx(afresh, abs=0.02)


def test_llama_and_llamaloom_do_the_same_work_on_a_chat(start):
    replies = []
    for who in ("Llama", "llamaloom"):
        with start(who, "single") as contestant:
            replies.append(contestant.chat([{"role": "user", "content": "Hello"}], 12, None))
    assert replies[0].prompt_tokens == replies[1].prompt_tokens
    assert min(reply.output_tokens for reply in replies) >= 12
