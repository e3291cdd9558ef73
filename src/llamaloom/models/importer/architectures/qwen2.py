"""Qwen2 and Qwen2.5."""

from __future__ import annotations

from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Qwen2."""
    config.require("hidden_act", "silu")
    config.require("use_sliding_window", False)
    sizes = Decoder.read(config)
    config.require("head_dim", sizes.width // sizes.heads)
    block = [*sizes.norms(), *sizes.attention(bias=True), *sizes.mlp()]
    rope = read_rope(config, sizes.head_size, "linear", "yarn")
    return sizes.blueprint("qwen2", block, rope, embeds=embeds)
