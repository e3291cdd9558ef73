"""`llamaloom batch --ray` on a real Ray."""

import json
import subprocess

import pytest

import llamaloom as ll
from tests.cli.row_jobs import PROGRAM, invoke, records
from tests.integrations.processes import eventually, workers_with
from tests.support.tiny_models import write_model

pytestmark = pytest.mark.ray
ROWS = 900


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Arguments with relative paths, and rows that fail in three ways."""
    monkeypatch.chdir(tmp_path)
    write_model("tiny.gguf")
    lines = [json.dumps({"text": f"row {i}", "odd": [i, {"n": 2**70}, None]}) for i in range(ROWS)]
    lines[5], lines[400], lines[-2] = "{broken", '{"other": 1}', json.dumps({"text": "x" * 300})
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    engine = ["-m", "tiny.gguf", "--context-size", "256"]
    return ["batch", "in.jsonl", "-p", "{text}", *engine, "--temperature", "1", "--max-tokens"]


def start(*arguments):
    pipe = subprocess.PIPE
    return subprocess.Popen([*PROGRAM, *arguments], stdout=pipe, stderr=pipe, text=True)


def assert_same(found, expected):
    def without_text(lines):
        return [{**line, "text": None} for line in lines]

    assert without_text(found) == without_text(expected)
    # Rounding depends on what shares a batch, so a sampled token may differ now and then.
    assert sum(a == b for a, b in zip(found, expected, strict=True)) > 0.9 * len(expected)


def test_each_row_lands_once_though_the_driver_and_then_a_worker_are_killed(cluster, job, tmp_path):
    expected = records(invoke(*job, 16, "--threads", 1))
    assert [line["index"] for line in expected if "error" in line] == [5, 400, ROWS - 2]
    output, model = tmp_path / "out.jsonl", tmp_path / "tiny.gguf"
    command = [*job, "16", "-o", output, "--ray", cluster, "--workers", "2"]

    def written():
        return output.read_bytes().count(b"\n") if output.exists() else 0

    with start(*command) as first:
        eventually(lambda: written() or first.poll() is not None)
        first.kill()
        before = written()
        assert 0 < before < ROWS / 2, first.stderr.read()
    eventually(lambda: not workers_with(model))

    with start(*command, "--resume") as second:
        eventually(lambda: written() > before or second.poll() is not None)
        workers_with(model)[0].kill()
        assert written() < ROWS - 200
        printed, said = second.communicate()
    assert (second.returncode, printed) == (0, ""), said
    assert "worker died" in said or "will be retried" in said
    assert "On Ray: 2 workers of 1 CPU." in said
    assert "Traceback" not in said
    assert_same(records(output), expected)

    # The job's record is the one that a run without Ray keeps.
    done = output.read_bytes()
    invoke(*job, 16, "--threads", 1, "-o", output, "--resume")
    # The row that did not fit is tried again, and so moves to the end.
    assert sorted(output.read_bytes().splitlines()) == sorted(done.splitlines())


def test_what_would_fail_every_row_is_the_same_one_line_error(cluster, job, tmp_path):
    arguments = [*job, "4", "--pool-size", "64", "-o", "out.jsonl"]
    with pytest.raises(ll.InputError) as alone:
        invoke(*arguments)
    with start(*arguments, "--ray", cluster, "-q") as run:
        said = run.communicate()[1]
    assert (run.returncode, said.splitlines()[-1]) == (1, f"Error: {alone.value}")
    assert "Traceback" not in said
    assert not (tmp_path / "out.jsonl").exists() or not (tmp_path / "out.jsonl").read_bytes()


def test_local_starts_a_ray_and_prints_nothing_but_the_rows(cluster, job, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}')
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    arguments = [*job, "8", "--schema", "schema.json", "-q"]
    with start(*arguments, "--ray", "local") as run:
        printed, said = run.communicate()
    assert run.returncode == 0, said
    # Ray warns when it has looked for an outside address and found none.
    assert [line for line in said.splitlines() if "ray log level" not in line] == []
    assert printed == invoke(*arguments).stdout
    assert {json.loads(line)["value"] for line in printed.splitlines()} <= {"yes", "no"}
