"""Each architecture's import, on tiny random models, against transformers."""

import copy
from contextlib import closing

import numpy as np
import pytest

from llamaloom.models.inspection import read_gguf
from llamaloom.native.encoder import EncoderParams, NativeEncoder, Piece
from llamaloom.native.model import NativeModel
from llamaloom.runtime.sources import resolve
from tests.models.checkpoints import VOCAB_SIZE, add_pooling, make_tokenizer
from tests.models.logprobs import log_probabilities

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(4, 150, 96).tolist()
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
GROUPED = {**SHAPE, "num_key_value_heads": 2}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    "partial_rotary_factor": 0.75,
}
PHI = {**GROUPED, "pad_token_id": 0}
GEMMA = {
    **GROUPED,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
# These draw no near tie between two experts, which rounding could decide the other way.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODERN = {**SHAPE, "num_hidden_layers": 4, "local_attention": 16, "pad_token_id": 0}
MODERN |= {"cls_token_id": 0, "sep_token_id": 1}
DECODERS = {
    "llama": ("llama", GROUPED),
    "llama 3": ("llama", {**GROUPED, "rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {**SHAPE, "attention_bias": True, "mlp_bias": True}),
    "llama, linear scaling": ("llama", {**SHAPE, "rope_parameters": LINEAR, "head_dim": 32}),
    "qwen2": ("qwen2", GROUPED),
    "qwen2, yarn": ("qwen2", {**GROUPED, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 32}),
    "qwen3 moe": ("qwen3_moe", {**GROUPED, **EXPERTS, "head_dim": 32, "norm_topk_prob": True}),
    "mistral": ("mistral", {**GROUPED, "head_dim": 32}),
    "smollm3": ("smollm3", {**PHI, "num_hidden_layers": 5}),
    "gemma 3": ("gemma3_text", GEMMA),
    "gemma 3, capped": ("gemma3_text", {**GEMMA, "final_logit_softcapping": 2.0}),
    "phi-3": ("phi3", PHI),
    "phi-3, short": (
        "phi3",
        {**PHI, "rope_parameters": LONGROPE, "original_max_position_embeddings": 256}
        | {"max_position_embeddings": 1024},
    ),
    "phi-3, long": (
        "phi3",
        {**PHI, "rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    ),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}),
}


def build(folder, head, family, settings, *, dtype=torch.float32, shard_size="1GB"):
    """Save a random model, and return it in float32 with the weights as they were saved."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **ids, **copy.deepcopy(settings))
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    # Fresh weights are so small, and biases and norms so even, that a mix-up would not show.
    for parameter in model.requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) * 0.8 / config.hidden_size**0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer("bert" if family == "bert" else "gpt2").save(str(folder / "tokenizer.json"))
    return model.float()


def difference(model, source):
    expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1).numpy()
    return np.abs(log_probabilities(resolve(source), TOKENS) - expected)


def encode(path, *, rank=False):
    params = EncoderParams(rank=rank, max_length=256)
    with closing(NativeModel(path)) as model, closing(NativeEncoder(model, params)) as encoder:
        return encoder.compute([Piece(TOKENS)], threads=1).copy()


@pytest.mark.parametrize("name", DECODERS)
def test_log_probabilities_match(cache, tmp_path, name):
    model = build(tmp_path / "m", "ForCausalLM", *DECODERS[name], shard_size="100KB")
    assert not (tmp_path / "m/model.safetensors").exists()
    assert difference(model, f"{tmp_path / 'm'}:F16").max() < 0.02


@pytest.mark.parametrize(
    ("kind", "mean_error"),
    [
        ("F32", 0.002),
        ("F16", 0.003),
        ("BF16", 0.01),
        ("Q8_0", 0.03),
        ("Q4_0", 0.3),
        ("Q4_K_M", 0.3),
    ],
)
def test_each_type_stays_near_a_bfloat16_checkpoint(cache, tmp_path, kind, mean_error):
    settings = {**GROUPED, "hidden_size": 256, "intermediate_size": 256}
    model = build(tmp_path / "m", "ForCausalLM", "qwen2", settings, dtype=torch.bfloat16)
    assert difference(model, f"{tmp_path / 'm'}:{kind}").mean() < mean_error


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", SHAPE),
        ("xlm-roberta", SHAPE),
        ("roberta", {**SHAPE, "pad_token_id": 0}),
        ("modernbert", MODERN),
        ("modernbert", {**MODERN, "hidden_activation": "silu"}),
        DECODERS["qwen3"],
        ("qwen3", {**GROUPED, "is_causal": False}),
        ("llama", {**GROUPED, "is_causal": False}),
    ],
)
def test_token_embeddings_match(cache, tmp_path, family, settings):
    model = build(tmp_path / "m", "", family, settings)
    add_pooling(tmp_path / "m")
    expected = model(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    np.testing.assert_allclose(encode(resolve(tmp_path / "m")), expected, atol=0.02)


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_cross_encoder_keeps_its_pooler_and_its_score(cache, tmp_path, shard_size):
    settings = {**SHAPE, "num_labels": 1}
    model = build(
        tmp_path / "m", "ForSequenceClassification", "bert", settings, shard_size=shard_size
    )
    path = resolve(tmp_path / "m")
    pooler = model.bert.pooler.dense.weight.numpy()
    np.testing.assert_array_equal(read_gguf(path).read_tensor("cls.weight"), pooler)
    expected = model(torch.tensor([TOKENS])).logits.numpy()
    np.testing.assert_allclose(encode(path, rank=True), expected, atol=0.005)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("xlm-roberta", SHAPE),
        ("modernbert", {**MODERN, "classifier_pooling": "cls"}),
        ("modernbert", {**MODERN, "classifier_pooling": "mean"}),
    ],
)
def test_other_cross_encoders_keep_their_heads(cache, tmp_path, family, settings):
    settings = {**settings, "num_labels": 1}
    model = build(tmp_path / "m", "ForSequenceClassification", family, settings)
    expected = model(torch.tensor([TOKENS])).logits.numpy()
    np.testing.assert_allclose(encode(resolve(tmp_path / "m"), rank=True), expected, atol=0.005)
