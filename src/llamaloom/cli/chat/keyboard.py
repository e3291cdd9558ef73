"""Reads what the user types in `llamaloom chat`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent


def typed_lines(commands: Mapping[str, str], *, remember: bool) -> Iterator[str]:
    """Messages from a line editor, until Ctrl-D. A paste is one message however many lines."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session: PromptSession[str] = PromptSession(
        "> ",
        history=_history() if remember else InMemoryHistory(),
        completer=_Commands(commands),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=keys,
        prompt_continuation="  ",
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                print("Ctrl-D or /exit leaves the chat.")
        except EOFError:
            return


class _Commands(Completer):
    def __init__(self, commands: Mapping[str, str]) -> None:
        self._commands = commands

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        name, space, rest = document.text_before_cursor.partition(" ")
        if space and name in ("/save", "/load"):
            paths = PathCompleter(expanduser=True)
            yield from paths.get_completions(Document(rest), complete_event)
        elif not space and name.startswith("/"):
            for command, summary in self._commands.items():
                if command.startswith(name):
                    yield Completion(command, -len(name), display_meta=summary)


def _history() -> History:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    path = Path(state) / "llamaloom/chat-history"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        return FileHistory(path)
    return InMemoryHistory()
