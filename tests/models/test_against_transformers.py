"""Each architecture's import, on tiny random models, against transformers."""

import copy
import json
from contextlib import closing

import numpy as np
import pytest
from tokenizers import Tokenizer

import llamaloom as ll
from llamaloom.errors import ModelError
from llamaloom.models.cache import cached_models
from llamaloom.models.inspection import read_gguf
from llamaloom.models.projectors import find_projector
from llamaloom.native.encoder import EncoderParams, NativeEncoder, Piece
from llamaloom.native.model import NativeModel
from llamaloom.native.projector import Projector
from llamaloom.runtime.sources import resolve
from tests.models.checkpoints import VOCAB_SIZE, add_pooling, edit_json, make_tokenizer
from tests.models.logprobs import log_probabilities

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = np.random.default_rng(0).integers(4, 150, 96).tolist()
IDS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1}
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
    config = transformers.AutoConfig.for_model(family, **IDS, **copy.deepcopy(settings))
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    # Fresh weights are so small, and biases and norms so even, that a mix-up would not show.
    for parameter in model.requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) * 0.8 / config.get_text_config().hidden_size ** 0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    style = {"bert": "bert", "xlm-roberta": "unigram"}.get(family, "gpt2")
    make_tokenizer(style).save(str(folder / "tokenizer.json"))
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


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma 3", "gpt2"])
def test_a_head_of_its_own_is_used_though_the_config_ties_it(cache, tmp_path, name):
    family, settings = DECODERS[name]
    build(tmp_path / "m", "ForCausalLM", family, {**settings, "tie_word_embeddings": False})
    edit_json(tmp_path / "m/config.json", tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m").requires_grad_(False)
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


def test_an_xlm_roberta_reranker_frames_a_pair_as_its_tokenizer_does(cache, tmp_path):
    settings = {**SHAPE, "num_labels": 1, "type_vocab_size": 1}
    model = build(tmp_path / "m", "ForSequenceClassification", "xlm-roberta", settings)
    pair = "the loom", "she counted 日本語"
    ids = Tokenizer.from_file(str(tmp_path / "m/tokenizer.json")).encode(*pair).ids
    with ll.Reranker(tmp_path / "m") as reranker:
        (ranked,) = reranker.rerank(pair[0], pair[1:])
    assert ranked.token_count == len(ids)
    assert ranked.logit == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=0.005)


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("ForCausalLM", {"tie_word_embeddings": True}),
        ("ForCausalLM", {"tie_word_embeddings": False}),
        ("ForSequenceClassification", {"num_labels": 1, "pad_token_id": 0}),
    ],
)
def test_qwen3s_reranker_scores_yes_against_no(cache, tmp_path, head, settings):
    folder = tmp_path / "Qwen3-Reranker-tiny"
    model = build(folder, head, "qwen3", {**GROUPED, **settings, "max_position_embeddings": 512})
    described = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = described["model"]["vocab"]
    vocab |= {"yes": len(vocab), "no": len(vocab) + 1}
    edit_json(folder / "tokenizer.json", **described)
    with ll.Reranker(folder) as reranker:
        (ranked,) = reranker.rerank("the loom", ["a shuttle"])
    template = read_gguf(resolve(folder)).metadata["tokenizer.chat_template.rerank"]
    text = template.format(query="the loom", document="a shuttle")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    logits = model(torch.tensor([ids])).logits[0]
    odds = logits[-1, vocab["yes"]] - logits[-1, vocab["no"]] if head == "ForCausalLM" else logits
    assert (ranked.token_count, ranked.logit) == (len(ids), pytest.approx(odds.item(), abs=0.01))
    if head == "ForCausalLM":
        assert difference(model, folder).max() < 0.02


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"scale_factor": 2, "text_config": {**IDS, **PHI, "model_type": "llama"}}),
        ("gemma3", {"mm_tokens_per_image": 4, "text_config": {**IDS, **GEMMA}}),
    ],
)
def test_a_model_that_reads_images_gives_both_files(cache, tmp_path, family, settings):
    vision = {**SHAPE, "hidden_size": 32, "image_size": 32, "patch_size": 8}
    folder, mean, deviation = tmp_path / "m", [0.4, 0.5, 0.6], [0.3, 0.2, 0.1]
    model = build(folder, "ForImageTextToText", family, {**settings, "vision_config": vision})
    processing = {"image_mean": mean, "image_std": deviation, "size": {"longest_edge": 32}}
    edit_json(folder / "preprocessor_config.json", **processing)
    source = f"{folder}:F16"
    assert difference(model, source).max() < 0.02

    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    given = torch.tensor((pixels / 255 - mean) / deviation).float().permute(2, 0, 1)[None]
    given = given[None] if family == "idefics3" else given
    expected = model.model.get_image_features(given).pooler_output[0].reshape(4, -1).numpy()
    with (
        closing(NativeModel(resolve(source))) as text,
        closing(Projector(find_projector(source), text, threads=1, gpu=False)) as projector,
        projector.encode((32, 32), pixels.tobytes(), 0) as chunks,
    ):
        *_, found = chunks
    np.testing.assert_allclose(found, expected, atol=0.02)

    assert find_projector(resolve(source)) == find_projector(source)
    (listed,) = cached_models()
    assert listed.paths == (resolve(source), find_projector(source))


def save_for_pytorch(model, folder):
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pytorch_file_gives_the_same_model_as_safetensors(hub, tmp_path, dtype):
    model = build(tmp_path / "m", "", "xlm-roberta", SHAPE, dtype=dtype)
    expected = resolve(tmp_path / "m").read_bytes()
    save_for_pytorch(model.to(dtype), tmp_path / "m")
    hub.add_folder("org/m", tmp_path / "m")
    assert resolve("org/m").read_bytes() == expected


def test_a_pytorch_file_with_more_than_plain_tensors_is_refused(cache, tmp_path):
    model = build(tmp_path / "m", "", "bert", SHAPE)
    save_for_pytorch(model, tmp_path / "m")
    path = tmp_path / "m/pytorch_model.bin"
    for save, cause in [
        (lambda: path.write_bytes(path.read_bytes()[:-99]), "is damaged"),
        (lambda: torch.save(model, path), r"names transformers\..*BertModel"),
        (lambda: torch.save({"a": torch.ones(2, 3).T}, path), "not contiguous"),
        (lambda: torch.save({}, path, _use_new_zipfile_serialization=False), "before 1.6"),
    ]:
        save()
        with pytest.raises(ModelError, match=cause):
            resolve(tmp_path / "m")
