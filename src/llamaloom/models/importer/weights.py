"""Read the tensors of a checkpoint's files, one at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from llamaloom.errors import ModelError
from llamaloom.models.header import describe_foreign
from llamaloom.models.importer.pytorch import list_tensors

# NumPy has no bfloat16, so those numbers travel as their bits.
STORAGE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Weight:
    """Where one tensor lies in its file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, most: int | None = None) -> NDArray[Any]:
        """The tensor as it is stored, or `most` rows from `start`; `widen` gives the numbers."""
        dtype, row = np.dtype(STORAGE[self.dtype]), math.prod(self.shape[1:])
        rows = min(self.shape[0] - start, most or self.shape[0])
        offset = self.offset + start * row * dtype.itemsize
        return np.fromfile(self.path, dtype, rows * row, offset=offset).reshape(-1, *self.shape[1:])


def widen(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Stored numbers as contiguous float32."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32, order="C") << 16).view(np.float32)
    return np.ascontiguousarray(stored, np.float32)


def list_weights(owner: str, files: Mapping[str, Path]) -> dict[str, Weight]:
    """The tensors in `files`, which go by their names in the repository or folder `owner`."""
    weights: dict[str, Weight] = {}
    for file_name, path in files.items():
        label = f"{file_name} of {owner}"
        if file_name.endswith(".bin"):
            weights |= {k: Weight(path, *v) for k, v in list_tensors(label, path).items()}
            continue
        _validate(label, path)
        # The library has checked the header, but cannot hand bfloat16 to NumPy.
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = 8 + length + entry["data_offsets"][0]
            weights[name] = Weight(path, offset, entry["dtype"], tuple(entry["shape"]))
    return weights


def _validate(label: str, path: Path) -> None:
    try:
        with safe_open(path, framework="np"):
            return
    except SafetensorError as error:
        with path.open("rb") as file:
            start = file.read(512)
        cause = f"is cut short or damaged ({error}). Download it again."
        if start[8:9] != b"{":
            cause = describe_foreign(start, "safetensors")
        raise ModelError(f"{label} {cause}") from None
