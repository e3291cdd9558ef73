"""What an architecture's GGUF must hold, as plain data."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gguf import PoolingType
from numpy.typing import NDArray

from llamaloom.models.importer.checkpoint import USE_ANOTHER, Checkpoint

Rearrange = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Slot:
    """A GGUF tensor, the checkpoint's tensor that fills it, and the shape that it has there.

    With `stacked`, it holds that many tensors, whose numbers stand for `{}` in `source`. Only
    `rows` are kept, if they are given. `rearrange` moves numbers, and `adjust` changes them.
    """

    name: str
    source: str
    shape: tuple[int, ...]
    transposed: bool = False
    rearrange: Rearrange | None = None
    exact: bool = False
    stacked: int = 0
    rows: Sequence[int] | None = None
    adjust: Rearrange | None = None


@dataclass(frozen=True)
class Blueprint:
    """The settings and tensors of one model, or of its projector.

    `settings` are keys without the architecture's prefix, and `metadata` has whole keys. The
    checkpoint's tensors may begin with a match of `prefix`, and those that match `unused` play no
    part in the output. `pooling` holds unless sentence-transformers' files name one.
    A model that is `fragile` gives other answers in 8 bits, and so has 16 by default.
    """

    architecture: str
    vocab_size: int
    settings: Mapping[str, Any]
    slots: list[Slot]
    prefix: str
    unused: str
    constants: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    pooling: PoolingType | None = None
    projector: Blueprint | None = None
    fragile: bool = False

    @property
    def embeddings(self) -> str | None:
        """The checkpoint's tensor that has a row for each token."""
        return next((slot.source for slot in self.slots if slot.name == "token_embd.weight"), None)

    def plain_name(self, name: str) -> str:
        """The name of a checkpoint's tensor, as slots spell it."""
        # Checkpoints that came from TensorFlow name a norm's weight and bias in Greek.
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        return re.sub(f"^(?:{self.prefix})", "", name.replace("LayerNorm.beta", "LayerNorm.bias"))


class Config:
    """The values of config.json, checked as they are read."""

    def __init__(self, checkpoint: Checkpoint, values: Mapping[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.values = values

    def get(self, key: str, default: Any = None) -> Any:
        """The value, or `default` where it is absent or null."""
        value = self.values.get(key)
        return default if value is None else value

    def over(self, **defaults: Any) -> Config:
        """With the values that transformers assumes for keys that the file leaves out."""
        return Config(self.checkpoint, {**defaults, **self.values})

    def part(self, key: str) -> Config:
        """A nested configuration."""
        return Config(self.checkpoint, {**self.get(key, {})})

    @property
    def classifies(self) -> bool:
        """Whether the model was saved with a head that scores a whole input."""
        return any(c.endswith("ForSequenceClassification") for c in self.get("architectures", []))

    def labels(self) -> list[str]:
        """The names of that head's outputs."""
        names = self.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        return [str(names[key]) for key in sorted(names, key=int)]

    def sliding_layers(self, default: list[bool]) -> list[bool]:
        """Whether each layer sees only a window, where `layer_types` may overrule `default`."""
        kinds = self.get("layer_types")
        if kinds is None:
            return default
        if len(kinds) != len(default) or {*kinds} - {"sliding_attention", "full_attention"}:
            raise self.checkpoint.refusal("layer_types in config.json does not fit its layers")
        return [kind == "sliding_attention" for kind in kinds]

    def count(self, key: str, default: int | None = None, *, most: int = 2**24) -> int:
        """A whole number from 1 to `most`."""
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise self.checkpoint.refusal(
                f"{key} in config.json is {value!r:.80}, not a whole number from 1 to {most:,}"
            )
        return value

    def real(self, key: str, default: float | None = None) -> float:
        """A positive number that float32 can hold."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-37 < value < 1e38:
            raise self.checkpoint.refusal(f"{key} in config.json is {value!r:.80}, not above 0")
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
            raise self.unsupported(f"{key}={value!r:.80} in config.json")

    def unsupported(self, what: str) -> Exception:
        """The error for something that llama.cpp does not compute, whatever file it is given."""
        return self.checkpoint.refusal(f"{what} is not supported", USE_ANOTHER)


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


def repeated(block: Sequence[Slot], layers: Iterable[int], to: str, of: str) -> list[Slot]:
    """The slots of one block for each of `layers`, whose names begin with `to` and `of`."""
    return [
        replace(slot, name=f"{to}.{layer}.{slot.name}", source=f"{of}.{layer}.{slot.source}")
        for layer in layers
        for slot in block
    ]
