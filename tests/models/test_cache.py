import json
import shutil
import subprocess
import sys

import pytest

from llamaloom.errors import InputError, ModelError
from llamaloom.models.cache import cached_models, remove
from llamaloom.models.inspection import read_gguf
from llamaloom.runtime.sources import resolve
from tests.models.checkpoints import edit_json

# It says what stage it is in, and holds still in its first import until it gets a line.
CHILD = """
import sys
from llamaloom.runtime.sources import resolve

def report(progress):
    if progress.stage == "import" and progress.done:
        print("importing", flush=True)
        sys.stdin.readline()
    elif not progress.total:
        print("waiting", flush=True)

print(resolve(sys.argv[1], on_progress=report))
"""


def start(source):
    command = [sys.executable, "-c", CHILD, str(source)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def sources():
    return [model.source for model in cached_models()]


def ignore(progress):
    pass


def test_a_version_1_cache_opens_with_no_network(hub, cache, gguf_bytes):
    entry = cache / "hub/org/repo"
    for name in ("files/m-Q4_0.gguf", "imported/Q8_0.gguf"):
        (entry / name).parent.mkdir(parents=True)
        (entry / name).write_bytes(gguf_bytes)
    (entry / "entry.json").write_text(
        '{"version": 1, "source": "Org/Repo", "gguf_files": ["m-Q4_0.gguf"], '
        '"default_type": "Q8_0"}'
    )
    assert resolve("Org/Repo") == entry / "imported/Q8_0.gguf"
    assert resolve("Org/Repo:Q4_0") == entry / "files/m-Q4_0.gguf"
    assert sources() == ["Org/Repo:Q8_0", "Org/Repo/m-Q4_0.gguf"]
    assert hub.requests == []


def test_what_is_written_is_version_2(hub, cache, folder):
    hub.add_folder("Org/Repo", folder)
    assert resolve("Org/Repo") == cache / "hub/org/repo/imported/Q8_0.gguf"
    assert json.loads((cache / "hub/org/repo/entry.json").read_text()) == {
        "version": 2,
        "checked": {"Q8_0": True, "default": True},
        "source": "Org/Repo",
        "gguf_files": [],
        "default_type": "Q8_0",
    }


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 1, "source": 1, "gguf_files": 2, "default_type": {}}']
)
def test_a_damaged_record_is_made_again_without_a_second_download(hub, cache, gguf_bytes, text):
    hub.repos["org/repo"] = {"m.gguf": gguf_bytes}
    path = resolve("org/repo")
    (cache / "hub/org/repo/entry.json").write_text(text)
    assert sources() == ["org/repo/m.gguf"]
    assert resolve("org/repo") == path
    assert len(hub.transfers()) == 1


def test_of_two_processes_one_imports_and_the_other_waits(hub, folder, cache):
    hub.add_folder("org/repo", folder)
    with start("org/repo") as first:
        assert first.stdout.readline() == "importing\n"
        with start("org/repo") as second:
            try:
                assert second.stdout.readline() == "waiting\n"
                assert list(cache.rglob("*.gguf")) == []
            finally:
                firsts, seconds = (each.communicate()[0].splitlines() for each in (first, second))
    assert "importing" not in seconds
    assert firsts[-1] == seconds[-1]
    assert read_gguf(firsts[-1]).architecture == "llama"
    assert len(hub.transfers(".safetensors")) == 1


def test_an_import_that_is_killed_leaves_no_model_and_is_cleared_up(folder, cache):
    with start(folder) as child:
        assert child.stdout.readline() == "importing\n"
        child.kill()
    assert [model.type for model in cached_models()] == [None]
    assert read_gguf(resolve(folder)).architecture == "llama"
    assert list(cache.rglob("*.tmp")) == []


def test_a_folder_is_imported_again_only_when_it_changes(folder):
    reports = []
    resolve(folder)
    resolve(folder, on_progress=reports.append)
    assert reports == []
    edit_json(folder / "config.json", max_position_embeddings=1024)
    assert read_gguf(resolve(folder)).get("context_length") == 1024


def test_removal_takes_one_model_or_a_whole_repository(hub, gguf_bytes):
    kinds = ("F16", "Q4_0", "Q6_K", "Q8_0")
    hub.repos["org/repo"] = {f"m-{kind}.gguf": gguf_bytes for kind in kinds}
    for kind in kinds:
        resolve(f"org/repo:{kind}")
    assert remove("org/repo:q4_0", ignore) == [("org/repo/m-Q4_0.gguf", len(gguf_bytes))]
    remove("hf:org/repo/m-F16.gguf", ignore)
    assert sources() == ["org/repo/m-Q6_K.gguf", "org/repo/m-Q8_0.gguf"]
    with pytest.raises(ModelError, match="not in the cache"):
        remove("org/repo:F16", ignore)
    assert len(remove("org/repo", ignore)) == 2
    assert sources() == []


def test_removal_never_touches_the_users_files(folder, tmp_path, gguf_bytes):
    before = sorted(folder.iterdir())
    resolve(folder)
    remove(str(folder), ignore)
    assert (sources(), sorted(folder.iterdir())) == ([], before)
    (tmp_path / "mine.gguf").write_bytes(gguf_bytes)
    with pytest.raises(ModelError, match="not in the cache"):
        remove(str(tmp_path / "mine.gguf"), ignore)
    assert (tmp_path / "mine.gguf").exists()


@pytest.mark.parametrize("source", ["", "a\0b", "~\ud800"])
def test_removing_what_is_no_source_is_an_input_error(cache, source):
    with pytest.raises(InputError):
        remove(source, ignore)


def test_the_import_of_a_deleted_folder_can_be_removed(folder):
    resolve(folder)
    shutil.rmtree(folder)
    remove(*sources(), ignore)
    assert sources() == []


def test_a_cache_that_cannot_be_written_is_named(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path / "file"))
    with pytest.raises(ModelError, match=r"cannot be written.*LLAMALOOM_CACHE"):
        resolve(folder)
