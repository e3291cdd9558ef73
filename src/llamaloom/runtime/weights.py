"""Loads a model's weights, once they are known to be safe to load and to fit."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llamaloom.host.reservations import available_vram, reserve
from llamaloom.models.fitting import fit_gpu_layers
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.models.layers import memory_kind, setting
from llamaloom.models.memory import estimate
from llamaloom.models.preflight import check_loadable
from llamaloom.models.progress import Progress
from llamaloom.native.devices import free_vram, gpus
from llamaloom.native.model import NativeModel
from llamaloom.runtime.adapters import AdapterStore
from llamaloom.runtime.config import LoadConfig
from llamaloom.runtime.sources import resolve

# The share of free memory that "auto" may plan on, and the fewest rows of logits in a batch.
HEADROOM = 0.85
LEAST_OUTPUTS = 64


@dataclass(frozen=True)
class ModelInfo:
    """Facts about a model. `size` is in bytes; `memory` names its kind of state."""

    path: Path
    architecture: str
    description: str
    size: int
    parameters: int
    trained_context_size: int
    vocabulary_size: int
    memory: str
    gpu_layers: int
    chat_template: str | None = field(repr=False)
    metadata: Mapping[str, Any] = field(repr=False)


class Weights:
    """A loaded model, with its header and its adapters."""

    def __init__(self, source: str | os.PathLike[str], config: LoadConfig) -> None:
        self.config = config
        self.gguf = gguf = read_gguf(resolve(source, on_progress=config.on_progress))
        check_loadable(gguf, vocab_only=config.vocab_only)
        layers = 0 if config.vocab_only else _gpu_layers(gguf, config)
        self.native = native = _load(gguf, layers, config)
        self.adapters = AdapterStore(native, config.on_progress)
        self.vocabulary = words = native.vocabulary
        listed = gguf.metadata.get("llamaloom.end_token_ids", ())
        template = gguf.metadata.get("tokenizer.chat_template")
        try:
            words.end_tokens |= {t for t in listed if isinstance(t, int) and 0 <= t < words.size}
            self.info = ModelInfo(
                path=gguf.paths[0],
                architecture=gguf.architecture,
                description=native.description,
                size=gguf.size,
                parameters=gguf.parameters,
                trained_context_size=native.trained_context_size or gguf.get("context_length", 0),
                vocabulary_size=words.size,
                memory="none" if config.vocab_only else memory_kind(gguf),
                gpu_layers=layers,
                chat_template=template if isinstance(template, str) else None,
                metadata=MappingProxyType(dict(gguf.metadata)),
            )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Free the weights and the adapters, as soon as no context or call uses them."""
        self.adapters.close()
        self.native.close()


def _gpu_layers(gguf: GGUFInfo, config: LoadConfig) -> int:
    """As many as fit leaves room for a context of 4,096 tokens."""
    every, experts = setting(gguf, "block_count") + 1, config.cpu_experts
    if not gpus():
        return 0
    if config.gpu_layers is not None:
        return every if config.gpu_layers < 0 else min(config.gpu_layers, every)
    return fit_gpu_layers(
        gguf,
        lambda count: estimate(gguf, gpu_layers=count, outputs=LEAST_OUTPUTS, cpu_experts=experts),
        vram=int(available_vram(free_vram()) * HEADROOM),
    )


def _load(gguf: GGUFInfo, layers: int, config: LoadConfig) -> NativeModel:
    path = gguf.paths[0]

    def report(fraction: float) -> None:
        if config.on_progress:
            config.on_progress(Progress("load", path.name, int(fraction * gguf.size), gguf.size))

    if config.vocab_only:
        return NativeModel(path, vocab_only=True, gpu_layers=0, on_progress=report)
    need = estimate(gguf, gpu_layers=layers, cpu_experts=config.cpu_experts)
    with reserve(
        path.name,
        # Mapped weights need not fit: the system reads them again as it must.
        ram=need.model_ram if config.mlock or not config.mmap else 0,
        vram=need.model_vram,
        free_vram=free_vram(),
        check=config.check_memory,
        remedy="Use a smaller quantization or fewer gpu_layers, or pass check_memory=False.",
    ):
        return NativeModel(
            path,
            gpu_layers=layers,
            mmap=config.mmap,
            mlock=config.mlock,
            split_mode=config.split_mode,
            tensor_split=config.tensor_split,
            main_gpu=config.main_gpu,
            cpu_experts=config.cpu_experts,
            kernels=config.kernels,
            on_progress=report,
        )
