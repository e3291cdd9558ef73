"""Arguments as a JSON object."""

from __future__ import annotations

import re
from typing import Any

from llamaloom.chat.lark import Rules
from llamaloom.chat.reader import MismatchError, Reader, Reading, Sink

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class JsonObject:
    """`{"city": "Oslo"}`."""

    markers = ()

    def rule(self, schema: dict[str, Any], rules: Rules) -> str:
        """A Lark expression for arguments that fit `schema`."""
        return rules.json(schema)

    def read(self, reader: Reader, schema: dict[str, Any], sink: Sink) -> Reading[None]:
        """Pass the object on as it arrives, up to the brace that closes it."""
        yield from reader.space()
        if (yield from reader.peek(["{"])) is None:
            raise MismatchError
        depth, quoted, skip = 0, False, 0
        while (yield from reader.more()):
            marks, skip = _STRUCTURE.finditer(reader.text, skip), 0
            for mark in marks:
                if mark.group() == "\\":
                    skip = 1
                elif mark.group() == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += {"{": 1, "}": -1}.get(mark.group(), 0)
                if depth == 0:
                    sink(reader.take(mark.end()))
                    return
            sink(reader.take(len(reader.text)))
        raise MismatchError
