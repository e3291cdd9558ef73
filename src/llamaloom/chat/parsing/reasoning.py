"""How each family of models sets its reasoning apart from its answer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningStyle:
    """Reasoning stands between `open` and `close`, at the start of a reply."""

    open: str
    close: str
    answer_open: str = ""
    """What the model writes in front of its answer."""
    ignored: tuple[str, ...] = ()
    """Other markers around an answer that are no part of it."""

    @property
    def wrappers(self) -> tuple[str, ...]:
        """Everything to leave out of the answer."""
        return (self.answer_open, *self.ignored) if self.answer_open else self.ignored


HARMONY = ReasoningStyle(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer_open="<|channel|>final<|message|>",
    ignored=(
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|><|start|>assistant",
        "<|end|>",
    ),
)

STYLES = (
    HARMONY,
    ReasoningStyle("<|channel>thought", "<channel|>"),
    ReasoningStyle(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ReasoningStyle("<|think|>", "<|end|><|begin|>assistant", answer_open="<|content|>"),
    ReasoningStyle(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ignored=("[END FINAL RESPONSE]",)
    ),
    ReasoningStyle("[THINK]", "[/THINK]"),
    ReasoningStyle("<seed:think>", "</seed:think>"),
    ReasoningStyle("<mm:think>", "</mm:think>"),
    ReasoningStyle("<ifm|think>", "</ifm|think>"),
    ReasoningStyle("<think:opensource>", "</think:opensource>"),
    ReasoningStyle("<think>", "</think>"),
)
"""A model has the first style whose markers are in its template or, failing that, its tokens."""
