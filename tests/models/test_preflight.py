"""Metadata that aborts the process if the engine gets to see it."""

import pytest

from llamaloom.errors import ModelError
from llamaloom.models.inspection import read_gguf
from llamaloom.models.preflight import check_loadable
from tests.models.gguf_files import rewrite
from tests.support.engine_source import engine_source
from tests.support.tiny_encoders import write_bert, write_qwen3
from tests.support.tiny_models import KINDS, write_adapter, write_model

EXPERTS = {"llama.expert_count": 8, "llama.expert_used_count": 2}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("attention", {"llama.block_count": 0}, "block_count is 0, not 1 to 512"),
        ("recurrent", {"mamba.block_count": 513}, "block_count is 513"),
        ("attention", {"llama.nextn_predict_layers": 3}, "more than its 2 layers"),
        ("attention", {"llama.attention.head_count_kv": 3}, "does not divide its 2 heads"),
        ("attention", {"llama.attention.head_count_kv": [2, 1]}, "differs between layers"),
        ("attention", {"llama.attention.value_length": 16}, "is 32, but its values have 16"),
        ("attention", {"llama.rope.dimension_count": 16}, "does not fit its heads of size 32"),
        ("window", {"gemma3.rope.dimension_count": 0}, "does not fit its heads"),
        ("hybrid", {"lfm2.rope.dimension_count": 3}, "does not fit its heads"),
        ("hybrid", {"lfm2.rope.dimension_count": 64}, "does not fit its heads"),
        ("window", {"gemma3.attention.sliding_window_pattern": 1}, "no layer slides"),
        ("attention", {"llama.embedding_length_out": 32}, "its layers give 64 numbers"),
        ("attention", {"llama.expert_count": 8}, "expert_used_count is 0"),
        ("attention", {"llama.expert_used_count": 2}, "it has 0 experts"),
        ("attention", {**EXPERTS, "llama.expert_count": 2000}, "limit of 1,024"),
        ("attention", {**EXPERTS, "llama.expert_group_count": 3}, "does not divide its 8"),
        ("attention", {**EXPERTS, "llama.expert_group_count": 2}, "expert_group_used_count"),
        ("attention", {"llama.rope.scaling.type": "llama3"}, "'llama3', not one of none, linear"),
        ("attention", {"llama.classifier.activation": "relu"}, "'relu', not one of"),
        ("attention", {"llama.attention.layer_norm_rms_epsilon": -1.0}, "epsilon is -1"),
        ("attention", {"tokenizer.ggml.model": "llama"}, "without byte tokens"),
        ("attention", {"general.alignment": 1}, "does not align its tensors"),
        ("attention", {"general.architecture": "clip"}, "projector"),
    ],
)
def test_odd_metadata_is_refused_by_name(tmp_path, kind, changes, cause):
    (path,) = rewrite(write_model(tmp_path / "a.gguf", kind), tmp_path / "b.gguf", changes)
    with pytest.raises(ModelError, match=cause):
        check_loadable(read_gguf(path))


@pytest.mark.parametrize("kind", KINDS)
def test_sound_models_pass(tmp_path, kind):
    assert check_loadable(read_gguf(write_model(tmp_path / "m.gguf", kind))) is None


@pytest.mark.parametrize("write", [write_bert, write_qwen3])
def test_an_encoder_must_give_the_width_that_it_claims(tmp_path, write):
    sound = write(tmp_path / "a.gguf")
    key = f"{read_gguf(sound).architecture}.embedding_length_out"
    check_loadable(read_gguf(*rewrite(sound, tmp_path / "b.gguf", {key: 64})))
    with pytest.raises(ModelError, match="embedding_length_out is 128"):
        check_loadable(read_gguf(*rewrite(sound, tmp_path / "c.gguf", {key: 128})))


def test_an_adapter_is_not_a_model(tmp_path):
    with pytest.raises(ModelError, match="is an adapter"):
        check_loadable(read_gguf(write_adapter(tmp_path / "lora.gguf")))


def test_a_vocabulary_alone_needs_vocab_only():
    info = read_gguf(engine_source() / "models/ggml-vocab-llama-spm.gguf")
    check_loadable(info, vocab_only=True)
    with pytest.raises(ModelError, match="vocab_only=True"):
        check_loadable(info)
