"""Llama, Qwen2 and Qwen3, which share one layout of tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaloom.models.importer.blueprint import Blueprint, Config, Slot, linear


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a decoder with RoPE. One that `embeds` needs no output matrix."""
    family = config.get("model_type")
    config.require("hidden_act", "silu")
    config.require("use_sliding_window", False)
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", 128 if family == "qwen3" else width // heads)
    layers, vocab_size = config.layers("num_hidden_layers"), config.count("vocab_size")
    if heads % kv_heads or head_size % 2:
        raise config.checkpoint.refusal(
            f"{heads} heads of size {head_size} cannot share {kv_heads} key heads"
        )
    if family == "qwen2":
        config.require("head_dim", width // heads)
    if family == "qwen3":
        config.require("attention_bias", False)

    attention_bias = family == "llama" and bool(config.get("attention_bias"))
    qkv = partial(linear, bias=attention_bias or family == "qwen2")
    mlp = partial(linear, bias=family == "llama" and bool(config.get("mlp_bias")))
    plain = partial(linear, bias=False)
    pair = partial(_pair_rotated_rows, head_size=head_size) if family == "llama" else None
    queries, keys = heads * head_size, kv_heads * head_size

    slots: list[Slot] = plain("token_embd", "embed_tokens", (vocab_size, width))
    for layer in range(layers):
        to, of = f"blk.{layer}.", f"layers.{layer}."
        slots += [
            *plain(to + "attn_norm", of + "input_layernorm", (width,)),
            *qkv(to + "attn_q", of + "self_attn.q_proj", (queries, width), rearrange=pair),
            *qkv(to + "attn_k", of + "self_attn.k_proj", (keys, width), rearrange=pair),
            *qkv(to + "attn_v", of + "self_attn.v_proj", (keys, width)),
            *linear(
                to + "attn_output", of + "self_attn.o_proj", (width, queries), bias=attention_bias
            ),
            *plain(to + "ffn_norm", of + "post_attention_layernorm", (width,)),
            *mlp(to + "ffn_gate", of + "mlp.gate_proj", (hidden, width)),
            *mlp(to + "ffn_up", of + "mlp.up_proj", (hidden, width)),
            *mlp(to + "ffn_down", of + "mlp.down_proj", (width, hidden)),
        ]
        if family == "qwen3":
            slots += plain(to + "attn_q_norm", of + "self_attn.q_norm", (head_size,))
            slots += plain(to + "attn_k_norm", of + "self_attn.k_norm", (head_size,))
    slots += plain("output_norm", "norm", (width,))
    if not embeds and not config.get("tie_word_embeddings", False):
        slots += plain("output", "lm_head", (vocab_size, width))

    rope, constants = _rope(config, head_size)
    settings = {
        "context_length": config.count("max_position_embeddings", most=2**31 - 1),
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps", 1e-6),
        "rope.dimension_count": head_size,
        **rope,
    }
    unused = r"lm_head\.weight|.*rotary_emb\.inv_freq"
    return Blueprint(family, vocab_size, settings, slots, "model.", unused, constants)


def _pair_rotated_rows(tensor: NDArray[Any], head_size: int) -> NDArray[Any]:
    # transformers rotates row i of a head with row i + size / 2; llama.cpp's Llama, with i + 1.
    return tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:]).swapaxes(1, 2)


def _rope(config: Config, head_size: int) -> tuple[dict[str, Any], dict[str, NDArray[np.float32]]]:
    # transformers 5 keeps everything in rope_parameters; earlier versions spread it out.
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    rope = Config(config.checkpoint, {**config.values, **given})
    rope.require("partial_rotary_factor", 1)
    base = rope.real("rope_theta", 10_000)
    settings: dict[str, Any] = {"rope.freq_base": base}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "llama3" and config.get("model_type") == "llama":
        return settings, {"rope_freqs.weight": _llama3_divisors(rope, base, head_size)}
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.real("factor")}
    elif kind != "default":
        raise config.checkpoint.refusal(f"its RoPE scaling {kind!r} is not supported")
    if kind == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            rope.require(key, default)
        trained = rope.count(
            "original_max_position_embeddings", rope.get("max_position_embeddings")
        )
        settings["rope.scaling.original_context_length"] = trained
    return settings, {}


_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
}


def _llama3_divisors(rope: Config, base: float, head_size: int) -> NDArray[np.float32]:
    """What each frequency is divided by: fast ones by 1, slow ones by the factor, else a blend."""
    low, high = rope.real("low_freq_factor", 1), rope.real("high_freq_factor", 4)
    wavelengths = 2 * np.pi * base ** (np.arange(0, head_size, 2) / head_size)
    turns = rope.count("original_max_position_embeddings", 8192) / wavelengths
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.real("factor", 8)), np.float32)
