"""Mistral, which llama.cpp runs as a Llama."""

from __future__ import annotations

from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Mistral."""
    config.require("hidden_act", "silu")
    sizes = Decoder.read(config.over(num_key_value_heads=8, sliding_window=4096))
    block = [*sizes.norms(), *sizes.attention(paired=True), *sizes.mlp()]
    rope = read_rope(config, sizes.head_size, "linear", "yarn")
    return sizes.blueprint("llama", block, rope, embeds=embeds, settings=sizes.within_window())
