"""Reads users' images with Pillow, so that llama.cpp sees only pixels."""

from __future__ import annotations

import base64
import binascii
import hashlib
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from llamaloom import checks
from llamaloom.errors import InputError
from llamaloom.host.sizes import format_bytes

MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
MAX_SIDE_RATIO = 200
# Pillow reads many more, some by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_NAMES = "PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF"
_TOO_LARGE = "Scale it down."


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
            return _upright_rgb(_opened(self.data))

    def data_url(self) -> str:
        """The image as OpenAI's messages hold it."""
        kind, data = self.format.lower().replace("mpo", "jpeg"), self.data
        if self.format == "BMP":
            kind, data = "png", _saved(self.decoded(), "PNG", compress_level=1)
            _check_bytes(len(data), self.name)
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
            data = _saved(_upright_rgb(source), "BMP")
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
        raise InputError(
            f"{name} is {url!r:.80}, but text must be a data URL: no address is fetched and no "
            "file opened.",
            remedy='Send "data:image/png;base64,...", or in Python a pathlib.Path.',
        )
    if not comma or words[-1] != "base64":
        raise InputError(f'{name} must begin like "data:image/png;base64,", not {url!r:.60}.')
    # Line breaks and percent signs make the text longer than its bytes need.
    if len(url) > 2 * MAX_BYTES:
        _check_bytes(len(url) * 3 // 4, name)
    text = "".join(unquote(url[len(head) + 1 :]).split()).rstrip("=")
    _check_bytes(len(text) * 3 // 4, name)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise InputError(f"{name} is not valid base64, or is cut short.") from None


def _check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} is over the limit of {format_bytes(MAX_BYTES)} for an image.",
            remedy=_TOO_LARGE,
        )


def _check_size(size: tuple[int, int], name: str) -> None:
    facts = f"{name} has {size[0]:,} by {size[1]:,} pixels"
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"{facts}; the limit is {MAX_PIXELS:,} in all.", remedy=_TOO_LARGE)
    if not min(size) or max(size) > MAX_SIDE_RATIO * min(size):
        raise InputError(
            f"{facts}; one side may be at most {MAX_SIDE_RATIO} times the other.",
            remedy="Cut it into parts.",
        )


def _opened(data: bytes) -> Any:
    from PIL import Image

    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _upright_rgb(image: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Converting would clip the values and not scale them.
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        # As on a page. Whatever lies under a clear pixel is mostly black, like the text on it.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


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
        raise InputError(f"{name} is not a {_NAMES} image, or its start is damaged.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(
            f"{name} has more pixels than the limit of {MAX_PIXELS:,}.", remedy=_TOO_LARGE
        ) from None
    except MemoryError:
        raise
    except Exception as error:
        # Pillow's readers raise errors of many kinds on bad data.
        raise InputError(f"{name} is damaged: {str(error).rstrip('.')[:200]}.") from error
