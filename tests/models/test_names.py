import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaloom.errors import InputError, ModelError
from llamaloom.models.cache import remove
from llamaloom.models.names import find_source
from llamaloom.runtime.sources import resolve


def put(cache, repo, *files, data=b"", default="Q8_0"):
    entry = cache / "hub" / repo.lower()
    for name in files:
        (entry / name).parent.mkdir(parents=True, exist_ok=True)
        (entry / name).write_bytes(data)
    listed = [name.removeprefix("files/") for name in files if name.startswith("files/")]
    record = {"version": 1, "source": repo, "gguf_files": listed, "default_type": default}
    (entry / "entry.json").write_text(json.dumps(record))


@pytest.fixture(autouse=True)
def filled(cache, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(cache, "Org/Smol-135M", "imported/Q8_0.gguf")
    put(cache, "Org/Smol-135M-Instruct", "imported/Q8_0.gguf", "imported/F16.gguf")
    put(cache, "Org/Smol-360M-Instruct", "imported/Q4_0.gguf")
    put(cache, "Other/Wren-GGUF", "files/wren-Q4_K_M.gguf", "files/wren-Q8_0.gguf")
    put(cache, "Other/Finch", "partial/model.safetensors")


@pytest.mark.parametrize(
    ("part", "file"),
    [
        ("135m-inst", "org/smol-135m-instruct/imported/Q8_0.gguf"),
        ("135m-inst:f16", "org/smol-135m-instruct/imported/F16.gguf"),
        ("smol:F16", "org/smol-135m-instruct/imported/F16.gguf"),
        ("SMOL-135M", "org/smol-135m/imported/Q8_0.gguf"),
        ("360", "org/smol-360m-instruct/imported/Q4_0.gguf"),
        ("wren", "other/wren-gguf/files/wren-Q4_K_M.gguf"),
        ("wren:q8_0", "other/wren-gguf/files/wren-Q8_0.gguf"),
        ("wren-q8", "other/wren-gguf/files/wren-Q8_0.gguf"),
    ],
)
def test_a_part_of_one_name_opens_it_with_no_network(cache, hub, part, file):
    assert resolve(part) == cache / "hub" / file
    assert hub.requests == []


def test_other_nodes_are_given_the_whole_name():
    pytest.importorskip("ray")
    from llamaloom.integrations.ray.resources import portable

    given = ["135m-inst:f16", "wren-q8", "/mnt/shared/m.gguf", "Org/New"]
    whole = ["Org/Smol-135M-Instruct:F16", "Other/Wren-GGUF/wren-Q8_0.gguf", *given[2:]]
    assert list(map(portable, given)) == whole


def test_a_part_of_several_names_lists_them():
    with pytest.raises(ModelError, match=r"3 cached models: .*135M-Instruct:F16.*360M"):
        resolve("instruct")


@pytest.mark.parametrize("source", ["finch", "./wren", "~/wren", "/wren", Path("wren")])
def test_a_path_or_an_unfinished_download_is_not_completed(source):
    with pytest.raises(ModelError, match="does not exist"):
        resolve(source)


def test_what_is_on_disk_wins():
    Path("wren").touch()
    assert resolve("wren") == Path("wren").absolute()


@pytest.mark.parametrize(
    "source", ["smoll-360m", "smol_360M", "Org/Smol-360M", "Or/Smol-360M:Q4_0"]
)
def test_a_name_that_is_not_found_gets_suggestions(source):
    with pytest.raises(ModelError, match="Did you mean Org/Smol-360M-Instruct:Q4_0"):
        resolve(source)


def test_a_name_like_no_other_gets_none():
    with pytest.raises(ModelError) as raised:
        resolve("elephant")
    assert "Did you mean" not in str(raised.value)


def test_an_imported_folder_goes_by_its_own_name_and_not_its_parents(folder, tmp_path):
    imported = resolve(folder)
    assert resolve("tiny-ll") == imported
    with pytest.raises(ModelError, match="does not exist"):
        resolve(tmp_path.name)


def test_nothing_is_deleted_by_a_part_of_its_name(cache):
    with pytest.raises(ModelError, match="not in the cache"):
        remove("wren", lambda progress: None)
    assert resolve("wren").exists()


_PIECES = [
    "smol",
    "135M",
    "Org",
    "/",
    ":",
    "q8_0",
    ".gguf",
    "-",
    "İ",
    "ß",
    " ",
    "\udc80",
    "x" * 300,
]


def test_any_text_is_a_source_or_a_typed_error():
    @settings(max_examples=150)
    @given(st.lists(st.sampled_from(_PIECES), max_size=5).map("".join))
    def check(text):
        with contextlib.suppress(InputError, ModelError):
            found = find_source(text)
            assert hasattr(found, "repo") or found.path.exists()

    check()
