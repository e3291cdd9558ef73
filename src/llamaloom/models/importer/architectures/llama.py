"""Llama."""

from __future__ import annotations

from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Llama."""
    config.require("hidden_act", "silu")
    sizes, bias = Decoder.read(config), bool(config.get("attention_bias"))
    block = [
        *sizes.norms(),
        *sizes.attention(bias=bias, output_bias=bias, paired=True),
        *sizes.mlp(bias=bool(config.get("mlp_bias"))),
    ]
    rope = read_rope(config, sizes.head_size, "linear", "yarn", "llama3")
    return sizes.blueprint("llama", block, rope, embeds=embeds)
