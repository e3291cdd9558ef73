"""SmolLM3: a Llama in which every fourth layer has no positions."""

from __future__ import annotations

from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a SmolLM3."""
    config = config.over(tie_word_embeddings=True, rope_theta=2_000_000, num_key_value_heads=4)
    config.require("hidden_act", "silu")
    for key in ("use_sliding_window", "attention_bias", "mlp_bias"):
        config.require(key, False)
    sizes = Decoder.read(config)
    if config.get("no_rope_layers") is None:
        config.require("no_rope_layer_interval", 4)
    config.require("no_rope_layers", [int(layer % 4 != 3) for layer in range(sizes.layers)])
    block = [*sizes.norms(), *sizes.attention(paired=True), *sizes.mlp()]
    rope = read_rope(config, sizes.head_size, "linear", "yarn")
    return sizes.blueprint("smollm3", block, rope, embeds=embeds)
