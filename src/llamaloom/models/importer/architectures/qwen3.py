"""Qwen3."""

from __future__ import annotations

from llamaloom.models.importer.architectures import qwen3_reranker
from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Qwen3, with a head if it is a reranker."""
    config.require("hidden_act", "silu")
    config.require("use_sliding_window", False)
    config.require("attention_bias", False)
    sizes = Decoder.read(config.over(head_dim=128))
    block = [*sizes.norms(), *sizes.attention(), *sizes.head_norms(), *sizes.mlp()]
    rope = read_rope(config, sizes.head_size, "linear", "yarn")
    model = sizes.blueprint("qwen3", block, rope, embeds=embeds or config.classifies)
    return model if embeds else qwen3_reranker.with_head(config, model)
