"""Parse the header of one GGUF file, trusting no count or offset in it."""

from __future__ import annotations

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaloom.errors import ModelError
from llamaloom.models.tensor_types import BY_CODE

TOKENS = "tokenizer.ggml.tokens"
# Many megabytes of text, which count as an array of bytes.
TOKENIZER_JSON = "llamaloom.tokenizer_json"

# Long enough for an array with one item per layer, far shorter than a real vocabulary.
_SMALL_ARRAY = 1024
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_SCALARS |= {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_AGAIN = "Download it again."


@dataclass(frozen=True)
class TensorInfo:
    """Where one tensor lies. `shape` is in NumPy's order, and `offset` is from the file's start."""

    name: str
    type: str
    shape: tuple[int, ...]
    bytes: int
    file: Path
    offset: int


@dataclass(frozen=True)
class Header:
    """What one file declares. Long arrays appear in `array_lengths` only."""

    metadata: dict[str, Any]
    array_lengths: dict[str, int]
    tensors: tuple[TensorInfo, ...]
    lacks_byte_tokens: bool


def read_header(path: Path) -> Header:
    """Parse `path`, or raise `ModelError` with what is wrong with it."""
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is not a regular file.", remedy="Name a GGUF file.")
        with path.open("rb") as file:
            start = file.read(512)
            if not start.startswith(b"GGUF"):
                raise ModelError(f"{path} {describe_foreign(start, 'GGUF')}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist.", remedy="Check the path.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror or error}.") from error


def describe_foreign(start: bytes, wanted: str) -> str:
    """Say what a file that begins with `start` is, when it is not of the `wanted` format."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return f"is empty. {_AGAIN}"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "is an HTML page, not a model. Download from the /resolve/ address, not /blob/."
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        return f"is an archive or a PyTorch checkpoint, not a {wanted} file."
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the old GGML format, which the engine no longer reads. Get a GGUF of it."
    if wanted == "GGUF" and start[8:10] == b'{"':
        return "is a safetensors file. Name its folder, with config.json, to import it."
    if len(start) < 4:
        return f"is cut short: it has {len(start)} bytes. {_AGAIN}"
    return f"is not a valid {wanted} file: it begins with {start[:8]!r}. {_AGAIN}"


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._size = len(data)
        self._at = len(b"GGUF")
        self._lacks_byte_tokens = False

    def header(self) -> Header:
        self._check_version(self._number("I"))
        tensor_count = self._count("tensors", least_bytes=24)
        key_count = self._count("metadata keys", least_bytes=13)
        metadata: dict[str, Any] = {}
        lengths: dict[str, int] = {}
        for _ in range(key_count):
            key = self._string()
            if not key or key in metadata or key in lengths:
                raise self._damaged(f"the metadata key {key[:80]!r} is empty or repeated")
            code = self._number("I")
            if code == _ARRAY:
                lengths[key], items = self._array(key)
                if items is not None:
                    metadata[key] = items
            elif (key, code) == (TOKENIZER_JSON, _STRING):
                lengths[key] = self._number("Q")
                self._take(lengths[key])
            else:
                metadata[key] = self._string() if code == _STRING else self._scalars(code, 1)[0]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._damaged(f"its alignment {alignment!r} is not a power of two")
        tensors = self._tensors(tensor_count, alignment)
        return Header(metadata, lengths, tensors, self._lacks_byte_tokens)

    def _check_version(self, version: int) -> None:
        if version and not version & 0xFFFF:
            raise ModelError(
                f"{self._path} is a big-endian GGUF.", remedy="Get a little-endian one."
            )
        if version not in (2, 3):
            raise ModelError(
                f"{self._path} is GGUF version {version}, but only 2 and 3 can be read. "
                "Get another conversion of the model."
            )

    def _tensors(self, count: int, alignment: int) -> tuple[TensorInfo, ...]:
        entries = [self._tensor_entry() for _ in range(count)]
        start = end = position = self._at + -self._at % alignment
        tensors = []
        for name, kind, shape, size, offset in entries:
            if start + offset != position:
                raise self._damaged(f"tensor {name!r} is at {offset:,}, not {position - start:,}")
            tensors.append(TensorInfo(name, kind, shape, size, self._path, position))
            end = position + size
            position = end + -size % alignment
        if tensors and end > self._size:
            raise ModelError(
                f"{self._path} is cut short: it has {self._size:,} of {end:,} bytes.", remedy=_AGAIN
            )
        return tuple(tensors)

    def _tensor_entry(self) -> tuple[str, str, tuple[int, ...], int, int]:
        name = self._string()
        rank = self._number("I")
        if rank > 4:
            raise self._damaged(f"tensor {name[:80]!r} has {rank:,} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)])) or (1,)
        code = self._number("I")
        if code not in BY_CODE:
            raise ModelError(
                f"{self._path} stores {name[:80]!r} as type {code}, which this engine does not "
                "have.",
                remedy="Use another quantization of the model.",
            )
        kind = BY_CODE[code]
        if shape[-1] % kind.block or math.prod(size or 1 for size in shape) >= 2**62:
            raise self._damaged(f"tensor {name[:80]!r} cannot have shape {shape} as {kind.name}")
        return name, kind.name, shape, kind.size(math.prod(shape)), self._number("Q")

    def _array(self, key: str) -> tuple[int, tuple[Any, ...] | None]:
        code = self._number("I")
        width = 8 if code == _STRING else struct.calcsize(self._format(code))
        count = self._count(f"items in {key[:80]!r}", least_bytes=width)
        if code != _STRING:
            if count <= _SMALL_ARRAY:
                return count, self._scalars(code, count)
            self._take(count * width)
            return count, None
        if count > _SMALL_ARRAY and key != TOKENS:
            self._strings(count, keep=False)
            return count, None
        items = self._strings(count, keep=True)
        if key == TOKENS:
            self._check_distinct(items)
            self._lacks_byte_tokens = b"<0x80>" not in items and b"\x80" not in items
        if count > _SMALL_ARRAY:
            return count, None
        return count, tuple(item.decode(errors="replace") for item in items)

    def _check_distinct(self, tokens: list[bytes]) -> None:
        # llama.cpp aborts on a repeated token. It ends each at a NUL, and names the empty ones.
        if b"\0" in b"".join(tokens):
            tokens = [token.partition(b"\0")[0] for token in tokens]
        repeats = len(tokens) - len(set(tokens)) - max(tokens.count(b"") - 1, 0)
        if repeats:
            raise self._damaged(f"{repeats:,} of the tokens in its vocabulary are repeats")

    def _strings(self, count: int, *, keep: bool) -> list[bytes]:
        # This loop is nearly all the time that a header takes, so it checks bounds only once.
        data, at, length_at = self._data, self._at, struct.Struct("<Q").unpack_from
        items = []
        try:
            for _ in range(count):
                start = at + 8
                at = start + length_at(data, at)[0]
                if keep and at <= self._size:
                    items.append(data[start:at])
        except (struct.error, OverflowError):
            raise self._cut_short() from None
        self._take(at - self._at)
        return items

    def _string(self) -> str:
        start = self._take(self._number("Q"))
        return self._data[start : self._at].decode(errors="replace")

    def _scalars(self, code: int, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{self._format(code)}"
        return struct.unpack_from(layout, self._data, self._take(struct.calcsize(layout)))

    def _format(self, code: int) -> str:
        if code not in _SCALARS:
            raise self._damaged(f"a metadata value has the unknown type {code}")
        return _SCALARS[code]

    def _number(self, layout: str) -> int:
        start = self._take(struct.calcsize(layout))
        return int.from_bytes(self._data[start : self._at], "little")

    def _count(self, what: str, *, least_bytes: int) -> int:
        count = self._number("Q")
        if count * least_bytes > self._size - self._at:
            raise ModelError(
                f"{self._path} is cut short or damaged: it declares {count:,} {what}, "
                f"more than its {self._size:,} bytes can hold.",
                remedy=_AGAIN,
            )
        return count

    def _take(self, count: int) -> int:
        start, self._at = self._at, self._at + count
        if self._at > self._size:
            raise self._cut_short()
        return start

    def _cut_short(self) -> ModelError:
        return ModelError(
            f"{self._path} is cut short or damaged: its header runs past its {self._size:,} bytes.",
            remedy=_AGAIN,
        )

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}.", remedy=_AGAIN)
