"""Draws a model's text in the terminal while it arrives."""

from __future__ import annotations

import re
import time
from collections import Counter
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.text import Text

from llamaloom.cli.escapes import printable

_Lines = list[list[Segment]]

# The rules that are left out would drop text, as from `List<int>`, `C:\_a`, `&lt;` or `a[i](x)`.
_PARSER = MarkdownIt("zero").enable(
    [
        "backticks",
        "emphasis",
        "newline",
        "blockquote",
        "code",
        "fence",
        "heading",
        "hr",
        "list",
        "table",
    ]
)
_MARKUP = re.compile(r"[\s*`#>|:-]|(?<=\d)[.)](?!\S)")
_BEFORE_OPERATOR = re.compile(r"[\w)\]}/\\.]", re.ASCII)
_AFTER_OPERATOR = re.compile(r"[\w(\[{\\]", re.ASCII)
_MIN_PAUSE = 0.05
_PAUSE_PER_DRAWING_TIME = 10
"""Drawing takes a core from the engine, so it gets a tenth of the time at most."""


class StreamedText:
    """Markdown, or dimmed plain text. Only its unfinished end is ever drawn again."""

    def __init__(self, console: Console, *, dimmed: bool = False) -> None:
        self.dimmed = dimmed
        self._console = console
        self._pending = ""
        self._due = 0.0
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()

    def add(self, text: str) -> None:
        """Show more text."""
        self._pending += printable(text)
        if (began := time.monotonic()) >= self._due:
            self._draw()
            ended = time.monotonic()
            self._due = ended + max(_MIN_PAUSE, (ended - began) * _PAUSE_PER_DRAWING_TIME)

    def close(self) -> None:
        """Show the rest, and give the cursor back."""
        self._live.update("")
        self._live.stop()
        self._print(self._render(self._pending))

    def _draw(self) -> None:
        lines = self._pending.split("\n")
        final: _Lines = []
        if count := len(lines) - 1 if self.dimmed else _finished_lines(lines):
            final = self._render("\n".join(lines[:count])) + ([] if self.dimmed else [[]])
            self._pending = "\n".join(lines[count:])
        # The cursor cannot go back above the top of the screen, and an unfinished block may yet be
        # laid out anew. So only its end is shown until it is finished.
        rest = self._render(self._pending)[-max(1, self._console.height - 2) :]
        self._live.update(Segments(_joined(rest)[:-1]))
        self._print(final)
        self._live.refresh()

    def _render(self, source: str) -> _Lines:
        if self.dimmed:
            return self._lines(Text(source, style="dim"))
        result: _Lines = []
        for text, block in _blocks(source):
            lines = self._lines(block)
            if _is_lossy(text, block, lines):
                lines = self._lines(Text(text))
            if filled := [index for index, line in enumerate(lines) if line]:
                result += [[], *lines[filled[0] : filled[-1] + 1]]
        return result[1:]

    def _lines(self, shown: RenderableType) -> _Lines:
        return [_trimmed(line) for line in self._console.render_lines(shown, pad=False)]

    def _print(self, lines: _Lines) -> None:
        if lines:
            self._console.print(Segments(_joined(lines)), end="")


def _finished_lines(lines: list[str]) -> int:
    """The number of lines in front of the last block. The last line may yet change its kind."""
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    return starts[-1] if len(starts) > 1 else 0


def _blocks(source: str) -> list[tuple[str, Markdown]]:
    """Each block's text, and what draws it."""
    blocks: list[Markdown] = []
    starts = []
    for token in _PARSER.parse(source):
        if token.level == 0 and token.map:
            blocks.append(Markdown("", code_theme="ansi_dark", hyperlinks=False))
            starts.append(token.map[0])
        blocks[-1].parsed.append(token)
        _keep_literal(token.children or [])
    lines = source.split("\n")
    texts = ("\n".join(lines[start:end]) for start, end in pairwise([*starts, len(lines)]))
    return list(zip(texts, blocks, strict=True))


def _keep_literal(inline: list[Token]) -> None:
    """Undo the Markdown that a model does not mean: `12*12`, `2**8`, `__init__`."""
    opened = []
    for place, token in enumerate(inline):
        if token.type == "softbreak":
            # Models end a line where they want one, as in a poem or an address.
            token.type = "hardbreak"
        elif token.nesting == 1:
            opened.append(place)
        elif token.nesting == -1:
            start = opened.pop()
            before = inline[start - 1].content[-1:] if start else ""
            after = inline[place + 1].content[:1] if place + 1 < len(inline) else ""
            if (
                "_" in token.markup
                or _BEFORE_OPERATOR.match(before)
                or _AFTER_OPERATOR.match(after)
            ):
                for mark in (inline[start], token):
                    mark.type, mark.tag, mark.nesting, mark.content = "text", "", 0, mark.markup


def _is_lossy(text: str, block: Markdown, lines: _Lines) -> bool:
    """Whether `lines` lack anything but markup. rich renumbers lists and cuts a table's cells."""
    shown = "".join(segment.text for line in lines for segment in line)
    fences = (token.info.strip() for token in block.parsed if token.type == "fence")
    languages = "".join(info for info in fences if re.fullmatch(r"[A-Za-z][\w+#-]*", info))
    # A mark that has nothing after it, as in the answer "42." or "-", is the text itself.
    is_bare = all(
        token.type not in ("inline", "fence", "code_block", "hr") for token in block.parsed
    )
    return is_bare or bool(Counter(_MARKUP.sub("", text)) - Counter(shown + languages))


def _trimmed(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else line


def _joined(lines: _Lines) -> list[Segment]:
    return [segment for line in lines for segment in (*line, Segment.line())]
