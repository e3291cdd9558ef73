"""How release 0.1 read text, which a job that it began needs in order to resume.

It read each line as UTF-8 if it could, and the others in one encoding that it did not record.
"""

from __future__ import annotations

import io
from collections.abc import Iterator

from llamaloom.bulk.readers.text_lines import MARK, Line, split_lines

ENCODINGS = (
    *("cp1252", "utf-8", "cp1250", "cp1251", "gbk", "shift_jis", "big5", "euc_kr", "euc_jp"),
    *(f"cp{page}" for page in (*range(1253, 1259), 866, 874)),
    *(f"iso8859-{part}" for part in (2, 4, 5, 6, 7, 8, 13)),
    "koi8-u",
)
"""Those that it could pick, the likeliest first."""


def read_line_by_line(stream: io.BufferedIOBase, encoding: str) -> Iterator[Line]:
    """The lines of `stream`, of which those that are not UTF-8 are read as `encoding`."""
    lines = (part for line in stream for part in line.splitlines(keepends=True))
    texts = (line.decode("utf-8" if is_utf8(line) else encoding, MARK) for line in lines)
    return split_lines((text, encoding) for text in texts)


def is_utf8(data: bytes) -> bool:
    """Whether all of `data` is valid UTF-8."""
    return data.decode(errors="ignore").encode() == data
