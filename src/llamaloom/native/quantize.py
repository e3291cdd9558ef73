"""llama.cpp's quantizer, for the types that only it can write, and to copy part of a model."""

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
    if not _rewrite(source, target, ftype=getattr(library(), f"LLAMA_FTYPE_MOSTLY_{kind}")):
        raise ModelError(
            f"The engine could not quantize the model to {kind}; its log gives the cause.",
            remedy=f"Check the free space in {target.parent}, or import the model as :Q8_0.",
        )


def copy_without_layers(source: Path, target: Path, layers: range) -> bool:
    """Write the rest of the model to `target`, as one file. False if that fails."""
    pruned = (ctypes.c_int32 * (len(layers) + 1))(*layers, -1)
    return _rewrite(source, target, only_copy=True, prune_layers=pruned)


def _rewrite(source: Path, target: Path, **fields: object) -> bool:
    api = library()
    options = api.llama_model_quantize_default_params()
    for name, value in {"nthread": usable_cpus(), "max_buf_size": _BUFFER_BYTES, **fields}.items():
        setattr(options, name, value)
    paths = os.fsencode(source), os.fsencode(target)
    return not api.llama_model_quantize(*paths, ctypes.byref(options))
