"""LoRA adapters: loaded once for each model, and freed when nothing uses them."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from llamaloom.engine.backend import Adapters
from llamaloom.errors import InputError, ModelError
from llamaloom.host import checks
from llamaloom.host.interrupts import held_interrupts
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.models.progress import OnProgress, Progress
from llamaloom.native.adapter import load_adapter
from llamaloom.native.handle import refuse_pickling
from llamaloom.native.model import NativeModel

_One: TypeAlias = "str | os.PathLike[str] | Adapter"
Lora: TypeAlias = "_One | Mapping[Any, float] | Iterable[_One | tuple[_One, float]]"


class Adapter:
    """A loaded GGUF adapter, from `Model.adapter`.

    It stays loaded while you, a context, a request or a cached prefix refer to it.
    """

    def __init__(self, model: NativeModel, info: GGUFInfo) -> None:
        self._info = info
        with held_interrupts():
            self._handle = load_adapter(model, info.paths[0])
            weakref.finalize(self, self._handle.close).atexit = False

    @property
    def path(self) -> Path:
        """The adapter's file."""
        return self._info.paths[0]

    def __repr__(self) -> str:
        return f"Adapter({str(self.path)!r})"

    def __reduce__(self) -> NoReturn:
        refuse_pickling("adapter")


class AdapterStore:
    """The adapters of one model."""

    def __init__(self, model: NativeModel, base: GGUFInfo, on_progress: OnProgress | None) -> None:
        self._model = model
        self._base = base
        self._on_progress = on_progress
        self._loaded: weakref.WeakValueDictionary[object, Adapter] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def load(self, path: object, on_progress: OnProgress | None = None) -> Adapter:
        """The adapter in that file. A file that has changed is loaded again."""
        if isinstance(path, Adapter):
            if path not in self._loaded.values():
                raise InputError(
                    f"{path!r} was loaded for another Model.", remedy="Pass its path instead."
                )
            return path
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"An adapter is the path of a GGUF file, not {path!r:.80}.")
        info = read_gguf(path)
        if not info.is_adapter:
            raise ModelError(f"{info.paths[0]} is not a LoRA adapter.")
        key = (info.paths[0].resolve(), info.stamps)
        report = on_progress or self._on_progress or (lambda progress: None)
        with self._lock:
            if (adapter := self._loaded.get(key)) is None:
                _check_fit(info, self._base)
                report(Progress("adapter", info.paths[0].name, 0, info.size))
                adapter = self._loaded[key] = Adapter(self._model, info)
                report(Progress("adapter", info.paths[0].name, info.size, info.size))
        return adapter

    def resolve(self, lora: Any) -> Adapters:
        """Read a `lora=` argument. Equal effects give equal results, so that they share state."""
        pair = isinstance(lora, tuple) and len(lora) == 2 and isinstance(lora[1], int | float)
        if pair or isinstance(lora, str | bytes) or not isinstance(lora, Iterable):
            lora = [lora]
        scales: dict[Adapter, float] = {}
        for item in lora.items() if isinstance(lora, Mapping) else lora:
            source, scale = item if isinstance(item, tuple | list) and len(item) == 2 else (item, 1)
            scale = checks.number("A LoRA scale", scale, -1000, 1000)
            adapter = self.load(source)
            scales[adapter] = scales.get(adapter, 0.0) + scale
        used = ((adapter, scale) for adapter, scale in scales.items() if scale)
        return tuple(sorted(used, key=lambda item: str(item[0].path)))

    def close(self) -> None:
        """Free every adapter, once no native context points at it."""
        for adapter in list(self._loaded.values()):
            adapter._handle.close()


def _check_fit(adapter: GGUFInfo, base: GGUFInfo) -> None:
    """Refuse what llama.cpp would load, and then abort on in the first batch."""
    shapes = {tensor.name: tensor.shape for tensor in adapter.tensors}
    for weight in base.tensors:
        a, b = (shapes.get(f"{weight.name}.lora_{half}") for half in "ab")
        if not (a and b):
            continue
        embeds = weight.name == "token_embd.weight"
        if embeds and not base.tensor("output.weight"):
            raise ModelError(
                f"{adapter.paths[0]} adapts token_embd, which this model also uses as its output "
                "layer. llama.cpp cannot apply such an adapter.",
                remedy="Merge it into the model, or train it without embed_tokens.",
            )
        # The halves must agree in rank, and with the weight in its number of experts.
        if (embeds and a[-1] != b[-1]) or not a[:-2] == b[:-2] == weight.shape[:-2]:
            raise ModelError(
                f"{adapter.paths[0]} does not fit this model: it has the shapes {a} and {b} for "
                f"{weight.name}, of shape {weight.shape}.",
                remedy="Use it with the model that it was trained on.",
            )
