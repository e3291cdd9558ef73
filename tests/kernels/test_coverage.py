from dataclasses import replace

import pytest

from llamaloom.kernels.coverage import left_to_llama_cpp
from llamaloom.models.inspection import read_gguf


@pytest.fixture
def dense(tiny_paths):
    return read_gguf(tiny_paths["attention"])


def retyped(info, part, kind="iq2_s"):
    tensors = (replace(t, type=kind) if part in t.name else t for t in info.tensors)
    return replace(info, tensors=tuple(tensors))


def test_the_kinds_of_model_that_we_take_whole_leave_nothing(tiny_paths):
    found = {kind: left_to_llama_cpp(read_gguf(path), "AVX2") for kind, path in tiny_paths.items()}
    assert found == {"attention": [], "window": [], "hybrid": [], "recurrent": ["its Mamba scans"]}


def test_weights_of_another_type_count_only_as_a_large_share(dense):
    assert left_to_llama_cpp(retyped(dense, "blk.0.attn_q"), "AVX2") == []
    assert left_to_llama_cpp(retyped(dense, "blk."), "AVX2") == [
        "100% of its layers' weights (in iq2_s)"
    ]


def test_options_and_alibi_are_named(dense):
    assert left_to_llama_cpp(dense, "AVX2", packs=False, flash_attention=False) == [
        "100% of its layers' weights (in f32)",
        "its attention (flash attention is off)",
    ]
    assert left_to_llama_cpp(retyped(dense, "blk.", "q4_k"), "AVX2", packs=False) == []
    biased = replace(dense, metadata={**dense.metadata, "llama.attention.max_alibi_bias": 8.0})
    assert left_to_llama_cpp(biased, "AVX2") == ["its attention (it uses ALiBi)"]
