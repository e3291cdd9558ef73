"""ModernBERT embedding models and cross-encoders."""

from __future__ import annotations

from typing import Any

from gguf import PoolingType

from llamaloom.models.importer.architectures.rope import local_base, read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config, Slot, linear, repeated

_HEAD_POOLING = {"cls": PoolingType.CLS, "mean": PoolingType.MEAN}


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a ModernBERT, with its classifier if it is a cross-encoder."""
    config.require("hidden_activation", "gelu", "silu")
    for key in ("norm_bias", "attention_bias", "mlp_bias", "is_causal"):
        config.require(key, False)
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    layers, vocab_size = config.layers("num_hidden_layers"), config.count("vocab_size")
    heads = config.heads("num_attention_heads", width)
    block = [
        Slot("attn_qkv.weight", "attn.Wqkv.weight", (3 * width, width)),
        Slot("attn_output.weight", "attn.Wo.weight", (width, width)),
        Slot("ffn_norm.weight", "mlp_norm.weight", (width,)),
        Slot("ffn_up.weight", "mlp.Wi.weight", (2 * hidden, width)),
        Slot("ffn_down.weight", "mlp.Wo.weight", (width, hidden)),
    ]
    # The first layer has no norm of its own: it follows that of the embeddings.
    norm = Slot("attn_norm.weight", "attn_norm.weight", (width,))
    slots = [
        Slot("token_embd.weight", "embeddings.tok_embeddings.weight", (vocab_size, width)),
        Slot("token_embd_norm.weight", "embeddings.norm.weight", (width,)),
        *repeated(block, range(layers), "blk", "layers"),
        *repeated([norm], range(1, layers), "blk", "layers"),
        Slot("output_norm.weight", "final_norm.weight", (width,)),
    ]
    period = config.count("global_attn_every_n_layers", 3)
    slides = config.sliding_layers([layer % period != 0 for layer in range(layers)])
    rotary = config.over(rope_theta=config.get("global_rope_theta", 160_000))
    settings: dict[str, Any] = {
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.real("norm_eps", 1e-5),
        "attention.causal": False,
        "attention.sliding_window": config.count("local_attention", 128) if any(slides) else 0,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": local_base(config, "local_rope_theta"),
        **read_rope(rotary, width // heads).settings,
        **({"hidden_activation": "silu"} if config.get("hidden_activation") == "silu" else {}),
    }
    ranks = config.classifies and not embeds
    if ranks:
        config.require("classifier_bias", False)
        config.require("classifier_activation", "gelu", "silu")
        config.require("classifier_pooling", *_HEAD_POOLING)
        pooling = _HEAD_POOLING[config.get("classifier_pooling", "cls")]
        settings["classifier.pooling_type"] = int(pooling)
        settings["classifier.activation"] = config.get("classifier_activation", "gelu")
        settings["classifier.output_labels"] = labels = config.labels()
        slots += linear("cls", "head.dense", (width, width), bias=False, exact=True)
        slots += linear("cls.norm", "head.norm", (width,), bias=False)
        slots += linear("cls.output", "classifier", (len(labels), width), exact=True)
    return Blueprint(
        "modern-bert",
        vocab_size,
        settings,
        slots,
        prefix=r"model\.",
        unused=r"(head|decoder|classifier)\..*",
        pooling=PoolingType.RANK if ranks else PoolingType.MEAN,
    )
