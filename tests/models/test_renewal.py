"""Imports that release 0.1 got wrong, and the jobs and state files that name them."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

import llamaloom as ll
from llamaloom.models import importing, renewal
from llamaloom.models.cache import cached_models, remove
from llamaloom.models.importer import plan, writer
from llamaloom.models.importing import Origin
from llamaloom.models.inspection import fingerprint, read_gguf
from llamaloom.models.other_caches import files_in
from llamaloom.models.projectors import find_projector
from llamaloom.runtime.sources import resolve
from llamaloom.server import create_app
from tests.cli.row_jobs import invoke, records
from tests.models.checkpoints import VOCAB_SIZE, add_pooling, edit_json, edit_weights

TEXTS = ["the loom", "a shuttle " * 30, "she counted"]
ROWS = "".join(f"{text}\n" for text in TEXTS)


@pytest.fixture
def as_released(monkeypatch, cache):
    """Inside it, imports are made and recorded as release 0.1 did."""

    @contextmanager
    def patched():
        plan_import = plan.plan_import
        with monkeypatch.context() as patch:
            patch.setattr(plan, "plan_import", lambda files: plan_import(files).uncorrected)
            patch.setattr(writer, "with_own_head", lambda plan, weights: plan)
            patch.setattr(renewal, "note_checked", lambda *_: None)
            patch.setattr(renewal, "in_doubt", lambda *_: False)
            yield
        for record in cache.rglob("entry.json"):
            edit_json(record, version=1)

    return patched


def give_head(folder):
    head = np.random.default_rng(1).random((VOCAB_SIZE, 64), np.float32) - 0.5
    edit_weights(folder, {"lm_head.weight": head})


def give_settings(folder):
    add_pooling(folder)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=16)
    settings = {"prompts": {"sts": "s: "}, "default_prompt_name": "sts", "truncate_dim": 8}
    edit_json(folder / "config_sentence_transformers.json", **settings)


def give_eyes(folder):
    """Make it a SmolVLM."""
    text = json.loads((folder / "config.json").read_bytes())
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    names = {"model_type": "idefics3", "architectures": []}
    edit_json(folder / "config.json", **names, text_config=text, vision_config=vision)
    slots = plan.plan_import(Origin("m", files_in(folder)).checkpoint).blueprint.projector.slots
    edit_weights(
        folder, {"vision_model." + slot.source: np.ones(slot.shape, "f4") for slot in slots}
    )


@pytest.fixture(params=["folder", "repository"])
def publish(request, hub, folder):
    def name():
        hub.add_folder("org/m", folder)
        return "org/m" if request.param == "repository" else str(folder)

    return name


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("fault", [give_head, give_settings])
def test_a_faulty_import_is_made_again_once(as_released, folder, publish, hub, fault, kind):
    fault(folder)
    source = f"{publish()}:{kind}"
    with as_released():
        old = fingerprint(read_gguf(resolve(source)))
    new = read_gguf(resolve(source))
    assert new.tensor("output.weight") or new.metadata["llamaloom.dimensions"] == 8
    hub.requests.clear()
    assert fingerprint(read_gguf(resolve(f"{source}-OLD"))) == old
    remove(f"{source}-OLD", lambda progress: None)
    assert renewal.earlier_fingerprints(new.paths[0]) == [old]
    assert read_gguf(resolve(source)).stamps == new.stamps
    assert ([model.type for model in cached_models()], hub.requests) == ([kind], [])


def test_it_opens_as_it_is_until_its_source_can_be_reached(as_released, folder, hub, monkeypatch):
    give_head(folder)
    hub.add_folder("org/m", folder)
    with as_released():
        old = resolve("org/m").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert resolve("org/m").read_bytes() == old
    hub.corrupts = True
    assert resolve("org/m").read_bytes() == old
    hub.corrupts = False
    assert read_gguf(resolve("org/m")).tensor("output.weight")


def test_a_hub_that_hangs_is_asked_once_a_day(as_released, folder, hub, monkeypatch):
    give_head(folder)
    hub.add_folder("org/m", folder)
    with as_released():
        resolve("org/m")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        patch.setattr(importing, "_LONG_WAIT_SECONDS", 0)
        resolve("org/m")
    hub.requests.clear()
    assert not read_gguf(resolve("org/m")).tensor("output.weight")
    assert not hub.requests
    monkeypatch.setattr(importing, "_RETRY_SECONDS", 0)
    assert read_gguf(resolve("org/m")).tensor("output.weight")


@pytest.mark.parametrize(("copy", "downloads"), [(False, 0), (True, 1)])
def test_a_sound_import_is_left_alone(as_released, folder, hub, copy, downloads):
    if copy:
        table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
        edit_weights(folder, {"lm_head.weight": table})
    hub.add_folder("org/m", folder)
    with as_released():
        before = read_gguf(resolve("org/m")).stamps
    hub.requests.clear()
    assert read_gguf(resolve("org/m")).stamps == before
    # The first transfer ends with the header.
    assert len(hub.transfers(".safetensors")) == 1 + downloads
    hub.requests.clear()
    resolve("org/m")
    assert ([model.type for model in cached_models()], hub.requests) == (["Q8_0"], [])


def test_the_hub_is_not_asked_about_an_import_that_no_fault_touched(as_released, folder, hub):
    give_head(folder)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    hub.add_folder("org/m", folder)
    with as_released():
        resolve("org/m")
    hub.requests.clear()
    resolve("org/m")
    assert hub.requests == []


@pytest.mark.parametrize("kept", [True, False])
def test_a_small_smolvlm_moves_to_16_bits_and_its_jobs_resume(as_released, cache, folder, kept):
    give_eyes(folder)
    with as_released():
        old = resolve(folder)
        begun = fingerprint(read_gguf(old))
    assert resolve(f"{folder}:Q8_0") == old
    if not kept:
        shutil.rmtree(cache)
    new = resolve(folder)
    assert (new.name, find_projector(folder).name) == ("F16.gguf", "mmproj-F16.gguf")
    assert renewal.model_of_job(new, begun) == (old if kept else new, begun)


def test_a_server_of_all_cached_models_has_them_made_again(as_released, folder):
    give_head(folder)
    with as_released():
        path = resolve(folder)
    create_app(all_cached=True)
    assert read_gguf(path).tensor("output.weight")


def stop_after_one_row(output):
    whole = records(output)
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    return whole


@pytest.mark.parametrize("kept", [True, False])
def test_a_batch_job_resumes_with_the_old_import_if_that_is_kept(
    as_released, folder, cache, tmp_path, kept
):
    give_head(folder)
    out = tmp_path / "out.jsonl"
    job = ("batch", "-m", folder, "-p", "{text}", "--raw", "--max-tokens", 4, "--threads", 1)
    with as_released():
        invoke(*job, "-o", out, stdin=ROWS)
    old = stop_after_one_row(out)
    if not kept:
        shutil.rmtree(cache)
    new = records(invoke(*job, stdin=ROWS))
    invoke(*job, "-o", out, "--resume", stdin=ROWS)
    assert old[1:] != new[1:]
    assert records(out) == (old if kept else old[:1] + new[1:])


@pytest.mark.parametrize("kept", [True, False])
def test_an_embed_job_resumes_with_the_defaults_that_it_began_with(
    as_released, folder, cache, tmp_path, kept
):
    give_settings(folder)
    folder = folder.rename(folder.with_name("e5-small"))
    out, job = tmp_path / "out.jsonl", ("embed", "-m", folder, "--truncate", "--threads", 1)
    with as_released():
        invoke(*job, "--max-length", 512, "-o", out, stdin=ROWS)
    saved = json.loads((record := tmp_path / "out.jsonl.job").read_bytes())["settings"]
    del saved["width"]
    edit_json(record, settings={**saved, "role": "document", "max_length": None})
    old = stop_after_one_row(out)
    if not kept:
        shutil.rmtree(cache)
    invoke(*job, "-o", out, "--resume", stdin=ROWS)
    vectors = ([row["embedding"] for row in rows] for rows in (records(out), old))
    np.testing.assert_allclose(*vectors, atol=3e-3)


@pytest.mark.parametrize("kept", [True, False])
def test_a_state_file_of_the_old_import_opens_and_is_computed_again(
    as_released, folder, cache, tmp_path, kept
):
    give_head(folder)
    with as_released(), ll.Model(folder) as model, model.context(threads=1) as context:
        sequence = context.sequence()
        sequence.feed([5, 6, 7])
        sequence.save(tmp_path / "state")
    if not kept:
        shutil.rmtree(cache)
    with ll.Model(folder) as model, model.context(threads=1) as context:
        loaded, fresh = context.sequence(), context.sequence()
        loaded.load(tmp_path / "state")
        np.testing.assert_allclose(loaded.logits([]), fresh.logits([5, 6, 7]), atol=0.02)
