"""A loaded model's weights and facts."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from llamaloom.errors import InputError, InsufficientMemoryError, ModelError
from llamaloom.host.interrupts import held_interrupts
from llamaloom.kernels.choice import choose
from llamaloom.kernels.device import Device
from llamaloom.kernels.ggml import ggml
from llamaloom.kernels.placement import place, shares_embeddings
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.native.devices import gpus
from llamaloom.native.handle import Handle
from llamaloom.native.library import captured_errors, library
from llamaloom.native.vocabulary import NativeVocabulary

SPLIT_MODES = ("none", "layer", "row", "tensor")
_EXPERTS = rb"^blk\.(%b)\.ffn_[a-z_]+_(ch)?exps"
_EMBEDDINGS = rb"^token_embd\.weight$"
_NO_ROPE = -1
_MAP_IF_SUPPORTED = -1
_NO_DEVICES = (ctypes.c_void_p * 1)()


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class NativeModel:
    """Weights and vocabulary. Whatever uses `handle` retains it for as long as it does.

    `counts` take the place of the file's own values for those keys.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        vocab_only: bool = False,
        uses_gpu: bool = True,
        gpu_layers: int = -1,
        mmap: bool = True,
        mlock: bool = False,
        split_mode: str = "layer",
        tensor_split: Sequence[float] | None = None,
        main_gpu: int = 0,
        cpu_experts: int = 0,
        kernels: bool = True,
        head: bool = False,
        counts: Mapping[str, int] | None = None,
        info: GGUFInfo | None = None,
        on_progress: Callable[[float], object] | None = None,
    ) -> None:
        api = library()
        params = api.llama_model_default_params()
        params.vocab_only = vocab_only
        params.n_gpu_layers = gpu_layers
        params.load_mtp = head
        params.kv_overrides = metadata = _metadata(api, counts or {})
        params.load_mode = int(mmap) + 2 * int(mlock)
        # The other modes need a device.
        params.split_mode = SPLIT_MODES.index(split_mode if uses_gpu else "layer")
        params.main_gpu = main_gpu
        params.tensor_split = split = _tensor_split(tensor_split or (), api.llama_max_devices())
        overrides = _experts_on_cpu(cpu_experts) if cpu_experts else None
        shared = [index for index, share in enumerate(split) if share] or range(len(split))
        self._gpu_indices = [main_gpu] if split_mode == "none" else shared
        if not uses_gpu:
            self._gpu_indices = []
            params.devices = ctypes.addressof(_NO_DEVICES)
        self.kernels = choose(kernels and not vocab_only)
        self.beside_gpu = uses_gpu and bool(gpus())
        if self.beside_gpu and mmap and not mlock:
            params.load_mode = _MAP_IF_SUPPORTED
        self.device = None
        with ExitStack() as load:
            if self.kernels.kernels and self.beside_gpu:
                self.device = Device(self.kernels.kernels, self.kernels.name, pack=False)
            elif self.kernels.kernels:
                info = info or read_gguf(path)
                self.device = place(params, self.kernels.kernels, self.kernels.name, info, load)
                once = self.device.packs and shares_embeddings(info, self.device.name)
                overrides = _override(_EMBEDDINGS, self.device.weights) if once else None
            params.tensor_buft_overrides = ctypes.cast(overrides or 0, ctypes.c_void_p)
            pointer = _load(api, path, params, on_progress)
        self.packed_bytes = self.device.loaded() if self.device else 0

        # llama.cpp keeps pointers to these, so they live as long as the model.
        def free(model: int, _kept: object = (split, overrides, metadata, self.device)) -> None:
            api.llama_model_free(model)

        self.handle = Handle(pointer, free, "model")
        try:
            self.vocabulary = NativeVocabulary(self.handle)
        except BaseException:
            self.close()
            raise
        self.vocab_only = vocab_only
        self.adapter_lock = threading.RLock()
        self.description = _description(api, pointer) if not vocab_only else "vocabulary only"
        self.size: int = api.llama_model_size(pointer)
        self.parameters: int = api.llama_model_n_params(pointer)
        self.trained_context_size: int = api.llama_model_n_ctx_train(pointer)
        self.width: int = api.llama_model_n_embd(pointer)
        self.state_width: int = api.llama_model_n_embd_out(pointer)
        self.window: int = api.llama_model_n_swa(pointer)
        self.recurrent: bool = api.llama_model_is_recurrent(pointer)
        self.hybrid: bool = api.llama_model_is_hybrid(pointer)
        self.has_encoder: bool = api.llama_model_has_encoder(pointer)
        self.diffusion: bool = api.llama_model_is_diffusion(pointer)
        self.rotary: bool = api.llama_model_rope_type(pointer) != _NO_ROPE

    def has_room(self, size: int) -> bool:
        """Whether each GPU that it computes on has `size` bytes free."""
        found = gpus() if self._gpu_indices else []
        return all(one.free >= size for at, one in enumerate(found) if at in self._gpu_indices)

    def close(self) -> None:
        """Free the weights, as soon as no context or call uses them."""
        self.handle.close()


def load_failure(what: str, errors: Sequence[str]) -> ModelError | InsufficientMemoryError:
    """The error for a load or an allocation that failed, from what the engine logged."""
    reason = "; ".join(dict.fromkeys(errors[:3])) or "the engine gave no reason"
    if any(word in reason for word in ("allocate", "bad_alloc", "out of memory")):
        return InsufficientMemoryError(f"There is not enough memory to {what}: {reason}.")
    return ModelError(f"The engine could not {what}: {reason}.")


def _load(
    api: Any,
    path: str | os.PathLike[str],
    params: Any,
    on_progress: Callable[[float], object] | None,
) -> int:
    def report(fraction: float, _: object) -> bool:
        try:
            if on_progress:
                on_progress(fraction)
        except BaseException as error:
            raised.append(error)
        return not raised

    params.progress_callback = callback = api.llama_progress_callback(report)
    pointer: int | None = None
    try:
        with held_interrupts() as raised, captured_errors() as errors:
            pointer = api.llama_model_load_from_file(os.fsencode(path), params)
    except BaseException:
        if pointer:
            api.llama_model_free(pointer)
        raise
    del callback
    if not pointer:
        raise load_failure(f"load {os.fspath(path)}", errors)
    return int(pointer)


def _description(api: Any, pointer: int) -> str:
    buffer = ctypes.create_string_buffer(256)
    api.llama_model_desc(pointer, buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def _tensor_split(shares: Sequence[float], devices: int) -> Any:
    if len(shares) > devices:
        raise InputError(f"tensor_split has {len(shares)} shares; the limit is {devices}.")
    return (ctypes.c_float * devices)(*shares)


def _metadata(api: Any, counts: Mapping[str, int]) -> Any:
    overrides = (api.llama_model_kv_override * (len(counts) + 1))()
    for override, (key, count) in zip(overrides, counts.items(), strict=False):
        override.key, override.value.val_i64 = key.encode(), count
    return overrides


def _experts_on_cpu(layers: int) -> Any:
    first = b"|".join(b"%d" % layer for layer in range(layers))
    return _override(_EXPERTS % first, ggml("backend_cpu_buffer_type"))


def _override(pattern: bytes, buffer_type: int) -> Any:
    return (_Override * 2)(_Override(pattern, buffer_type))
