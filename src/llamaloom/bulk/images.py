"""The image that a cell stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from llamaloom.bulk.rows import Row, find_column
from llamaloom.errors import InputError

# How PNG, JPEG, GIF and WebP files begin in Base64, which is how a Parquet cell of bytes is read.
_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[^.]{20}")
_ADDRESS = re.compile(r"data:|https?://", re.IGNORECASE)


def image_part(row: Row, column: str, folder: str) -> dict[str, object]:
    """A message's part for the cell: a path from `folder` on, a data URL, or a file's bytes."""
    text, name = row.cell(column), find_column(column, row.data)
    # Hugging Face's data sets hold an image as {"bytes": ..., "path": ...}.
    if name and isinstance(row.data, Mapping) and isinstance(cell := row.data[name], Mapping):
        if cell.get("bytes"):
            return {"type": "image", "image": f"data:;base64,{cell['bytes']}"}
        text = str(cell.get("path") or "")
    # Windows copies a path in quotes.
    if not (text := text.strip().strip('"')):
        raise InputError(f"The row's column {name!r} names no image.")
    if _BASE64.match(text):
        text = f"data:;base64,{text}"
    if _ADDRESS.match(text):
        return {"type": "image", "image": text}
    return {"type": "image", "image": Path(folder, os.path.expanduser(text.replace("\\", "/")))}
