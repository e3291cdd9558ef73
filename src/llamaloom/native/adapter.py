"""A LoRA adapter's native memory."""

from __future__ import annotations

import os

from llamaloom.host.interrupts import held_interrupts
from llamaloom.native.handle import Handle
from llamaloom.native.library import captured_errors, library
from llamaloom.native.model import NativeModel, load_failure


def load_adapter(model: NativeModel, path: str | os.PathLike[str]) -> Handle:
    """Load a GGUF adapter. It keeps its model's weights alive until it is freed."""
    api = library()
    weights = model.handle.retain()
    # The model keeps an unguarded list of its adapters.
    with captured_errors() as errors, model.adapter_lock:
        pointer = api.llama_adapter_lora_init(weights, os.fsencode(path))
    if not pointer:
        model.handle.release()
        raise load_failure(f"load the adapter {os.fspath(path)}", errors)

    def free(adapter: int) -> None:
        with held_interrupts(), model.adapter_lock:
            api.llama_adapter_lora_free(adapter)
        model.handle.release()

    return Handle(pointer, free, "adapter")
