"""Rotary positions and their scaling."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaloom.models.importer.blueprint import Config

_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
}


@dataclass(frozen=True)
class Rope:
    """The settings and the constant tensors that describe it to llama.cpp."""

    settings: dict[str, Any]
    constants: dict[str, NDArray[np.float32]] = field(default_factory=dict)


def rope_config(config: Config, layer_type: str = "full_attention") -> Config:
    """`config` with the values for one type of layer on top, and the scaling as `rope_type`."""
    # transformers 5 keeps everything in rope_parameters; earlier versions spread it out.
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    given = given.get(layer_type, given)
    kind = given.get("rope_type", given.get("type", "default"))
    return Config(config.checkpoint, {**config.values, **given, "rope_type": kind})


def local_base(config: Config, old_key: str) -> float:
    """The base of the layers that see only a window, which are never scaled."""
    local = config.part("rope_parameters").part("sliding_attention")
    local.require("rope_type", "default")
    return local.real("rope_theta", config.get(old_key, 10_000))


def read_rope(config: Config, head_size: int, *scalings: str) -> Rope:
    """The model's RoPE, if it has no scaling or one of `scalings`."""
    rope = rope_config(config)
    kind, base = rope.get("rope_type"), rope.real("rope_theta", 10_000)
    if kind not in ("default", *scalings):
        raise config.unsupported(f"its RoPE scaling {kind!r:.80}")
    if "longrope" not in scalings:
        rope.require("partial_rotary_factor", 1)
    rotated = int(head_size * rope.real("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_size:
        raise config.unsupported(f"rotating {rotated} of a head's {head_size} numbers")
    settings: dict[str, Any] = {"rope.dimension_count": rotated, "rope.freq_base": base}
    if kind == "llama3":
        return Rope(settings, {"rope_freqs.weight": _llama3_divisors(rope, base, head_size)})
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.real("factor")}
    if kind == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            rope.require(key, default)
    if kind in ("yarn", "longrope"):
        longest = rope.get("max_position_embeddings")
        trained = rope.count("original_max_position_embeddings", longest)
        settings["rope.scaling.original_context_length"] = trained
    return _longrope(rope, settings) if kind == "longrope" else Rope(settings)


def _longrope(rope: Config, settings: dict[str, Any]) -> Rope:
    trained = settings["rope.scaling.original_context_length"]
    stretch = max(rope.real("factor", rope.get("max_position_embeddings") / trained), 1)
    usual = math.sqrt(1 + math.log(stretch) / math.log(trained))
    constants = {}
    for length in ("long", "short"):
        key = f"{length}_factor"
        factors = [Config(rope.checkpoint, {key: each}).real(key) for each in rope.values[key]]
        if 2 * len(factors) != settings["rope.dimension_count"]:
            raise rope.checkpoint.refusal(f"{key} in config.json does not fit its heads")
        constants[f"rope_factors_{length}.weight"] = np.array(factors, np.float32)
    scale = rope.real("attention_factor", usual)
    return Rope({**settings, "rope.scaling.attn_factor": scale}, constants)


def _llama3_divisors(rope: Config, base: float, head_size: int) -> NDArray[np.float32]:
    """What each frequency is divided by: fast ones by 1, slow ones by the factor, else a blend."""
    low, high = rope.real("low_freq_factor", 1), rope.real("high_freq_factor", 4)
    wavelengths = 2 * np.pi * base ** (np.arange(0, head_size, 2) / head_size)
    turns = rope.count("original_max_position_embeddings", 8192) / wavelengths
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.real("factor", 8)), np.float32)
