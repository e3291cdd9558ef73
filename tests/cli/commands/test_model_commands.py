"""`pull`, `list`, `rm`, `inspect` and `doctor`."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest

from llamaloom.cli.main import main
from llamaloom.cli.progress import progress_bars
from llamaloom.errors import Error
from llamaloom.host.cpus import usable_cpus
from llamaloom.models.inspection import read_gguf
from llamaloom.models.memory import estimate
from llamaloom.models.progress import Progress
from llamaloom.native import devices
from tests.models import conftest as fixtures
from tests.models.gguf_files import rewrite
from tests.support.tiny_models import CHATML, write_adapter, write_model

cache, hub, gguf_bytes = fixtures.cache, fixtures.hub, fixtures.gguf_bytes


@pytest.fixture
def run(cache, monkeypatch, capsys):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["llamaloom", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output

    return call


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "m.gguf", "hybrid", context_size=8192)


def test_pull_list_and_rm(run, hub, cache, gguf_bytes):
    hub.repos["org/repo"] = {"m-Q4_0.gguf": gguf_bytes, "m-Q8_0.gguf": gguf_bytes}
    empty = run("list")
    assert (empty.out, "holds no models" in empty.err) == ("", True)
    paths = run("pull", "org/repo:Q4_0", "org/repo:Q8_0").out.splitlines()
    assert paths == [str(cache / "hub/org/repo/files" / name) for name in hub.repos["org/repo"]]
    assert [line.split()[:2] for line in run("list").out.splitlines()] == [
        ["SOURCE", "TYPE"],
        ["org/repo/m-Q4_0.gguf", "Q4_0"],
        ["org/repo/m-Q8_0.gguf", "Q8_0"],
    ]
    assert run("rm", "org/repo:Q4_0").out.startswith("Removed org/repo/m-Q4_0.gguf (")
    assert json.loads(run("list", "--json").out) == [
        {
            "source": "org/repo/m-Q8_0.gguf",
            "type": "Q8_0",
            "bytes": len(gguf_bytes),
            "files": paths[1:],
        }
    ]


@pytest.mark.parametrize("command", ["pull", "rm", "inspect"])
def test_an_error_is_one_line(run, hub, command):
    output = run(command, "org/missing", status=1)
    assert output.out == ""
    assert output.err.startswith("Error: org/missing is not") and output.err.count("\n") == 1


def test_the_model_can_come_from_the_option_or_the_environment(run, model, monkeypatch):
    assert run("pull", "-m", model).out == f"{model}\n"
    monkeypatch.setenv("LLAMALOOM_MODEL", str(model))
    assert run("inspect", "--template").out == CHATML


def test_inspect_shows_metadata_the_template_and_estimates(run, model):
    text = run("inspect", model).out
    lines = [line.split() for line in text.splitlines()]
    assert ["State", "hybrid"] in lines
    assert ["lfm2.attention.head_count_kv", "[0,", "2]"] in lines
    assert ["tokenizer.ggml.tokens", "[260", "items]"] in lines
    assert CHATML in text
    assert [line[0] for line in lines[-2:]] == ["4,096", "8,192"]


def test_inspect_estimates_for_the_options_given(run, model):
    options = ["--context-size", 512, "--sequences", 4, "--gpu-layers", 2, "--key-type", "q8_0"]
    expected = estimate(
        read_gguf(model), context_size=512, sequences=4, gpu_layers=2, key_type="q8_0"
    )
    record = json.loads(run("inspect", model, "--json", *options).out)
    assert record["estimates"] == [{"context_size": 512, **asdict(expected)}]


def test_inspect_shows_odd_files_safely(run, model, tmp_path):
    changes = {"general.name": "\x1b[2J", "lfm2.block_count": 0, "x": float("nan")}
    (odd,) = rewrite(model, tmp_path / "odd.gguf", changes)
    assert r"\x1b[2J" in run("inspect", odd).out
    assert json.loads(run("inspect", odd, "--json").out)["metadata"]["x"] == "nan"
    adapter = write_adapter(tmp_path / "lora.gguf")
    assert "Estimated" not in run("inspect", adapter).out
    assert "has no chat template" in run("inspect", adapter, "--template", status=1).err


def test_inspect_does_not_load_the_engine(model):
    command = [sys.executable, "-X", "importtime", "-m", "llamaloom", "inspect", model]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "llamaloom.models.memory" in imports and "llama_cpp" not in imports


def test_doctor_shows_the_engine_devices_and_threads(run):
    text = run("doctor").out
    assert f"llama.cpp {devices.engine_version()}" in text
    assert f"{usable_cpus()} usable" in text
    assert " ".join(devices.cpu_features()) in text
    assert "CPU: " in text


def test_doctor_says_why_the_engine_does_not_load(run, monkeypatch):
    def fail():
        raise Error("libcuda.so.1 was not found")

    monkeypatch.setattr(devices, "library", fail)
    output = run("doctor", status=1)
    assert "Python" in output.out and "libcuda.so.1 was not found" in output.err


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_one_line_elsewhere(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with progress_bars(delay=0) as report:
        for done in (1, 2):
            report(Progress("download", "org/[repo]", done, 4))
    output = capsys.readouterr()
    assert output.out == ""
    if terminal:
        assert "Downloading org/[repo]" in output.err and "50%" in output.err
    else:
        assert output.err == "Downloading org/[repo]\n"
