"""What `llamaloom chat` shows: answers on stdout, and everything else on stderr."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

import click
from rich.console import Console

from llamaloom.api.results import Result
from llamaloom.cli.chat.markdown import StreamedText
from llamaloom.cli.escapes import printable
from llamaloom.events import ReasoningEvent, ShiftEvent, TextEvent


class Display:
    """Draws Markdown in a terminal, and writes the answer's plain text anywhere else."""

    def __init__(self) -> None:
        # Left to itself, rich would still send bold and dim under NO_COLOR.
        plain: dict[str, Any] = {"color_system": None} if os.environ.get("NO_COLOR") else {}
        self._out = Console(**plain)
        self._err = Console(stderr=True, markup=False, highlight=False, emoji=False, **plain)
        self._draws = sys.stdout.isatty() and not self._out.is_dumb_terminal

    def answer(self, events: Iterable[object]) -> None:
        """Show a reply as it arrives."""
        view: StreamedText | None = None
        try:
            for event in events:
                if isinstance(event, ShiftEvent):
                    self.note(f"The context is full: {event.messages} old messages were dropped.")
                elif self._draws and isinstance(event, TextEvent | ReasoningEvent):
                    view = self._view(view, dimmed=isinstance(event, ReasoningEvent))
                    view.add(event.text)
                elif isinstance(event, TextEvent):
                    click.echo(printable(event.text), nl=False)
        finally:
            if view:
                view.close()
            elif not self._draws:
                click.echo()

    def summary(self, result: Result, context_size: int) -> None:
        """Show the speed of an answer, and how full it leaves the context."""
        usage, seconds = result.usage, result.seconds - result.first_token_seconds
        parts = [f"{usage.completion_tokens:,} tokens"]
        if usage.completion_tokens > 1 and seconds > 0:
            parts.append(f"{(usage.completion_tokens - 1) / seconds:.1f} tokens/s")
        parts.append(f"first in {result.first_token_seconds:.2f} s")
        used = usage.prompt_tokens + usage.completion_tokens
        parts.append(f"context {used:,}/{context_size:,} ({used / context_size:.0%})")
        self.note(" · ".join([*parts, "cut off"] if result.finish_reason == "length" else parts))

    def note(self, text: str) -> None:
        """Say something that does not come from the model."""
        self._say(text, "dim")

    def error(self, text: str) -> None:
        """Say what went wrong."""
        self._say(f"Error: {text}", "red")

    def _say(self, text: str, style: str) -> None:
        self._err.print(printable(text), style=style, soft_wrap=not self._draws)
        if self._draws:
            self._err.print()

    def _view(self, view: StreamedText | None, *, dimmed: bool) -> StreamedText:
        if view and view.dimmed == dimmed:
            return view
        if view:
            view.close()
            self._out.print()
        if dimmed and self._out.color_system is None:
            self._out.print("Reasoning:")
        elif view and self._out.color_system is None:
            self._out.print("Answer:")
        return StreamedText(self._out, dimmed=dimmed)
