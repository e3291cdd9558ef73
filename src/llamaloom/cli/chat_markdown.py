"""Draws a model's text in the terminal while it arrives."""

from __future__ import annotations

import time

from markdown_it import MarkdownIt
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.text import Text

from llamaloom.cli.escapes import printable

_Lines = list[list[Segment]]

# With HTML on, rich would silently leave out text such as `List<int>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_MIN_PAUSE = 0.05
_PAUSE_PER_DRAWING_TIME = 10
"""Drawing takes a core from the engine, so it gets a tenth of the time at most."""


class StreamedText:
    """Markdown, or dimmed plain text. Only its unfinished end is ever drawn again."""

    def __init__(self, console: Console, *, dimmed: bool = False) -> None:
        self.dimmed = dimmed
        self._console = console
        self._pending = ""
        self._scrolled = 0
        """How many lines of `_pending` have gone up the screen for good."""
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
        self._print(self._render(self._pending)[self._scrolled :])

    def _draw(self) -> None:
        lines = self._pending.split("\n")
        final: _Lines = []
        if count := len(lines) - 1 if self.dimmed else _finished_lines(lines):
            final = self._render("\n".join(lines[:count]))[self._scrolled :]
            final += [] if self.dimmed else [[]]
            self._pending, self._scrolled = "\n".join(lines[count:]), 0
        rest = self._render(self._pending)[self._scrolled :]
        # The cursor cannot go back above the top of the screen.
        extra = max(0, len(rest) - max(1, self._console.height - 2))
        self._scrolled += extra
        self._live.update(Segments(_joined(rest[extra:])[:-1]))
        self._print(final + rest[:extra])
        self._live.refresh()

    def _render(self, source: str) -> _Lines:
        if self.dimmed:
            return self._lines(Text(source, style="dim"))
        result: _Lines = []
        for block in _blocks(source):
            lines = self._lines(block)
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


def _blocks(source: str) -> list[Markdown]:
    blocks: list[Markdown] = []
    for token in _PARSER.parse(source):
        if token.level == 0 and token.nesting >= 0:
            blocks.append(Markdown("", code_theme="ansi_dark", hyperlinks=False))
        blocks[-1].parsed.append(token)
        for child in token.children or ():
            # Models end a line where they want one, as in a poem or an address.
            child.type = "hardbreak" if child.type == "softbreak" else child.type
    return blocks


def _trimmed(line: list[Segment]) -> list[Segment]:
    # Markdown can spell a control character as an entity, so the result is checked again.
    line = [Segment(printable(segment.text), segment.style) for segment in line]
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else line


def _joined(lines: _Lines) -> list[Segment]:
    return [segment for line in lines for segment in (*line, Segment.line())]
