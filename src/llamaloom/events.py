"""What a stream yields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TokenLogprob:
    """A token's raw log-probability, and the likeliest tokens at its position, best first."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class TextEvent:
    """More of the answer. `logprobs` covers the tokens since the last event, if asked for."""

    text: str
    logprobs: tuple[TokenLogprob, ...] = ()

    @property
    def partial(self) -> Any:
        """Under a schema, the answer up to here as plain data. It is parsed when asked for."""
        # It is no field, so that events with the same text stay equal.
        read = vars(self).get("_read")
        return read() if read else None


@dataclass(frozen=True)
class ReasoningEvent:
    """More of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCallEvent:
    """More of tool call number `index`. Joined, the `arguments` of its events are JSON."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ShiftEvent:
    """The context was full, so `tokens` tokens (`messages` whole messages) were dropped."""

    tokens: int
    messages: int = 0


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolResultEvent:
    """A conversation sends `content` back for `call`. `error` is what the tool raised."""

    call: ToolCall
    content: str
    error: Exception | None = None


Event = TextEvent | ReasoningEvent | ToolCallEvent | ShiftEvent
