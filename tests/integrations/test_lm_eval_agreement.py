"""Whole evaluations, against the harness's transformers backend."""

import json
import runpy
from functools import partialmethod

import pytest

pytest.importorskip("lm_eval")

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

from llamaloom.integrations.lm_eval import HarnessModel
from tests.integrations.local_tasks import write_tasks

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Shorter than the long text, which is then read in windows.
SIZE = 128
METRICS = {"pick": "acc,none", "say": "exact_match,bare", "read": "bits_per_byte,none"}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    # Otherwise even a local data set is reported to the library's makers.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def backends():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with HarnessModel(f"{REPO}:F16", context_size=SIZE, threads=1) as ours:
        yield ours, HFLM(REPO, device="cpu", dtype="float32", max_length=SIZE, batch_size=8)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["pick", "say", "read"], {"num_fewshot": 2}),
        (["pick", "say"], {"apply_chat_template": True, "limit": 4}),
    ],
    ids=["plain", "chat"],
)
def test_every_answer_agrees_with_transformers(backends, tasks, names, options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    ours, theirs = (
        lm_eval.simple_evaluate(model, tasks=names, task_manager=manager, **options)
        for model in backends
    )

    def answers(run, name):
        return [answer for sample in run["samples"][name] for (answer,) in sample["resps"]]

    for name in names:
        for mine, other in zip(*(run["samples"][name] for run in (ours, theirs)), strict=True):
            assert mine["arguments"] == other["arguments"]
        metric = METRICS[name]
        expected = theirs["results"][name][metric]
        assert ours["results"][name][metric] == pytest.approx(expected, rel=1e-3)
    assert answers(ours, "say") == answers(theirs, "say")
    assert all(answers(ours, "say"))
    for (total, greedy), other in zip(answers(ours, "pick"), answers(theirs, "pick"), strict=True):
        assert (total, greedy) == (pytest.approx(other[0], abs=0.05), other[1])


def test_the_harnesss_command_line_runs_it(tasks, tiny_paths, tmp_path, monkeypatch):
    # Listing the thousands of built-in tasks is slow.
    only_ours = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    model = f"pretrained={tiny_paths['attention']},threads=1"
    arguments = ["--model", "llamaloom", "--model_args", model, "--output_path", str(tmp_path)]
    monkeypatch.setattr("sys.argv", ["", *arguments, "--tasks", str(tasks / "pick.yaml")])
    runpy.run_module("llamaloom.integrations.lm_eval", run_name="__main__")
    (saved,) = tmp_path.rglob("results*.json")
    results = json.loads(saved.read_text())
    assert results["n-samples"]["pick"]["effective"] == 8
    assert len(results["config"]["model_sha"]) == 64
