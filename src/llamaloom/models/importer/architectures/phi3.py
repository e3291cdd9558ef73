"""Phi-3, Phi-3.5 and Phi-4, whose projections are fused."""

from __future__ import annotations

from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config, Slot


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Phi-3."""
    config.require("hidden_act", "silu")
    config.require("attention_bias", False)
    scaling = config.get("rope_scaling", {})
    if scaling.get("type") in ("su", "yarn"):
        # The first checkpoints had these names for LongRoPE.
        renamed = {**scaling, "rope_type": "longrope"}
        config = Config(config.checkpoint, {**config.values, "rope_scaling": renamed})
    config = config.over(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    sizes = Decoder.read(config)
    width, hidden = sizes.width, sizes.hidden
    config.require("head_dim", width // config.heads("num_attention_heads", width))
    fused = width + 2 * sizes.kv_heads * sizes.head_size
    block = [
        *sizes.norms(),
        Slot("attn_qkv.weight", "self_attn.qkv_proj.weight", (fused, width)),
        Slot("attn_output.weight", "self_attn.o_proj.weight", (width, width)),
        Slot("ffn_up.weight", "mlp.gate_up_proj.weight", (2 * hidden, width)),
        Slot("ffn_down.weight", "mlp.down_proj.weight", (width, hidden)),
    ]
    rope = read_rope(config, sizes.head_size, "longrope")
    return sizes.blueprint("phi3", block, rope, embeds=embeds, settings=sizes.within_window())
