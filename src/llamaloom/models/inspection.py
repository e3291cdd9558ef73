"""What a GGUF model holds, read without llama.cpp so that it never sees a broken file."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamaloom.errors import ModelError
from llamaloom.host import checks
from llamaloom.host.files import cache_root, file_sha256, stamp, written_atomically
from llamaloom.models.header import TOKENS, Header, TensorInfo, read_header
from llamaloom.models.shards import shard_names
from llamaloom.models.tensor_types import BY_NAME

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = ["GGUFInfo", "TensorInfo", "fingerprint", "read_gguf"]

# A smaller file is hashed faster than it is worth remembering.
_REMEMBER_HASH_FROM = 16 << 20


@dataclass(frozen=True)
class GGUFInfo:
    """The header of a model or adapter, over all its shards.

    `metadata` holds scalars, and arrays of up to 1,024 items as tuples. `array_lengths` holds the
    length of every array. `stamps` identifies the version of each file that was read.
    """

    paths: tuple[Path, ...]
    metadata: Mapping[str, Any] = field(repr=False)
    array_lengths: Mapping[str, int] = field(repr=False)
    tensors: tuple[TensorInfo, ...] = field(repr=False)
    stamps: tuple[str, ...] = field(repr=False)
    lacks_byte_tokens: bool = field(default=False, repr=False)

    @property
    def architecture(self) -> str:
        """llama.cpp's name for the kind of model, such as `llama`."""
        return str(self.metadata["general.architecture"])

    @property
    def size(self) -> int:
        """The bytes of all tensors."""
        return sum(tensor.bytes for tensor in self.tensors)

    @property
    def parameters(self) -> int:
        """The numbers in all tensors."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def vocab_size(self) -> int:
        """The number of tokens."""
        return self.array_lengths.get(TOKENS) or int(self.get("vocab_size", 0))

    @property
    def is_adapter(self) -> bool:
        """Whether it is a LoRA adapter, and not a model."""
        return self.metadata.get("general.type") == "adapter"

    @property
    def has_classifier(self) -> bool:
        """Whether it has a head that ranks. A square `cls` alone is only a pooler."""
        pooler = self.tensor("cls.weight")
        one_row = pooler and math.prod(pooler.shape[:-1]) == 1
        return bool(one_row or self.tensor("cls.output.weight"))

    def get(self, key: str, default: Any = None) -> Any:
        """A value under the architecture's prefix: `get("block_count")` is `llama.block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def tensor(self, name: str) -> TensorInfo | None:
        """The tensor of that name, if there is one."""
        return next((tensor for tensor in self.tensors if tensor.name == name), None)

    def read_tensor(self, name: str) -> NDArray[np.float32]:
        """Read one tensor as float32, whatever type it is stored in."""
        import gguf
        import numpy as np

        tensor = self.tensor(name)
        if tensor is None:
            raise ModelError(f"{self.paths[0]} has no tensor named {name!r}.")
        _check_unchanged(self)
        raw = np.fromfile(tensor.file, np.uint8, tensor.bytes, offset=tensor.offset)
        try:
            kind = gguf.GGMLQuantizationType(BY_NAME[tensor.type].code)
            values = gguf.dequantize(raw.reshape(*tensor.shape[:-1], -1), kind)
        except (ValueError, NotImplementedError):
            raise ModelError(
                f"{name} in {tensor.file} is of type {tensor.type}, which cannot be read as "
                "float32.",
                remedy="Use another quantization of the model.",
            ) from None
        return np.asarray(values, np.float32).reshape(tensor.shape)


def read_gguf(path: str | os.PathLike[str]) -> GGUFInfo:
    """Read and check the header of a GGUF, given any of its shards.

    Raises `ModelError` with the cause if a file is missing, cut short, damaged or no GGUF.
    """
    given = checks.path(path)
    header = read_header(given)
    paths = _shard_paths(given, header)
    headers = [header if each == given else read_header(each) for each in paths]
    tensors = tuple(tensor for each in headers for tensor in each.tensors)
    if len(paths) > 1:
        _check_shards(paths, headers, len(tensors))
    for name, count in Counter(tensor.name for tensor in tensors).most_common(1):
        if count > 1:
            raise ModelError(f"{given} is damaged: it has {count} tensors named {name!r}.")
    first = headers[0]
    if not isinstance(first.metadata.get("general.architecture"), str):
        raise ModelError(f"{paths[0]} names no architecture, so it is not a model or an adapter.")
    stamps = tuple(map(stamp, paths))
    return GGUFInfo(
        paths, first.metadata, first.array_lengths, tensors, stamps, first.lacks_byte_tokens
    )


def fingerprint(info: GGUFInfo) -> str:
    """A SHA-256, in hex, that covers every byte of the model and does not depend on its path.

    A fine-tune may change a few rows of one tensor, so no sample would do. The first call reads
    the whole model; the cache then remembers the result until a file's size or times change.
    """
    _check_unchanged(info)
    return hashlib.sha256(b"".join(map(_remembered_digest, info.paths))).hexdigest()


def _shard_paths(given: Path, header: Header) -> tuple[Path, ...]:
    count = header.metadata.get("split.count", 1)
    if count in (0, 1):
        return (given,)
    paths = tuple(given.with_name(name) for name in shard_names(given.name))
    if len(paths) != count:
        raise ModelError(
            f"{given} is one of {count!r} shards, but its name does not say so.",
            remedy="Give the shards their original names, such as model-00001-of-00003.gguf.",
        )
    missing = [path.name for path in paths if not path.exists()]
    if missing:
        raise ModelError(
            f"{len(missing)} of the model's {count} shards "
            f"{'is' if len(missing) == 1 else 'are'} missing from {given.parent}: "
            f"{', '.join(missing[:5])}.",
            remedy="Put all the shards in that folder.",
        )
    return paths


def _check_shards(paths: tuple[Path, ...], headers: list[Header], tensor_count: int) -> None:
    remedy = "Download all the shards again from one source."
    for number, (path, header) in enumerate(zip(paths, headers, strict=True)):
        if [header.metadata.get(f"split.{key}") for key in ("no", "count")] != [number, len(paths)]:
            raise ModelError(
                f"{path} does not fit as shard {number + 1} of {len(paths)}.", remedy=remedy
            )
    declared = headers[0].metadata.get("split.tensors.count")
    if declared != tensor_count:
        raise ModelError(
            f"The shards of {paths[0]} hold {tensor_count} tensors, not {declared!r}.",
            remedy=remedy,
        )


def _check_unchanged(info: GGUFInfo) -> None:
    for path, before in zip(info.paths, info.stamps, strict=True):
        if not path.exists() or stamp(path) != before:
            raise ModelError(
                f"{path} changed or was removed after it was opened.", remedy="Open it again."
            )


def _remembered_digest(path: Path) -> bytes:
    status = path.stat()
    if status.st_size < _REMEMBER_HASH_FROM:
        return file_sha256(path)
    # A copy can bring back a size and a modification time, but not the change time.
    version = f"{stamp(path)} {status.st_ino} {status.st_ctime_ns} "
    note = cache_root() / "hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        text = note.read_text()
        if text.startswith(version) and len(text) == len(version) + 64:
            return bytes.fromhex(text[len(version) :])
    digest = file_sha256(path)
    with contextlib.suppress(OSError), written_atomically(note) as temporary:
        temporary.write_text(version + digest.hex())
    return digest
