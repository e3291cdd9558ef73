"""Separates a reply into reasoning, text and tool calls as it streams."""

from __future__ import annotations

import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import replace

from llamaloom.chat.parsing.reply_shape import ReplyShape
from llamaloom.chat.stream_reader import (
    CutOffError,
    MismatchError,
    Reader,
    Reading,
    Sink,
    read_json,
)
from llamaloom.chat.tools.definitions import NAME_CHARACTERS
from llamaloom.chat.tools.families import ID, CallSyntax
from llamaloom.events import Event, ReasoningEvent, TextEvent, ToolCall, ToolCallEvent

_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]*")
_SPACE = " \t\r\n"


class ReplyParser:
    """Parses one reply. Events only ever add to what came before, wherever the text is cut."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._reader = Reader()
        self._events: list[Event] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._announced = 0
        # White space beside a marker belongs to the marker, so it waits for what follows.
        self._held = ""
        self.incomplete = False
        """Whether the reply ended inside a tool call, which is then not among `tool_calls`."""
        self._reading = self._reply()

    @property
    def text(self) -> str:
        """The answer so far."""
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        """The reasoning so far."""
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that are complete."""
        return tuple(self._calls)

    def feed(self, text: str) -> list[Event]:
        """Take more of the reply and return what is now certain."""
        self._reader.text += text
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        """Mark the end of the reply and return what was held back."""
        self._reader.ended = True
        return self.feed("")

    def _reply(self) -> Reading[None]:
        yield from _read_reasoning(self._reader, self._shape, self._think)
        self._held = ""
        yield from self._answer()
        if self._held and not self._announced:
            self._emit_text(self._held)

    def _answer(self) -> Reading[None]:
        shape, reader = self._shape, self._reader
        triggers = shape.triggers if shape.choice != "none" else {}
        wrappers = shape.style.wrappers if shape.style else ()
        if shape.constrained or shape.family.only_at_start:
            space = "" if shape.constrained else (yield from reader.space())
            if trigger := (yield from reader.peek(list(triggers))):
                yield from self._calls_or_text(trigger)
            else:
                self._say(space)
            triggers = {}
        if shape.constrained:
            # Whatever follows is the grammar's, even where it looks like a marker.
            yield from reader.accept(shape.answer_open)
            wrappers = ()
        while marker := (yield from reader.until([*triggers, *wrappers], self._say)):
            if marker in triggers:
                yield from self._calls_or_text(marker)
            else:
                reader.take(len(marker))

    def _calls_or_text(self, trigger: str) -> Reading[None]:
        reader, announced = self._reader, self._announced
        reader.record = []
        try:
            yield from self._section(self._shape.triggers[trigger])
        except MismatchError as error:
            if self._announced > len(self._calls) or isinstance(error, CutOffError):
                self.incomplete = True
                reader.record = None
                yield from reader.until([], lambda _: None)
            elif self._announced == announced:
                # Only an unconstrained reply gets here, and none of it may be lost.
                reader.text = "".join(reader.record) + reader.text
                self._say(reader.take(len(trigger)))
        reader.record = None

    def _section(self, syntaxes: Sequence[CallSyntax]) -> Reading[None]:
        syntax = syntaxes[0]
        yield from self._expect(syntax.open)
        yield from self._call(syntaxes)
        following = ((syntax.separator or "") + syntax.before_name).split()[0]
        while syntax.separator is not None:
            yield from self._reader.space()
            if (yield from self._reader.peek([following])) is None:
                break
            yield from self._expect(syntax.separator)
            yield from self._call(syntaxes)
        yield from self._expect(syntax.close)

    def _call(self, syntaxes: Sequence[CallSyntax]) -> Reading[None]:
        reader, syntax = self._reader, syntaxes[0]
        yield from self._expect(syntax.before_name)
        name = yield from reader.span(NAME_CHARACTERS)
        if not (yield from reader.more()):
            raise CutOffError
        if name not in self._shape.tools:
            raise MismatchError
        if len(syntaxes) == 1:
            yield from self._expect(syntax.after_name)
        else:
            yield from reader.require(*(one.after_name for one in syntaxes))
        call = ToolCallEvent(self._announced, _new_id(), name, "")
        self._announced += 1
        self._held = ""
        self._events.append(call)
        parts: list[str] = []

        def add(text: str) -> None:
            parts.append(text)
            if self._events and isinstance(last := self._events[-1], ToolCallEvent):
                self._events[-1] = replace(last, arguments=last.arguments + text)
            elif text:
                self._events.append(replace(call, arguments=text))

        yield from syntax.notation.read(reader, self._shape.tools[name].shapes, add)
        try:
            arguments = read_json("".join(parts))
        except (ValueError, RecursionError):
            raise MismatchError from None
        if not isinstance(arguments, dict):
            raise MismatchError
        yield from self._expect(syntax.after_arguments)
        self._calls.append(ToolCall(call.id, name, arguments))

    def _expect(self, text: str) -> Reading[None]:
        first, *rest = text.split(ID)
        yield from self._reader.expect(first)
        for part in rest:
            yield from self._reader.span(_ALPHANUMERIC)
            yield from self._reader.expect(part)

    def _think(self, text: str) -> None:
        begun = self._reasoning or self._shape.continues
        if text := self._hold_space(text if begun else text.lstrip(_SPACE)):
            self._reasoning.append(text)
            self._events.append(ReasoningEvent(text))

    def _say(self, text: str) -> None:
        may_call = self._shape.tools and not self._shape.constrained
        if text := self._hold_space(text) if may_call else text:
            self._emit_text(text)

    def _emit_text(self, text: str) -> None:
        self._text.append(text)
        self._events.append(TextEvent(text))

    def _hold_space(self, text: str) -> str:
        text = self._held + text
        certain = text.rstrip(_SPACE)
        self._held = text[len(certain) :]
        return certain


class PreambleReader:
    """Implements `Preamble`, so that a stop string ends only the answer and never the reasoning."""

    def __init__(self, shape: ReplyShape) -> None:
        self._reader = Reader()
        self._reading = self._read(shape)

    def __call__(self, text: str) -> tuple[int, bool]:
        self._reader.text += text
        begun = next(self._reading, True) is True
        return len(self._reader.text), begun

    def _read(self, shape: ReplyShape) -> Reading[None]:
        yield from _read_reasoning(self._reader, shape, lambda _: None)
        yield from self._reader.accept(shape.answer_open)


def _read_reasoning(reader: Reader, shape: ReplyShape, sink: Sink) -> Reading[None]:
    style, thinking = shape.style, shape.start == "reasoning"
    if style and shape.start == "open":
        space = "" if shape.constrained else (yield from reader.space())
        thinking = bool((yield from reader.accept(style.open)))
        if not thinking:
            reader.text = space + reader.text
    if style and thinking:
        if (yield from reader.until([style.close], sink)):
            reader.take(len(style.close))
        if shape.skips_gap:
            yield from reader.accept("\n", "\n\n")


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
