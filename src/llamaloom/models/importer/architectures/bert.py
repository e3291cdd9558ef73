"""BERT embedding models and cross-encoders."""

from __future__ import annotations

from typing import Any

from gguf import PoolingType

from llamaloom.models.importer.blueprint import Blueprint, Config, Slot, linear, repeated


def blueprint(
    config: Config,
    *,
    embeds: bool,
    first_position: int = 0,
    head: tuple[str, str] = ("pooler.dense", "classifier"),
) -> Blueprint:
    """The blueprint of a BERT, with the two layers of its `head` if it is a cross-encoder."""
    config.require("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    layers, vocab_size = config.layers("num_hidden_layers"), config.count("vocab_size")
    positions, segments = (
        config.count("max_position_embeddings"),
        config.count("type_vocab_size", 2),
    )
    used = range(first_position, positions)
    if not used:
        raise config.checkpoint.refusal(f"its first position, {first_position}, is past its last")

    block = [
        *linear("attn_q", "attention.self.query", (width, width)),
        *linear("attn_k", "attention.self.key", (width, width)),
        *linear("attn_v", "attention.self.value", (width, width)),
        *linear("attn_output", "attention.output.dense", (width, width)),
        *linear("attn_output_norm", "attention.output.LayerNorm", (width,)),
        *linear("ffn_up", "intermediate.dense", (hidden, width)),
        *linear("ffn_down", "output.dense", (width, hidden)),
        *linear("layer_output_norm", "output.LayerNorm", (width,)),
    ]
    table = "embeddings.{}_embeddings.weight".format
    slots = [
        Slot("token_embd.weight", table("word"), (vocab_size, width)),
        Slot("position_embd.weight", table("position"), (positions, width), rows=used, exact=True),
        Slot("token_types.weight", table("token_type"), (segments, width), exact=True),
        *linear("token_embd_norm", "embeddings.LayerNorm", (width,)),
        *repeated(block, range(layers), "blk", "encoder.layer"),
    ]
    settings: dict[str, Any] = {
        "context_length": len(used),
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": config.heads("num_attention_heads", width),
        "attention.layer_norm_epsilon": config.real("layer_norm_eps", 1e-12),
        "attention.causal": False,
    }
    ranks = config.classifies and not embeds
    if ranks:
        settings["classifier.output_labels"] = labels = config.labels()
        # The classifier was trained on the pooler's output, and its scores mean nothing without it.
        slots += linear("cls", head[0], (width, width), exact=True)
        slots += linear("cls.output", head[1], (len(labels), width), exact=True)
    return Blueprint(
        "bert",
        vocab_size,
        settings,
        slots,
        prefix=r"(ro)?berta?\.",
        unused=r"embeddings\.position_ids|(pooler|cls|classifier|lm_head)\..*",
        metadata={"tokenizer.ggml.token_type_count": segments},
        pooling=PoolingType.RANK if ranks else PoolingType.MEAN,
    )
