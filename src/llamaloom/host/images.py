"""Reads users' images with Pillow, so that llama.cpp sees only pixels."""

from __future__ import annotations

import base64
import binascii
import hashlib
import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from llamaloom.errors import InputError
from llamaloom.host import checks
from llamaloom.host.pixels import upright_rgb
from llamaloom.host.sizes import format_bytes

MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
MAX_SIDE_RATIO = 200
# Pillow reads many more, some by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_NAMES = "PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF"
# Its brand is the file's first, or follows the general one that AVIF may also have.
_HEIC = re.compile(rb"....ftyp(m[is]f1(....){1,4})?he[iv]", re.DOTALL)
_JPEG_START = b"\xff\xd8"
_JFIF_72_DPI = b"\xff\xe0\0\x10JFIF\0\1\1\1\0\x48\0\x48\0\0"
_TOO_LARGE = "Scale it down."
# Ways to store a bitmap, from the most faithful to the smallest.
_ENCODINGS: tuple[tuple[str, dict[str, int]], ...] = (
    ("png", {"compress_level": 1}),
    ("jpeg", {"quality": 95}),
    ("jpeg", {"quality": 75}),
)


class ImageError(InputError):
    """What was given as an image is no picture that can be read, or is past a limit."""


@dataclass(frozen=True)
class ImageFile:
    """The bytes of an image within the limits. Only its header has been read.

    `name` is what errors call it, and `format` is Pillow's.
    """

    data: bytes = field(repr=False)
    name: str
    format: str
    pixels: int
    digest: bytes = field(repr=False)

    def decoded(self) -> Any:
        """A PIL image in RGB, turned as its EXIF data says."""
        with _failures(self.name):
            return upright_rgb(_opened(self.data))

    def data_url(self) -> str:
        """The image as OpenAI's messages hold it."""
        kind, data = self.format.lower().replace("mpo", "jpeg"), self.data
        if self.format == "BMP":
            kind, data = _compressed(self.decoded(), self.name)
        return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def is_image(value: object) -> bool:
    """Whether it is a path, bytes, a PIL image or one that has been read. Text is none of them."""
    return isinstance(value, os.PathLike | bytes | bytearray | ImageFile) or is_pil(value)


def read_image(source: Any, name: str) -> ImageFile:
    """Read a data URL, or what `is_image`. Raises `InputError` past a limit."""
    if isinstance(source, ImageFile):
        return source
    if is_pil(source):
        _check_size(source.size, name)
        with _failures(name):
            data = _saved(upright_rgb(source), "BMP")
    elif isinstance(source, os.PathLike):
        name = os.fsdecode(source)
        data = _from_file(source, name)
    elif isinstance(source, str):
        data = _from_url(source, name)
    elif is_image(source):
        _check_bytes(len(source), name)
        data = bytes(source)
    else:
        raise InputError(
            f"{name} must be a data URL, a Path, bytes or a PIL image, not {type(source).__name__}."
        )
    if _HEIC.match(data):
        raise ImageError(f"{name} is a HEIC image, which is not read.", remedy="Export it as JPEG.")
    with _failures(name):
        image = _opened(data)
    _check_size(image.size, name)
    digest = hashlib.sha256(data).digest()
    return ImageFile(data, name, image.format, image.width * image.height, digest)


def is_pil(value: object) -> bool:
    """Whether it is a PIL image. There can be none unless Pillow has been imported."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _from_file(source: Any, name: str) -> bytes:
    path = checks.path(source)
    try:
        if stat.S_ISREG((facts := path.stat()).st_mode):
            _check_bytes(facts.st_size, name)
        with path.open("rb") as file:
            data = file.read(facts.st_size + 1 if facts.st_size else MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"The image {name} cannot be read: {error.strerror}.") from error
    _check_bytes(len(data), name)
    return data


def _from_url(url: str, name: str) -> bytes:
    head, comma, _ = url[:1024].partition(",")
    words = [word.strip() for word in head.lower().split(";")]
    if not words[0].startswith("data:"):
        raise ImageError(
            f"{name} is {url!r:.80}, but text must be a data URL: no address is fetched and no "
            "file opened.",
            remedy='Send "data:image/png;base64,...", or in Python a pathlib.Path.',
        )
    if not comma or words[-1] != "base64":
        raise ImageError(f'{name} must begin like "data:image/png;base64,", not {url!r:.60}.')
    # Line breaks and percent signs make the text longer than its bytes need.
    if len(url) > 2 * MAX_BYTES:
        _check_bytes(len(url) * 3 // 4, name)
    text = "".join(unquote(url[len(head) + 1 :]).split()).rstrip("=")
    _check_bytes(len(text) * 3 // 4, name)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ImageError(f"{name} is not valid base64, or is cut short.") from None


def _check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ImageError(
            f"{name} is over the limit of {format_bytes(MAX_BYTES)} for an image.",
            remedy=_TOO_LARGE,
        )


def _check_size(size: tuple[int, int], name: str) -> None:
    facts = f"{name} has {size[0]:,} by {size[1]:,} pixels"
    if size[0] * size[1] > MAX_PIXELS:
        raise ImageError(f"{facts}; the limit is {MAX_PIXELS:,} in all.", remedy=_TOO_LARGE)
    if not min(size) or max(size) > MAX_SIDE_RATIO * min(size):
        raise ImageError(
            f"{facts}; one side may be at most {MAX_SIDE_RATIO} times the other.",
            remedy="Cut it into parts.",
        )


def _opened(data: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        if not data.startswith(_JPEG_START):
            raise
    # Pillow fails on a mistyped resolution in EXIF data, but skips it if a JFIF header has one.
    return Image.open(io.BytesIO(_JPEG_START + _JFIF_72_DPI + data[2:]), formats=formats)


def _compressed(image: Any, name: str) -> tuple[str, bytes]:
    """The first encoding within the limit on bytes, so that it can be read again."""
    for kind, options in _ENCODINGS:
        with _failures(name):
            data = _saved(image, kind, **options)
        if len(data) <= MAX_BYTES:
            break
    _check_bytes(len(data), name)
    return kind, data


def _saved(image: Any, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@contextmanager
def _failures(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise ImageError(f"{name} is not a {_NAMES} image, or its start is damaged.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(
            f"{name} has more pixels than the limit of {MAX_PIXELS:,}.", remedy=_TOO_LARGE
        ) from None
    except MemoryError:
        raise
    except Exception as error:
        # Pillow's readers raise errors of many kinds on bad data.
        raise ImageError(f"{name} is damaged: {str(error).rstrip('.')[:200]}.") from error
