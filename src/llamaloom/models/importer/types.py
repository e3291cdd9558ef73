"""The weight types that a model can be imported as."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from llamaloom.errors import ModelError

# These mix several types in one file, by rules that llama.cpp owns.
ENGINE_TYPES = ("Q4_0", "Q4_K_M", "IQ4_XS")
IMPORT_TYPES = ("F32", "F16", "BF16", "Q8_0", *ENGINE_TYPES)

Quantize = Callable[[Path, Path, str], None]
"""Writes the GGUF at the first path to the second, in one of `ENGINE_TYPES`."""


def check_import_type(name: str, kind: str | None) -> None:
    """Refuse a type that the importer cannot write."""
    if kind is not None and kind not in IMPORT_TYPES:
        raise ModelError(
            f"{name} holds a checkpoint, which cannot be imported as {kind}.",
            remedy=f"Choose one of {', '.join(IMPORT_TYPES)}.",
        )
