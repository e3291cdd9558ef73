import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks import chart, results, tables
from benchmarks.__main__ import main
from benchmarks.contestants.base import Setup
from benchmarks.results import JobResult, Round, Run, Spread
from benchmarks.rounds import measure

SUBJECT = Setup(job="edit", contestant="llamaloom", model="m.gguf", threads=2, seed=6)


def job(seconds, *, seed=0):
    """A result from each contestant's seconds in successive rounds."""
    rounds = [
        {who: Run(taken, 100, {"peak_mib": 500}) for who, taken in zip(seconds, row, strict=True)}
        for row in zip(*seconds.values(), strict=True)
    ]
    rounds = [Round(number, "abc", runs) for number, runs in enumerate(rounds, seed)]
    return JobResult("tokens", "llamaloom", {"Machine": "test"}, rounds)


def test_ratios_are_taken_within_rounds_so_that_drift_cancels():
    result = job({"llamaloom": [1, 10, 4], "Llama": [2, 30, 4]})
    assert result.ratio("Llama") == Spread(median=2, low=1, high=3, count=3)


def test_rounds_alternate_their_order_and_a_side_peer_sits_out_the_last():
    order = []

    def run(setup):
        order.append(f"{setup.contestant}{setup.seed}")
        return Run(1, 1)

    so_far = list(measure(SUBJECT, 3, {"a": 3, "b": 2}, failed=pytest.fail, run=run))
    assert order == ["a6", "llamaloom6", "b6", "b7", "llamaloom7", "a7", "a8", "llamaloom8"]
    assert [len(result.rounds) for result in so_far] == [1, 2, 3]


@pytest.mark.parametrize(
    ("broken", "counts"),
    [("a", {"llamaloom": 3, "a": 1, "b": 3}), ("llamaloom", {"llamaloom": 1, "a": 1, "b": 1})],
)
def test_a_failure_is_reported_once_and_loses_no_finished_round(broken, counts):
    failures = []

    def run(setup):
        if setup.contestant == broken and setup.seed > 6:
            raise RuntimeError("it broke")
        return Run(1, 1)

    *_, result = measure(SUBJECT, 3, {"a": 3, "b": 3}, failed=failures.append, run=run)
    assert {who: len(result.runs(who)) for who in counts} == counts
    assert failures == ["it broke"]


def test_saving_replaces_repeated_pairs_and_keeps_other_seeds_and_jobs(tmp_path):
    path = tmp_path / "results.json"
    results.save(path, "single", job({"llamaloom": [1, 1], "Llama": [2, 9]}))
    results.save(path, "edit", job({"llamaloom": [2]}))
    results.save(path, "single", job({"llamaloom": [1, 1], "Llama": [3, 4]}, seed=1))
    assert results.load(path) == {
        "single": job({"llamaloom": [1, 1, 1], "Llama": [2, 3, 4]}),
        "edit": job({"llamaloom": [2]}),
    }


def test_a_peer_measured_later_leaves_the_earlier_pairs_whole():
    earlier = job({"llamaloom": [1], "Llama": [2]})
    merged = results.merge(earlier, job({"llamaloom": [5], "llama-server": [15]}))
    assert (merged.ratio("Llama").median, merged.ratio("llama-server").median) == (2, 3)
    assert [run.seconds for run in merged.runs("llamaloom")] == [5]


def test_results_from_another_setting_are_not_mixed_in():
    moved = replace(job({"llamaloom": [1]}), setting={"Machine": "another"})
    assert results.merge(job({"llamaloom": [1, 1], "Llama": [2, 2]}), moved) == moved


@pytest.mark.parametrize("text", ["[1]", "notes", '{"format": 2, "jobs": {}}'])
def test_another_file_is_refused_before_any_run_and_left_alone(tmp_path, text):
    path = tmp_path / "other.json"
    path.write_text(text)
    done = CliRunner().invoke(main, ["single", "--save", str(path)])
    assert done.exit_code == 1
    assert "does not hold benchmark results" in done.output
    assert path.read_text() == text


def test_a_file_of_format_1_gives_a_table_and_a_chart(tmp_path, monkeypatch):
    runs = {
        "llamaloom": {"seconds": 1, "work": 20, "figures": {"decode_share": 0.985}},
        "Llama": {"seconds": 4, "work": 20, "figures": {"accuracy": 0.8}},
    }
    rounds = [{"seed": 0, "revision": "abc", "runs": runs}]
    score = {"unit": "questions", "subject": "llamaloom", "setting": {}, "rounds": rounds}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.json").write_text(json.dumps({"format": 1, "jobs": {"score": score}}))
    done = CliRunner().invoke(main, ["--show", "r.json", "--table", "t.md", "--chart", "c.svg"])
    assert (tmp_path / "t.md").read_text() == done.output
    assert all(words in done.output for words in ("**4.00x**", "98.5%", "accuracy 80.0%"))
    assert "4.00x Llama" in (tmp_path / "c.svg").read_text()


def test_the_table_gives_rate_ratio_range_and_memory():
    table = tables.markdown({"single": job({"llamaloom": [1, 1, 1], "Llama": [2, 4, 5]})})
    assert "| Llama | 25.00 tokens/s | **4.00x** (2.00 to 5.00; 3) | 500 MiB |" in table


def test_the_chart_shows_the_lead_over_the_fastest_peer_only():
    seconds = {"llamaloom": [2], "llamaloom-http": [2], "Llama": [9], "llama-server": [3]}
    words = "".join(ElementTree.fromstring(chart.svg({"parallel": job(seconds)})).itertext())
    assert "1.50x llama-server" in words
    assert "Llama" not in words
