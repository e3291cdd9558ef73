"""Each architecture's import, on tiny random models, against transformers."""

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
DECODERS = {
    "llama": ("llama", GROUPED),
    "llama 3": ("llama", {**GROUPED, "rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama with biases": ("llama", {**SHAPE, "attention_bias": True, "mlp_bias": True}),
    "llama, linear scaling": ("llama", {**SHAPE, "rope_parameters": LINEAR, "head_dim": 32}),
    "qwen2": ("qwen2", GROUPED),
    "qwen2, yarn": ("qwen2", {**GROUPED, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 32}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}),
}


def build(folder, head, family, settings, *, dtype=torch.float32, shard_size="1GB"):
    """Save a random model, and return it in float32 with the weights as they were saved."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **ids, **settings)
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


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
@pytest.mark.parametrize("name", DECODERS)
def test_log_probabilities_match(cache, tmp_path, name, shard_size):
    model = build(tmp_path / "m", "ForCausalLM", *DECODERS[name], shard_size=shard_size)
    assert (tmp_path / "m/model.safetensors").exists() == (shard_size == "1GB")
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


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
@pytest.mark.parametrize(("family", "settings"), [("bert", SHAPE), DECODERS["qwen3"]])
def test_token_embeddings_match(cache, tmp_path, family, settings, shard_size):
    model = build(tmp_path / "m", "", family, settings, shard_size=shard_size)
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
