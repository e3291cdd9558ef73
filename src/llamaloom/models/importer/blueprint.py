"""What an architecture's GGUF must hold, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaloom.models.importer.checkpoint import Checkpoint

Rearrange = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Slot:
    """A GGUF tensor, the checkpoint's tensor that fills it, and the shape that it has there."""

    name: str
    source: str
    shape: tuple[int, ...]
    transposed: bool = False
    rearrange: Rearrange | None = None
    exact: bool = False


@dataclass(frozen=True)
class Blueprint:
    """The settings and tensors of one model.

    `settings` are keys without the architecture's prefix. The checkpoint's tensors may carry
    `prefix`, and those that match `unused` play no part in the model's output.
    """

    architecture: str
    vocab_size: int
    settings: Mapping[str, Any]
    slots: list[Slot]
    prefix: str
    unused: str
    constants: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)


class Config:
    """The values of config.json, checked as they are read."""

    def __init__(self, checkpoint: Checkpoint, values: Mapping[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.values = values

    def get(self, key: str, default: Any = None) -> Any:
        """The value, or `default` where it is absent or null."""
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, most: int = 2**24) -> int:
        """A whole number from 1 to `most`."""
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise self.checkpoint.refusal(
                f"{key} in config.json is {value!r}, not a whole number from 1 to {most:,}"
            )
        return value

    def real(self, key: str, default: float | None = None) -> float:
        """A positive number that float32 can hold."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.checkpoint.refusal(f"{key} in config.json is {value!r}, not above 0")
        return float(value)

    def layers(self, key: str) -> int:
        """A number of layers that llama.cpp has room for."""
        return self.count(key, most=512)

    def heads(self, key: str, width: int) -> int:
        """A number of heads that divides `width`."""
        heads = self.count(key)
        if width % heads:
            raise self.checkpoint.refusal(f"{key}={heads} does not divide its width, {width}")
        return heads

    def require(self, key: str, *supported: Any) -> None:
        """Refuse a setting that llama.cpp would ignore. The first value is the default."""
        value = self.get(key, supported[0])
        if value not in supported:
            raise self.checkpoint.refusal(f"{key}={value!r} in config.json is not supported")


def linear(
    name: str,
    source: str,
    shape: tuple[int, ...],
    *,
    bias: bool = True,
    rearrange: Rearrange | None = None,
    exact: bool = False,
) -> list[Slot]:
    """The weight and bias of a projection or a norm, with its outputs on the first axis."""
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return [
        Slot(f"{name}.{part}", f"{source}.{part}", each, rearrange=rearrange, exact=exact)
        for part, each in shapes.items()
    ]
