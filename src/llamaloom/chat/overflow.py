"""Decides what a conversation forgets when it no longer fits the context."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Awaitable, Callable

from llamaloom.chat.message_dicts import MessageDict

Count = Callable[[list[MessageDict]], int]
"""The number of tokens in the prompt for a list of messages."""

Strategy = Callable[
    [list[MessageDict], Count, int], list[MessageDict] | Awaitable[list[MessageDict]]
]
"""Takes the messages, a way to count them and a limit, and returns the messages to go on with."""


def is_instruction(message: MessageDict) -> bool:
    """Whether it is a system message, by either name."""
    return message["role"] in ("system", "developer")


def drop_oldest(messages: list[MessageDict], count: Count, limit: int) -> list[MessageDict]:
    """Drop the oldest turns until the rest fills half of the room that turns have.

    Whatever stays has to be computed again, so one large step costs far less than a small one
    at every turn. A turn runs from one user message to the next, which keeps calls with their
    results. System messages and the last user message always stay; if the last turn alone is over
    the limit, its oldest rounds of calls go too.
    """
    roles = [message["role"] for message in messages]
    starts = [index for index, role in enumerate(roles) if role == "user"]
    if not starts:
        return messages

    def since(start: int) -> list[MessageDict]:
        return [
            message
            for index, message in enumerate(messages)
            if index >= start or index == starts[-1] or is_instruction(message)
        ]

    least = count(since(starts[-1]))
    if least > limit:
        rounds = [at for at in range(starts[-1], len(roles)) if roles[at] == "assistant"]
        cuts = rounds or starts[-1:]
        least = count(since(cuts[-1]))
    else:
        cuts = starts
    target = (min(least, limit) + limit) // 2
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: count(since(cut)) <= target)
    return since(cuts[first])
