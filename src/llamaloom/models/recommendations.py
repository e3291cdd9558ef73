"""The sampling that a model's makers recommend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class _Setting(NamedTuple):
    """Its names in a GGUF and in generation_config.json, and the values that make sense."""

    key: str
    source: str | None
    kind: type[int] | type[float]
    least: float
    most: float


_PREFIX = "general.sampling."
_SETTINGS = {
    "temperature": _Setting("temp", "temperature", float, 0, 100),
    "top_k": _Setting("top_k", "top_k", int, 0, 2**31 - 1),
    "top_p": _Setting("top_p", "top_p", float, 0, 1),
    "min_p": _Setting("min_p", "min_p", float, 0, 1),
    "repeat_penalty": _Setting("penalty_repeat", "repetition_penalty", float, 0.001, 1000),
    "penalty_window": _Setting("penalty_last_n", None, int, 0, 2**31 - 1),
}
# What transformers samples with, where a file asks for sampling and does not say how.
_IMPLIED = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
# Greedy text tends to loop, and sampling from the whole vocabulary lets junk in.
_USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}


def recommended_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a request that a GGUF recommends. A value that makes no sense is left out."""
    found = {name: _checked(s, metadata.get(_PREFIX + s.key)) for name, s in _SETTINGS.items()}
    found = {name: value for name, value in found.items() if value is not None}
    # A cut-off means nothing to a greedy request, and converters leave out a temperature of 1.
    return {"temperature": 1.0, **found} if found.keys() & {"top_k", "top_p", "min_p"} else found


def default_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What `run`, `chat` and the server sample with, where a request does not say."""
    return _USUAL | recommended_sampling(metadata)


def sampling_metadata(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The GGUF keys for what a generation_config.json recommends."""
    given = {key: value for key, value in generation.items() if value is not None}
    if given.get("do_sample"):
        given = _IMPLIED | given
    elif "do_sample" in given:
        given = {"temperature": 0, "repetition_penalty": given.get("repetition_penalty")}
    values = {s.key: _checked(s, given.get(s.source)) for s in _SETTINGS.values() if s.source}
    return {_PREFIX + key: value for key, value in values.items() if value is not None}


def _checked(setting: _Setting, value: Any) -> float | None:
    if type(value) not in (int, setting.kind) or not setting.least <= value <= setting.most:
        return None
    # A GGUF holds float32, in which 0.7 has become 0.699999988.
    return value if setting.kind is int else float(f"{value:.6g}")
