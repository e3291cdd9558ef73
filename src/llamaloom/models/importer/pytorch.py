"""Where the tensors of a pytorch_model.bin lie. None of the code that its pickle names is run."""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from llamaloom.errors import ModelError
from llamaloom.models.header import describe_foreign

_TYPES = {
    "DoubleStorage": ("F64", 8),
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}
_MOST_PICKLED = 32 << 20
_RESAVE = "Save it as safetensors, with transformers' save_pretrained."


class Stored(NamedTuple):
    """One tensor. `offset` is from the file's start."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


class _Table(dict[Any, Any]):
    """Stands for an OrderedDict, on which a state dict sets an attribute."""


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: _Table()
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: arguments[:4]
        if module == "torch" and name in _TYPES:
            return name
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is no plain tensor")

    def persistent_load(self, pid: Any) -> Any:
        return pid[1:3]


def list_tensors(label: str, path: Path) -> dict[str, Stored]:
    """The file's tensors, by name."""
    with path.open("rb") as file:
        start = file.read(512)
        if start.startswith(b"\x80"):
            raise ModelError(f"{label} is in the format of PyTorch before 1.6.", remedy=_RESAVE)
        if not start.startswith(b"PK"):
            raise ModelError(f"{label} {describe_foreign(start, 'PyTorch')}")
        try:
            with zipfile.ZipFile(file) as archive:
                members = {i.filename.partition("/")[2]: i for i in archive.infolist()}
                if "byteorder" in members and archive.open(members["byteorder"]).read(3) == b"big":
                    raise ValueError("it is big-endian")
                table = _unpickled(archive.open(members["data.pkl"]).read(_MOST_PICKLED))
            return {str(name): _locate(file, members, *each) for name, each in table.items()}
        # A damaged archive or pickle can raise nearly anything.
        except Exception as error:
            raise ModelError(
                f"{label} is damaged, or more than plain tensors ({error!s:.200}).",
                remedy=f"Download it again. Or: {_RESAVE}",
            ) from error


def _unpickled(data: bytes) -> Any:
    # The unpickler allocates for a length or an index before it finds the data to be missing.
    for operation, argument, _ in pickletools.genops(data):
        if operation.name.endswith("PUT") and (argument or 0) > len(data):
            raise ValueError("its pickle has an index past its own length")
    return _Reader(io.BytesIO(data)).load()


def _locate(
    file: io.BufferedReader,
    members: dict[str, zipfile.ZipInfo],
    storage: tuple[str, str],
    skipped: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Stored:
    (dtype, width), member = _TYPES[storage[0]], members[f"data/{storage[1]}"]
    if len(shape) > 8 or not all(type(n) is int and n >= 0 for n in (skipped, *shape)):
        raise ValueError("a tensor has an impossible shape")
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size > 1 and stride != math.prod(shape[axis + 1 :]):
            raise ValueError("a tensor is not contiguous")
    file.seek(member.header_offset + 26)
    start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    held = min(member.file_size, file.seek(0, io.SEEK_END) - start)
    if member.compress_type or (skipped + math.prod(shape)) * width > held:
        raise ValueError("a tensor is compressed or cut short")
    return Stored(start + skipped * width, dtype, tuple(shape))
