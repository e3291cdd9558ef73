"""The image that a cell stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from llamaloom.bulk.rows import Row, find_column
from llamaloom.errors import InputError

# A Parquet cell of bytes is read as Base64. In it, this is how PNG, JPEG, GIF, WebP, BMP, TIFF and
# AVIF files begin. The last choice is for other files, and is too long for a path.
_BASE64 = re.compile(
    r"(iVBORw0KGg|/9j/|R0lGOD|UklGR|Qk[0-3].{5}AAAA|SUkqA|TU0AK|AAAA.GZ0eX)[^.]{20}|[\w+/]{4096}",
    re.ASCII,
)
_ADDRESS = re.compile(r"data:|https?://", re.IGNORECASE)


def image_part(row: Row, column: str, folder: str) -> dict[str, object]:
    """A message's part for the cell: a path from `folder` on, a data URL, or a file's bytes."""
    text, name = row.cell(column), find_column(column, row.data)
    # Hugging Face's data sets hold an image as {"bytes": ..., "path": ...}.
    if name and isinstance(row.data, Mapping) and isinstance(cell := row.data[name], Mapping):
        if cell.get("bytes"):
            text = str(cell["bytes"])
            return {"type": "image", "image": _bytes_in(text) or f"data:;base64,{text}"}
        text = str(cell.get("path") or "")
    if data := _bytes_in(text):
        return {"type": "image", "image": data}
    # Windows copies a path in quotes.
    if not (text := text.strip().strip('"')):
        raise InputError(f"The row's column {name!r} names no image.")
    if _BASE64.match(text):
        text = f"data:;base64,{text}"
    if _ADDRESS.match(text):
        return {"type": "image", "image": text}
    return {"type": "image", "image": Path(folder, os.path.expanduser(text.replace("\\", "/")))}


def _bytes_in(text: str) -> bytes | None:
    """A small file's bytes may be valid UTF-8, and are then read as text. No path has a zero."""
    return text.encode() if "\0" in text else None
