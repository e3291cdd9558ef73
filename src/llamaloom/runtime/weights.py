"""Loads a model's weights, once they are known to be safe to load and to fit."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType
from typing import Any

from llamaloom.errors import InsufficientMemoryError, ModelError
from llamaloom.host.reservations import available_vram
from llamaloom.kernels.coverage import left_to_llama_cpp
from llamaloom.models.draft_heads import (
    blames_head,
    head_layers,
    is_head,
    own_head,
    warn_of_unused_head,
)
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.models.layers import memory_kind
from llamaloom.models.memory import estimate, projector_bytes
from llamaloom.models.preflight import check_loadable
from llamaloom.models.progress import Progress
from llamaloom.models.projectors import find_projector
from llamaloom.native.devices import free_vram, gpus, missing_backend, reserve_memory
from llamaloom.native.model import NativeModel
from llamaloom.native.quantize import copy_without_layers
from llamaloom.runtime.adapters import AdapterStore
from llamaloom.runtime.config import ContextConfig, LoadConfig
from llamaloom.runtime.planning import Placement, place
from llamaloom.runtime.sources import resolve

_logger = logging.getLogger("llamaloom")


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
    """A loaded model, with its header and its adapters. `head` is its `mtp-` file, if any."""

    def __init__(self, source: str | os.PathLike[str], config: LoadConfig) -> None:
        self.config = config
        self.gguf = gguf = read_gguf(resolve(source, on_progress=config.on_progress))
        # A projector is looked for later, when the working directory may be another.
        self.source = os.path.abspath(source) if os.path.exists(source) else source
        check_loadable(gguf, vocab_only=config.vocab_only)
        wanted = config.context.wants_head and not config.vocab_only
        head = own_head(self.source, gguf, config.on_progress) if wanted else None
        self.placement = Placement(gguf, uses_gpu=False, head=head)
        if gpus() and not config.vocab_only:
            projector = _projector_bytes(gguf, config)
            self.placement = place(gguf, config, available_vram(free_vram()), head, projector)
        elif config.gpu_layers != 0 and not config.vocab_only:
            _warn_of_unused_gpu()
        self.head: Weights | None = None
        self.native = native = self._load_native(head=head is gguf or is_head(gguf))
        self.adapters = AdapterStore(native, gguf, config.on_progress)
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
                gpu_layers=self.placement.gpu_layers,
                chat_template=template if isinstance(template, str) else None,
                metadata=MappingProxyType(dict(gguf.metadata)),
            )
            if (head := self.placement.head) and head is not gguf:
                self._open_head(head)
        except BaseException:
            self.close()
            raise

    def log_stock_work(self, flash_attention: bool | None = None) -> None:
        """Say so, once, if our kernels leave much of a context's work to llama.cpp's."""
        if (device := self.native.device) and not self.native.beside_gpu:
            left = left_to_llama_cpp(
                self.gguf, device.name, packs=device.packs, flash_attention=flash_attention
            )
            if left:
                _warn_of_stock_work(self.info.path.name, " and ".join(left))

    def close(self) -> None:
        """Free the weights and the adapters, as soon as no context or call uses them."""
        self.adapters.close()
        self.native.close()
        if self.head:
            self.head.native.close()

    def companion(self, context: ContextConfig, **changes: Any) -> LoadConfig:
        """How a draft model or head is loaded. It takes this model's options."""
        # A count of layers is this model's own, but none and all mean the same for any.
        layers = self.config.gpu_layers if self.config.gpu_layers in (0, -1) else None
        return replace(self.config, gpu_layers=layers, context=context, **changes)

    def _load_native(self, *, head: bool) -> NativeModel:
        try:
            return _load(self.placement, self.config, head=head)
        except ModelError as error:
            if not blames_head(self.gguf, error):
                raise
            # Unless llama.cpp loads a head, it takes that head's scales for surplus tensors.
            return self._load_headless_copy(error) if head else self._load_native(head=True)

    def _load_headless_copy(self, error: ModelError) -> NativeModel:
        """llama.cpp checks a head's tensors even if it is not to load them, so they must go."""
        gguf, layers = self.gguf, head_layers(self.gguf)
        if gguf.architecture == "deepseek4":
            # llama.cpp would take the missing layer for one of the model's own.
            raise error
        self._do_without_head(error)
        # The copy is deleted once it has been read.
        self.config = replace(self.config, mmap=False)
        with TemporaryDirectory(prefix="llamaloom-", ignore_cleanup_errors=True) as folder:
            if not copy_without_layers(gguf.paths[0], copy := Path(folder, "model.gguf"), layers):
                raise ModelError(
                    f"{gguf.paths[0]} has a damaged draft head, and a copy without it failed.",
                    remedy=f"Check the free space in {copy.parents[1]}, or download it again.",
                ) from error
            # The lists that have an item for each layer still count the head's.
            counts = {f"{gguf.architecture}.block_count": layers.stop}
            return _load(self.placement, self.config, path=copy, counts=counts)

    def _open_head(self, head: GGUFInfo) -> None:
        try:
            self.head = Weights(head.paths[0], self.companion(ContextConfig(speculate=False)))
        except (ModelError, InsufficientMemoryError) as error:
            self._do_without_head(error)

    def _do_without_head(self, error: Exception) -> None:
        self.placement = replace(self.placement, head=None)
        warn_of_unused_head(self.gguf, error)


@functools.cache
def _warn_of_unused_gpu() -> None:
    if advice := missing_backend():
        _logger.warning("%s", advice)


@functools.cache
def _warn_of_stock_work(name: str, left: str) -> None:
    _logger.warning("For %r, llama.cpp's slower kernels compute %s.", name, left)


def _projector_bytes(gguf: GGUFInfo, config: LoadConfig) -> int:
    """For the projector that was named, or else one that lies beside the model."""
    named, report = config.context.projector, config.on_progress
    try:
        path = find_projector(gguf.paths[0], projector=named, on_progress=report)
        return projector_bytes(read_gguf(path)) if path else 0
    except ModelError:
        # The error comes again when the projector is loaded.
        return 0


def _load(placement: Placement, config: LoadConfig, **options: Any) -> NativeModel:
    gguf, layers, experts = placement.gguf, placement.gpu_layers, placement.cpu_experts
    path, size = gguf.paths[0], gguf.size

    def report(fraction: float) -> None:
        if config.on_progress:
            config.on_progress(Progress("load", path.name, int(fraction * size), size))

    if config.vocab_only:
        return NativeModel(path, vocab_only=True, gpu_layers=0, on_progress=report)
    need = estimate(gguf, gpu_layers=layers, cpu_experts=experts)
    with reserve_memory(
        path.name,
        # Mapped weights need not fit: the system reads them again as it must.
        ram=0 if placement.maps(config) else need.model_ram,
        vram=need.model_vram,
        check=config.check_memory,
        remedy="Use a smaller quantization or fewer gpu_layers, or pass check_memory=False.",
    ):
        return NativeModel(
            options.pop("path", path),
            uses_gpu=placement.uses_gpu,
            gpu_layers=layers,
            mmap=config.mmap,
            mlock=config.mlock,
            split_mode=config.split_mode,
            tensor_split=config.tensor_split,
            main_gpu=config.main_gpu,
            cpu_experts=experts,
            kernels=config.kernels,
            info=gguf,
            on_progress=report,
            **options,
        )
