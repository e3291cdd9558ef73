"""BERT embedding models and cross-encoders."""

from __future__ import annotations

from typing import Any

from llamaloom.models.importer.blueprint import Blueprint, Config, Slot, linear

CROSS_ENCODER = "BertForSequenceClassification"


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a BERT, with its classifier unless it `embeds`."""
    config.require("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    layers, vocab_size = config.layers("num_hidden_layers"), config.count("vocab_size")
    positions, segments = (
        config.count("max_position_embeddings"),
        config.count("type_vocab_size", 2),
    )

    slots = [
        Slot(f"{name}.weight", f"embeddings.{source}_embeddings.weight", (rows, width), exact=exact)
        for name, source, rows, exact in (
            ("token_embd", "word", vocab_size, False),
            ("position_embd", "position", positions, True),
            ("token_types", "token_type", segments, True),
        )
    ]
    slots += linear("token_embd_norm", "embeddings.LayerNorm", (width,))
    for layer in range(layers):
        to, of = f"blk.{layer}.", f"encoder.layer.{layer}."
        slots += [
            *linear(to + "attn_q", of + "attention.self.query", (width, width)),
            *linear(to + "attn_k", of + "attention.self.key", (width, width)),
            *linear(to + "attn_v", of + "attention.self.value", (width, width)),
            *linear(to + "attn_output", of + "attention.output.dense", (width, width)),
            *linear(to + "attn_output_norm", of + "attention.output.LayerNorm", (width,)),
            *linear(to + "ffn_up", of + "intermediate.dense", (hidden, width)),
            *linear(to + "ffn_down", of + "output.dense", (width, hidden)),
            *linear(to + "layer_output_norm", of + "output.LayerNorm", (width,)),
        ]
    settings: dict[str, Any] = {
        "context_length": positions,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": config.heads("num_attention_heads", width),
        "attention.layer_norm_epsilon": config.real("layer_norm_eps", 1e-12),
        "attention.causal": False,
    }
    if not embeds:
        names = config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
        labels = [str(names[key]) for key in sorted(names, key=int)]
        settings["classifier.output_labels"] = labels
        # The classifier was trained on the pooler's output, and its scores mean nothing without it.
        slots += linear("cls", "pooler.dense", (width, width), exact=True)
        slots += linear("cls.output", "classifier", (len(labels), width), exact=True)
    unused = r"embeddings\.position_ids|pooler\..*|cls\..*|classifier\..*"
    return Blueprint("bert", vocab_size, settings, slots, "bert.", unused)
