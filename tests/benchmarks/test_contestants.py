import sys
from contextlib import closing
from importlib.util import find_spec

import pytest

from benchmarks import contestants
from benchmarks.contestants.base import Setup
from benchmarks.drive import converse
from benchmarks.jobs import ChatJob
from llamaloom.runtime.sources import resolve
from tests.conftest import SMOL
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


@pytest.mark.skipif(not find_spec("openvino_genai"), reason="openvino-genai is not installed")
def test_openvino_gives_each_caller_its_own_reply_and_loads_no_telemetry():
    job = ChatJob(
        conversations=[[f"Capital of {land}?"] for land in ("France", "Japan")], max_tokens=9
    )
    setup = Setup(job="edit", contestant="openvino", model=str(resolve(SMOL)), threads=1, seed=0)
    with closing(contestants.start(setup)) as peer:
        (france,), (japan,) = converse(lambda asked: peer.chat(asked, 9, None), job, in_flight=2)
    assert "Paris" in france.text and "Tokyo" in japan.text
    assert france.output_tokens == japan.output_tokens == 9
    assert sys.modules["openvino_telemetry"] is None
