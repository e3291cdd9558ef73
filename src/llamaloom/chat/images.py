"""Images in messages. Up to the tokenizer, a word in the text holds the place of each."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from llamaloom.errors import InputError
from llamaloom.host.images import ImageError, ImageFile, is_image, read_image
from llamaloom.host.sizes import format_bytes

MAX_IMAGES = 256
MAX_TOTAL_BYTES = 512 << 20
MAX_TOTAL_PIXELS = 1_000_000_000
# Only letters and digits, which no template escapes. No message can know the part after "image".
_WORD = f"image{os.urandom(8).hex()}"
PLACEHOLDER = re.compile(f"({_WORD}[0-9a-f]{{32}})")
_PARTS = ("image_url", "input_image", "image")
LEFT_OUT = "(image left out: only text can be read)"


class Album:
    """The images of one prompt, by their placeholders."""

    def __init__(self, sees: Callable[[], bool]) -> None:
        self._sees = sees
        self.images: dict[str, ImageFile] = {}
        self._count = self._bytes = self._pixels = 0

    def add(self, source: Any, path: str) -> str | None:
        """Read an image and return its placeholder, or None if the model reads no images."""
        if not self._sees():
            return None
        self._count += 1
        if self._count > MAX_IMAGES:
            raise _too_many(f"{MAX_IMAGES} images")
        image = read_image(source, path)
        self._bytes, self._pixels = self._bytes + len(image.data), self._pixels + image.pixels
        if self._bytes > MAX_TOTAL_BYTES:
            raise _too_many(f"{format_bytes(MAX_TOTAL_BYTES)} of images")
        if self._pixels > MAX_TOTAL_PIXELS:
            raise _too_many(f"{MAX_TOTAL_PIXELS:,} pixels")
        placeholder = _WORD + image.digest.hex()[:32]
        self.images.setdefault(placeholder, image)
        return placeholder


def is_image_part(part: Any) -> bool:
    """Whether a part of a message's content is an image."""
    return is_image(part) or (isinstance(part, Mapping) and part.get("type") in _PARTS)


def source_of(part: Any) -> Any:
    """What an image part holds: if all is well, a data URL, a path, bytes or a PIL image."""
    if not isinstance(part, Mapping):
        return part
    source = part.get("image" if part["type"] == "image" else "image_url")
    return source.get("url") if isinstance(source, Mapping) else source


def embedded(content: Any, path: str, *, is_result: bool) -> list[Any]:
    """A message's content as OpenAI's parts, with each image in a data URL.

    In a tool's result, one that cannot be read becomes a note.
    """
    parts = content if isinstance(content, list | tuple) else [content]
    return [_embedded(part, f"{path}[{index}]", is_result) for index, part in enumerate(parts)]


def _embedded(part: Any, path: str, is_result: bool) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not (is_image_part(part) and is_image(source := source_of(part))):
        return part
    try:
        return {"type": "image_url", "image_url": {"url": read_image(source, path).data_url()}}
    except ImageError:
        if is_result:
            return {"type": "text", "text": LEFT_OUT}
        raise


def _too_many(limit: str) -> InputError:
    return InputError(
        f"The messages hold more than {limit}, which is the limit.",
        remedy="Leave some images out, or scale them down.",
    )
