"""Models that `hf download` or llama.cpp has fetched."""

import huggingface_hub
import pytest
from huggingface_hub import constants

from llamaloom.errors import ModelError
from llamaloom.models.cache import remove
from llamaloom.models.inspection import read_gguf
from llamaloom.models.projectors import find_projector
from llamaloom.runtime.sources import resolve
from tests.models.checkpoints import add_pooling
from tests.support.tiny_vision import write_projector


@pytest.fixture
def fetched(hub):
    """Downloads files of a repository as `hf download` does, and forgets that it asked for them."""

    def fetch(repo, *names, **options):
        for name in names or hub.repos[repo]:
            path = huggingface_hub.hf_hub_download(repo, name, endpoint=hub.url, **options)
        hub.requests.clear()
        return path

    return fetch


@pytest.fixture
def offline(monkeypatch):
    return lambda on=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", on)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("online", [True, False])
@pytest.mark.parametrize("source", ["Org/Repo", "Org/Repo:Q4_K_M", "org/repo/m-Q4_K_M.gguf"])
def test_a_gguf_and_its_projector_are_used_where_they_lie(
    hub, fetched, offline, gguf_bytes, tmp_path, source, online
):
    projector = write_projector(tmp_path / "p.gguf", "gemma3").read_bytes()
    files = {"m-Q4_K_M.gguf": gguf_bytes, "m-Q8_0.gguf": gguf_bytes, "mmproj-F16.gguf": projector}
    hub.repos = {"Org/Repo": files, "org/repo": files}
    theirs = [fetched("Org/Repo", name) for name in ("m-Q4_K_M.gguf", "mmproj-F16.gguf")]
    offline(not online)
    assert [str(resolve(source)), str(find_projector(source))] == theirs
    assert hub.transfers() == []


def test_llama_cpps_own_folder_is_looked_in(hub, fetched, gguf_bytes, tmp_path, monkeypatch):
    hub.repos["o/r"] = {"m.gguf": gguf_bytes}
    theirs = fetched("o/r", cache_dir=tmp_path / "llama")
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    assert (str(resolve("o/r/m.gguf")), hub.requests) == (theirs, [])


def test_a_model_with_a_shard_missing_is_downloaded(hub, fetched, cache, gguf_bytes):
    hub.repos["o/r"] = {f"m-0000{n}-of-00002.gguf": gguf_bytes for n in (1, 2)}
    fetched("o/r", "m-00001-of-00002.gguf")
    assert resolve("o/r").is_relative_to(cache)


@pytest.mark.parametrize("online", [True, False])
def test_safetensors_are_imported_from_where_they_lie(
    hub, fetched, offline, folder, tmp_path, online
):
    hub.add_folder("o/tiny-llama", folder)
    fetched("o/tiny-llama")
    before = contents(tmp_path / "hf")
    offline(not online)
    assert resolve("o/tiny-llama").read_bytes() == resolve(folder).read_bytes()
    assert find_projector("o/tiny-llama") is None
    assert hub.transfers() == []
    remove("o/tiny-llama", lambda progress: None)
    assert contents(tmp_path / "hf") == before


def test_an_import_from_some_of_the_files_is_put_right_by_the_hub(hub, fetched, offline, folder):
    hub.add_folder("o/r", folder)
    fetched("o/r")
    add_pooling(folder, "lasttoken")
    hub.add_folder("o/r", folder)
    offline()
    assert read_gguf(resolve("o/r:F16")).get("pooling_type") is None
    offline(False)
    assert read_gguf(resolve("o/r:F16")).get("pooling_type") == 3


@pytest.mark.parametrize("source", ["o/r", "o/r:Q8_0", "o/r/m-Q8_0.gguf"])
def test_removal_leaves_another_tools_files_and_says_so(hub, fetched, gguf_bytes, source):
    hub.repos["o/r"] = {"m-Q8_0.gguf": gguf_bytes}
    fetched("o/r")
    path = resolve(source)
    with pytest.raises(ModelError, match=r"another tool.*hf cache rm"):
        remove(source, lambda progress: None)
    assert path.read_bytes() == gguf_bytes
