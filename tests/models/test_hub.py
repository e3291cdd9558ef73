import errno
import os
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from llamaloom.errors import ModelError
from llamaloom.models.cache import cached_models
from llamaloom.models.inspection import read_gguf
from llamaloom.runtime.sources import resolve
from tests.models.checkpoints import edit_json
from tests.models.gguf_files import rewrite
from tests.models.hub_server import Hub
from tests.support.tiny_models import write_model


class Stop(Exception):
    pass


def stop_when_begun(progress):
    if progress.done:
        raise Stop


@pytest.fixture
def repo(hub, gguf_bytes):
    names = ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "old/m 1.gguf")
    hub.repos["org/repo"] = dict.fromkeys(names, gguf_bytes) | {"README.md": b"Hello"}
    return hub.repos["org/repo"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("org/repo", "m-Q4_K_M.gguf"),
        ("hf:org/repo:q8_0", "m-Q8_0.gguf"),
        ("org/repo/old/m 1.gguf", "old/m 1.gguf"),
    ],
)
def test_one_file_is_fetched_and_then_opens_with_no_network(hub, repo, source, name):
    reports = []
    path = resolve(source, on_progress=reports.append)
    assert path.read_bytes() == repo[name]
    assert [request.path for request in hub.transfers()] == [f"/org/repo/resolve/main/{name}"]
    assert [report.done for report in reports] == sorted(report.done for report in reports)
    assert (reports[0].done, reports[-1].done) == (0, len(repo[name]))
    hub.requests.clear()
    assert resolve(source) == resolve(f"ORG/Repo/{name}") == path
    assert hub.requests == []


def test_naming_one_shard_fetches_them_all(hub, tmp_path):
    (tmp_path / "repo").mkdir()
    whole = write_model(tmp_path / "whole.gguf")
    shards = rewrite(whole, tmp_path / "repo/m-F32.gguf", tensors_per_shard=8)
    hub.add_folder("org/repo", tmp_path / "repo")
    path = resolve(f"org/repo/{shards[1].name}")
    assert [each.name for each in read_gguf(path).paths] == [each.name for each in shards]
    assert resolve("org/repo:F32") == path
    assert len(hub.transfers()) == 3


def test_a_shard_that_the_repository_lacks_is_named_before_any_transfer(hub, gguf_bytes):
    hub.repos["org/repo"] = {"m-00001-of-00002.gguf": gguf_bytes}
    with pytest.raises(ModelError, match="has no file m-00002-of-00002"):
        resolve("org/repo")
    assert hub.transfers() == []


def test_dropped_connections_resume_and_no_byte_comes_twice(hub, repo, gguf_bytes):
    hub.faults = [{"after": 1000}] * 5 + [{"status": 503}]
    assert resolve("org/repo").read_bytes() == gguf_bytes
    assert hub.transfers()[-1].range == "bytes=5000-"
    assert hub.bytes_sent == len(gguf_bytes)


def test_a_later_call_resumes_what_failed(hub, repo, gguf_bytes):
    hub.faults = [{"after": 1000}] + [{"status": 503}] * 3
    with pytest.raises(ModelError, match=r"stopped at 1,000 of .* HTTP 503.* it will resume"):
        resolve("org/repo")
    assert [(model.type, model.size) for model in cached_models()] == [(None, 1000)]
    assert resolve("org/repo").read_bytes() == gguf_bytes
    assert hub.bytes_sent == len(gguf_bytes)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cancelled_download_resumes(hub, repo, gguf_bytes, honours_ranges):
    hub.faults, hub.honours_ranges = [{"after": 1000}], honours_ranges
    with pytest.raises(Stop):
        resolve("org/repo", on_progress=stop_when_begun)
    assert resolve("org/repo").read_bytes() == gguf_bytes
    assert hub.transfers()[-1].range == "bytes=1000-"


def test_a_file_that_changed_on_the_hub_starts_afresh(hub, repo, tmp_path):
    hub.faults = [{"after": 100_000}]
    with pytest.raises(Stop):
        resolve("org/repo", on_progress=stop_when_begun)
    repo["m-Q4_K_M.gguf"] = write_model(tmp_path / "new.gguf", seed=1).read_bytes()
    assert resolve("org/repo").read_bytes() == repo["m-Q4_K_M.gguf"]
    assert [model.type for model in cached_models()] == ["Q4_K_M"]


def test_a_damaged_transfer_is_discarded(hub, repo):
    hub.corrupts = True
    with pytest.raises(ModelError, match="arrived damaged"):
        resolve("org/repo")
    assert cached_models() == []


