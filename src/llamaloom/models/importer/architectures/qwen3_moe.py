"""Qwen3's mixtures of experts."""

from __future__ import annotations

from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config, Slot


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Qwen3 in which every layer has experts."""
    config.require("hidden_act", "silu")
    config.require("use_sliding_window", False)
    config.require("attention_bias", False)
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    config.over(norm_topk_prob=False).require("norm_topk_prob", True)
    sizes, hidden = Decoder.read(config), config.count("moe_intermediate_size")
    experts = config.count("num_experts", config.get("num_local_experts"), most=1024)
    up, down = (hidden, sizes.width), (sizes.width, hidden)
    block = [
        *sizes.norms(),
        *sizes.attention(),
        *sizes.head_norms(),
        Slot("ffn_gate_inp.weight", "mlp.gate.weight", (experts, sizes.width), exact=True),
        *(
            Slot(
                f"ffn_{part}_exps.weight",
                f"mlp.experts.{{}}.{part}_proj.weight",
                shape,
                stacked=experts,
            )
            for part, shape in (("gate", up), ("up", up), ("down", down))
        ),
    ]
    settings = {
        "expert_count": experts,
        "expert_used_count": config.count("num_experts_per_tok", most=experts),
        "expert_feed_forward_length": hidden,
    }
    rope = read_rope(config, sizes.head_size, "linear", "yarn")
    return sizes.blueprint("qwen3moe", block, rope, embeds=embeds, settings=settings)
