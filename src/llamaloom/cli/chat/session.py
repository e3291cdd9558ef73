"""What `llamaloom chat` does with a line: a message to answer, or a command."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamaloom.api.drivers.streams import Stream
from llamaloom.api.llm.llm import LLM
from llamaloom.api.results import Result
from llamaloom.cli.chat.display import Display
from llamaloom.errors import InputError, StateError
from llamaloom.host.images import ImageFile, read_image
from llamaloom.native.projector import FIRST

COMMANDS = {
    "/help": "Show this list.",
    "/clear": "Forget everything but the system message.",
    "/retry": "Answer the last message again, differently.",
    "/image": "/image FILE shows the model an image with your next message.",
    "/system": "Show the system message. /system TEXT sets it and /system - removes it.",
    "/save": "/save FILE writes the chat; /save --state FILE adds the model's state.",
    "/load": "/load FILE goes on with a saved chat.",
    "/exit": "Leave, as Ctrl-D does.",
}
_KEYS = "Alt-Enter starts a new line. Ctrl-C stops an answer. Up recalls a message."
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)
_RETRY_TEMPERATURE = 0.8


class Session:
    """One conversation and the display that shows it."""

    def __init__(
        self, llm: LLM, display: Display, system: str | None, keywords: Mapping[str, Any]
    ) -> None:
        self._talk = llm.conversation(system=system, **keywords)
        self._context_size = llm.context_size
        self._display = display
        self._temperature = keywords.get("temperature")
        self._vision = llm._requests.runtime.vision
        self._images: list[ImageFile] = []

    def handle(self, line: str) -> bool:
        """Act on one line. False if the chat is over."""
        match = _COMMAND.fullmatch(line.rstrip())
        if match is None:
            if line.strip():
                images, self._images = self._images, []
                self._show(self._talk.stream([*images, line] if images else line))
            return True
        name, argument = match[1], match[2] or ""
        if name in ("/exit", "/quit", "/bye"):
            return False
        if name not in COMMANDS:
            raise InputError(
                f"{name} is not a command; /help lists them. To send it, put a space in front."
            )
        getattr(self, f"_{name[1:]}")(argument)
        return True

    def _show(self, stream: Stream[Any, Result]) -> None:
        with stream:
            self._display.answer(stream)
        self._display.summary(stream.result, self._context_size)

    def _help(self, _: str) -> None:
        lines = [f"{name:<9}{summary}" for name, summary in COMMANDS.items()]
        self._display.note("\n".join([*lines, _KEYS]))

    def _clear(self, _: str) -> None:
        self._talk.messages = [one for one in self._talk.messages if one["role"] == "system"]
        self._talk.dropped, self._images = [], []
        self._display.note("The chat is cleared.")

    def _image(self, argument: str) -> None:
        path = _path(argument, "/image", "cat.png")
        # A terminal quotes or escapes the name of a file that is dropped on it.
        if not os.path.exists(path):
            with suppress(ValueError):
                (name,) = shlex.split(argument)
                path = _path(name, "/image", "cat.png")
        image = read_image(path, "")
        self._vision.require()
        count = len(self._vision.read(image, "")(FIRST).tokens)
        self._images.append(image)
        self._display.note(f"{path.name} ({count:,} tokens) goes with your next message.")

    def _retry(self, _: str) -> None:
        # The same settings would give the same answer.
        temperature = self._temperature or _RETRY_TEMPERATURE
        self._show(self._talk.stream_regenerate(temperature=temperature, seed=None))

    def _system(self, text: str) -> None:
        messages = self._talk.messages
        count = int(bool(messages) and messages[0]["role"] == "system")
        if not text:
            self._display.note(str(messages[0]["content"]) if count else "No system message.")
        elif text == "-":
            del messages[:count]
            self._display.note("The system message is removed.")
        else:
            messages[:count] = [{"role": "system", "content": text}]
            self._display.note("The system message is set.")

    def _save(self, argument: str) -> None:
        state = argument.split()[:1] == ["--state"]
        path = _path(argument.removeprefix("--state") if state else argument, "/save")
        if path.is_file():
            try:
                self._talk.fork().load(path, state=False)
            except StateError:
                raise InputError(f"{path} exists and is not a chat. Use another name.") from None
        self._talk.save(path, state=state)
        self._display.note(f"Saved {len(self._talk.messages)} messages to {path}.")

    def _load(self, argument: str) -> None:
        path = _path(argument, "/load")
        try:
            self._talk.load(path)
        except StateError:
            self._talk.load(path, state=False)
            self._display.note("The saved state cannot be used, so it will be computed again.")
        self._display.note(f"Loaded {len(self._talk.messages)} messages from {path}.")


def _path(text: str, command: str, example: str = "chat.json") -> Path:
    if not text.strip():
        raise InputError(f"{command} needs a file, as in: {command} {example}")
    return Path(os.path.expanduser(text.strip()))
