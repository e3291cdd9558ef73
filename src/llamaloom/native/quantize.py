"""llama.cpp's quantizer, for the types that only it can write."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from llamaloom.errors import ModelError
from llamaloom.host.cpus import usable_cpus
from llamaloom.native.library import library

# llama.cpp's default lets one tensor's rows take 8 GiB.
_BUFFER_BYTES = 128 << 20


def quantize(source: Path, target: Path, kind: str) -> None:
    """Write the 16-bit GGUF at `source` to `target` in type `kind`, such as `Q4_K_M`."""
    api = library()
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    options.nthread = usable_cpus()
    options.max_buf_size = _BUFFER_BYTES
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(options)):
        raise ModelError(
            f"The engine could not quantize the model to {kind}; its log gives the cause.",
            remedy=f"Check the free space in {target.parent}, or import the model as :Q8_0.",
        )
