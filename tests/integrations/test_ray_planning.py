"""The decisions behind the Ray integration, none of which needs Ray to run."""

import json
import pickle
import socket
import subprocess
import sys

import pytest

pytest.importorskip("ray")

import llamaloom as ll
from llamaloom.bulk.jobs.generate import Task
from llamaloom.bulk.rows import Row
from llamaloom.integrations.ray import affinity, job
from llamaloom.integrations.ray.affinity import Affinity, prefix_keys
from llamaloom.integrations.ray.connection import _check_reachable
from llamaloom.integrations.ray.resources import Pool, plan_pool, portable
from llamaloom.integrations.ray.settings import read_settings
from tests.cli.row_jobs import invoke

CHAT = "/v1/chat/completions"


def keys(*contents, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    return prefix_keys(CHAT, json.dumps({"messages": messages, **fields}).encode())


def test_a_longer_conversation_has_the_keys_of_its_start():
    start = keys("a" * 300)
    assert len(start) == 2
    assert keys("a" * 300, "b" * 300, temperature=1)[:2] == start
    for other in keys("b" + "a" * 299), keys("a" * 300, cache_salt="s"), keys("a" * 300, tools=[1]):
        assert set(other).isdisjoint(start)


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}'])
def test_a_bad_body_has_no_keys(body):
    assert prefix_keys(CHAT, body) == []


def test_the_longest_prefix_wins_until_its_replica_is_overloaded():
    ranks = Affinity(imbalance=4)
    ranks.remember("short", keys("a" * 300))
    ranks.remember("long", keys("a" * 600))
    asked = keys("a" * 900)
    assert ranks.rank(asked, {"idle": 0, "short": 0, "long": 3}) == ["long", "short", "idle"]
    assert ranks.rank(asked, {"idle": 0, "short": 3, "long": 4}) == ["short", "idle", "long"]
    assert ranks.rank([], {"idle": 2, "short": 1, "long": 3}) == ["short", "idle", "long"]


def test_replicas_that_are_gone_and_old_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "_KEPT_BLOCKS", 3)
    ranks, loads = Affinity(imbalance=4), {"a": 1, "b": 0}
    ranks.remember("a", keys("x" * 300))
    assert ranks.rank(keys("x" * 300), loads)[0] == "a"
    ranks.remember("a", keys("y" * 400))
    assert ranks.rank(keys("x" * 300), loads)[0] == "b"
    ranks.rank([], {"b": 0})
    assert ranks.rank(keys("y" * 400), loads)[0] == "b"


@pytest.mark.parametrize(
    ("nodes", "given", "expected"),
    [
        ([{"CPU": 16}, {"CPU": 16}, {"memory": 1}], {}, Pool(2, 16, 0)),
        ([{"CPU": 16}, {"CPU": 8}], {}, Pool(2, 8, 0)),
        ([{"CPU": 16}, {"CPU": 10}], {"cpus": 4}, Pool(6, 4, 0)),
        ([{"CPU": 16}, {"CPU": 16}], {"workers": 5}, Pool(5, 5, 0)),
        ([{"CPU": 2}], {"workers": 3}, Pool(3, 1, 0)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}], {}, Pool(4, 8, 1)),
        ([{"CPU": 32, "GPU": 4}], {"use_gpus": False}, Pool(1, 32, 0)),
        ([{"memory": 1}], {"workers": 9, "cpus": 8}, Pool(9, 8, 0)),
    ],
)
def test_a_pool_fills_the_cluster(nodes, given, expected):
    assert (
        plan_pool(nodes, **{"workers": None, "cpus": None, "use_gpus": True, **given}) == expected
    )


def test_a_worker_that_fits_no_node_is_refused():
    with pytest.raises(ll.InputError, match="has 4 CPUs, and one needs 8"):
        plan_pool([{"CPU": 4}], workers=None, cpus=8, use_gpus=True)


def test_only_a_path_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    assert portable("folder:F16") == f"{tmp_path}/folder:F16"
    assert portable("org/repo:F16") == "org/repo:F16"


def test_a_long_input_is_read_a_wave_at_a_time_and_up_to_its_fault(monkeypatch):
    monkeypatch.setattr(job, "_WAVE_CHUNKS", 2)
    read = []

    def rows():
        for index in range(9):
            read.append(index)
            yield Row(index, {})
        raise ll.InputError("The rest is damaged.")

    def indexes(wave):
        return [[row.index for row in pickle.loads(chunk["rows"])] for chunk in wave]

    waves = job.waves(rows(), 3)
    assert (indexes(next(waves)), len(read)) == ([[0, 1, 2], [3, 4, 5]], 6)
    assert indexes(next(waves)) == [[6, 7, 8]]
    with pytest.raises(ll.InputError, match="damaged"):
        next(waves)


def test_the_rest_runs_again_after_ray_gives_up_but_not_for_ever():
    from ray.exceptions import RayError

    given, answered = [], []

    def run(chunks):
        given.append(chunks)
        # Each pool answers one chunk, and none survives "bad".
        if chunks[0] != "bad":
            yield chunks[0]
        raise RayError

    with pytest.raises(RayError):
        answered.extend(job.persistently(run, [*"abcd", "bad", "e"]))
    assert answered == list("abcd")
    assert [len(chunks) for chunks in given] == [6, 5, 4, 3, 2, 2]


def test_a_worker_with_another_model_answers_nothing(tiny_paths, monkeypatch):
    monkeypatch.setattr(job.socket, "gethostname", lambda: "node7")
    recipe = job._Recipe(str(tiny_paths["attention"]), {"threads": 1}, Task(prompt="{text}"))
    answer = job._Worker(recipe, "another fingerprint")({"rows": pickle.dumps([])})
    with pytest.raises(ll.ModelError, match="on node7 is not the model"):
        raise pickle.loads(answer["records"])


@pytest.mark.parametrize("address", ["", "head", "head:x", "head:70000", "ray://head:10001"])
def test_an_address_that_cannot_work_is_refused(address):
    with pytest.raises(ll.InputError, match="auto"):
        _check_reachable(address)


def test_a_dead_address_fails_at_once():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="No Ray answers"):
            _check_reachable(f"127.0.0.1:{not_listening.getsockname()[1]}")


def test_workers_need_ray():
    with pytest.raises(ll.InputError, match="--workers needs --ray"):
        invoke("batch", "-p", "{text}", "--workers", 2, stdin="a\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("org/repo", "takes a dict"),
        ({}, "nothing to serve"),
        ({"model": "org/repo", "replica": 2}, "replica: Extra inputs"),
        ({"model": "org/repo", "replicas": 0}, "replicas: Input should be greater"),
        ({"model": "org/repo", "replicas": 3, "max_replicas": 2}, "max_replicas"),
        ({"model": "org/repo", "limits": {"max_n": 0}}, "max_n"),
        ({"model": "org/repo", "api_key": " "}, "api_key"),
    ],
)
def test_bad_serve_arguments_are_refused_before_any_replica_starts(args, message):
    with pytest.raises(ll.InputError, match=message):
        read_settings(args)


def test_the_servers_key_variable_guards_the_application_too(monkeypatch):
    monkeypatch.setenv("LLAMALOOM_API_KEY", "from the environment")
    assert read_settings({"model": "org/repo"}).api_key == "from the environment"


def test_the_command_can_set_rays_variables_before_ray_is_imported():
    code = "import sys, llamaloom.integrations.ray.connection; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
