import hashlib
import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest

import llamaloom as ll
from tests.api.scripts import noise
from tests.support.tiny_models import write_adapter, write_model

SAMPLE = Path(__file__).parent / "data" / "version-1.state"


@pytest.fixture
def saved(new_context, tmp_path):
    seq = new_context().sequence()
    seq.feed(noise(40))
    seq.save(tmp_path / "模型 é.state")
    return tmp_path / "模型 é.state"


def edit_header(path, change):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data, 12)
    header = json.loads(data[20 : 20 + length])
    change(header)
    text = json.dumps(header).encode()
    body = data[:12] + struct.pack("<Q", len(text)) + text + data[20 + length : -32]
    path.write_bytes(body + hashlib.sha256(body).digest())


def refused(seq, path, match=None):
    if not seq.tokens:
        seq.feed([65, 66])
    before = seq.logits()
    with pytest.raises(ll.StateError, match=match):
        seq.load(path)
    assert seq.tokens == [65, 66]
    np.testing.assert_array_equal(seq.logits(), before)


def test_loading_restores_state_and_checkpoints_and_computes_nothing(new_context, kind, tmp_path):
    seq = new_context(kind).sequence()
    seq.feed(noise(100))
    seq.checkpoint()
    logits = seq.logits(noise(50, 1))
    seq.save(tmp_path / "state")
    context = new_context(kind, sequences=2)
    other = context.sequence()
    other.load(tmp_path / "state")
    np.testing.assert_array_equal(other.logits(), logits)
    np.testing.assert_allclose(other.logits([65]), seq.logits([65]), atol=1e-2)
    assert context.stats().computed_tokens == 1
    other.erase([(101, 151)])
    other.logits()
    assert context.stats().computed_tokens == 2


def test_other_weights_of_the_same_shape_are_refused(saved, tmp_path):
    with ll.Model(write_model(tmp_path / "other.gguf", seed=1)) as model:
        refused(model.context(threads=1).sequence(), saved, "other weights")


def test_another_adapter_cache_type_or_a_small_context_is_refused(saved, new_context, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf")
    refused(new_context(lora=adapter).sequence(), saved, "other adapters")
    refused(new_context(key_type="f32").sequence(), saved, "another key_type")
    refused(new_context(context_size=32).sequence(), saved, "40 tokens .* holds 32")


def test_any_cut_flip_or_addition_is_refused(saved, new_context):
    data, seq, rng = saved.read_bytes(), new_context().sequence(), random.Random(0)
    places = [
        *range(40),
        *rng.sample(range(600), 60),
        *rng.sample(range(len(data)), 40),
        len(data) - 1,
    ]
    for place in places:
        flipped = data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
        for broken in (data[:place], flipped, data + b"\n"):
            saved.write_bytes(broken)
            refused(seq, saved)


@pytest.mark.parametrize(
    "fields",
    [{"tokens": [10**6] * 40}, {"tokens": [-1]}, {"computed": 41}, {"tokens": "x"}, {"main": None}],
)
def test_a_header_that_makes_no_sense_is_refused_despite_its_checksum(saved, new_context, fields):
    edit_header(saved, lambda header: header.update(fields))
    refused(new_context().sequence(), saved, "damaged")


def test_a_missing_file_a_folder_and_a_newer_format_are_named(saved, new_context, tmp_path):
    seq = new_context().sequence()
    refused(seq, tmp_path / "absent", "cannot be read")
    refused(seq, tmp_path, "cannot be read")
    saved.write_bytes(saved.read_bytes().replace(b"LLOOMSEQ\1", b"LLOOMSEQ\2"))
    refused(seq, saved, "format version 2")


def test_a_failed_save_leaves_nothing_behind(new_context, tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(ll.StateError, match="cannot be written"):
        new_context().sequence().save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_another_engine_version_opens_by_replaying(saved, new_context, fresh_logits):
    edit_header(saved, lambda header: header["engine"].update(version="older"))
    seq = new_context().sequence()
    seq.load(saved)
    np.testing.assert_allclose(seq.logits(), fresh_logits("attention", noise(40)), atol=1e-2)
    assert seq.meter.replayed_tokens == 40


def test_a_version_1_file_opens(new_context, fresh_logits, tiny_paths, tmp_path):
    # The tiny model's bytes depend on the versions of gguf and numpy, which are not the format's.
    weights = hashlib.sha256(hashlib.sha256(tiny_paths["hybrid"].read_bytes()).digest())
    (path := tmp_path / "state").write_bytes(SAMPLE.read_bytes())
    edit_header(path, lambda header: header["model"].update(weights=weights.hexdigest()))
    seq = new_context("hybrid").sequence()
    seq.load(path)
    assert bytes(seq.tokens) == b"version one"
    seq.erase([(8, 11)])
    np.testing.assert_allclose(
        seq.logits([49]), fresh_logits("hybrid", list(b"version 1")), atol=1e-2
    )