def test_a_file_that_is_no_gguf_is_not_cached(hub):
    hub.repos["org/repo"] = {"m.gguf": b"<!DOCTYPE html><html>"}
    with pytest.raises(ModelError, match=r"org/repo/m\.gguf is an HTML page"):
        resolve("org/repo")
    assert cached_models() == []


def test_a_gated_model_needs_hf_token(hub, repo, monkeypatch):
    hub.token = "hf_made_up"
    with pytest.raises(ModelError, match=r"HTTP 401.*HF_TOKEN"):
        resolve("org/repo")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert resolve("org/repo").is_file()


def test_the_token_is_not_sent_on_to_the_storage_server(hub, repo, gguf_bytes, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    hub.storage = storage = Hub()
    storage.repos, storage.faults = hub.repos, [{"after": 1000}]
    try:
        assert resolve("org/repo").read_bytes() == gguf_bytes
    finally:
        storage.close()
    assert [(each.token, each.range) for each in storage.transfers()] == [
        (None, None),
        (None, "bytes=1000-"),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("org/other", "HTTP 404.*Check the name"),
        ("org/repo:Q2_K", "has no Q2_K model. It has Q4_K_M, Q8_0"),
        ("org/repo/x.gguf", "has no file x.gguf. Its GGUF files: m-Q4_K_M"),
    ],
)
def test_what_the_hub_lacks_is_named(repo, source, message):
    with pytest.raises(ModelError, match=message):
        resolve(source)


def test_offline_mode_makes_no_request(hub, repo, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="is not in the cache"):
        resolve("org/repo")
    assert hub.requests == []


def test_too_little_disk_is_found_before_the_transfer(hub, repo, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    with pytest.raises(ModelError, match=r"1\.0 KiB free"):
        resolve("org/repo")
    assert hub.transfers() == []


def test_a_disk_that_fills_is_a_model_error(repo, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match=r"No space left.*LLAMALOOM_CACHE"):
        resolve("org/repo")


def test_safetensors_are_imported_once_and_not_kept(hub, folder):
    hub.add_folder("org/repo", folder)
    path = resolve("org/repo")
    assert [(m.source, m.paths) for m in cached_models()] == [("org/repo:Q8_0", (path,))]
    hub.requests.clear()
    assert resolve("org/repo") == resolve("org/repo:Q8_0") == path
    assert hub.requests == []
    assert read_gguf(resolve("org/repo:F16")).tensor("token_embd.weight").type == "f16"


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, folder):
    edit_json(folder / "config.json", model_type="t5", architectures=["T5Model"])
    hub.add_folder("org/repo", folder)
    with pytest.raises(ModelError, match="T5Model"):
        resolve("org/repo")
    assert hub.transfers(".safetensors") == []


def test_a_cancelled_import_keeps_the_downloaded_weights(hub, folder):
    def stop_import(progress):
        if progress.stage == "import":
            stop_when_begun(progress)

    hub.add_folder("org/repo", folder)
    with pytest.raises(Stop):
        resolve("org/repo", on_progress=stop_import)
    assert resolve("org/repo").is_file()
    assert len(hub.transfers(".safetensors")) == 1


@pytest.fixture
def large(hub, gguf_bytes, monkeypatch):
    """A model that counts as too large for plain HTTP, though not in the library's own process."""
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 1000)
    hub.repos["org/large"] = {"a/large.gguf": gguf_bytes}
    return "org/large"


def test_a_large_file_comes_through_the_hub_library(hub, cache, large, gguf_bytes):
    reports = []
    assert resolve(large, on_progress=reports.append).read_bytes() == gguf_bytes
    # Only the library asks for a file by its commit.
    assert [request.path for request in hub.transfers()] == [
        f"/org/large/resolve/{'c' * 40}/a/large.gguf"
    ]
    assert reports[-1].fraction == 1
    assert not list(cache.rglob("transfer"))


def test_the_hub_librarys_transfer_can_fail_or_be_cancelled(hub, cache, large):
    def cancel(progress):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        resolve(large, on_progress=cancel)
    hub.faults = [{"status": 403}]
    with pytest.raises(ModelError, match=r"too large for plain HTTP.*hf_xet"):
        resolve(large)
    assert not [*cache.rglob("transfer"), *cache.rglob("*.gguf")]


def test_the_default_that_the_first_release_fetched_still_opens_offline(hub, gguf_bytes):
    hub.repos["org/m"] = dict.fromkeys(["m-BF16.gguf", "m-UD-Q4_K_XL.gguf"], gguf_bytes)
    fetched = resolve("org/m:BF16")
    hub.requests.clear()
    assert (resolve("org/m"), hub.requests) == (fetched, [])
