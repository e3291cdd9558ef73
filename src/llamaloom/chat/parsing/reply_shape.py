"""What a reply may consist of. The parser and the constraint both follow this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from llamaloom.chat.parsing.reasoning import ReasoningStyle
from llamaloom.chat.tools.definitions import Tool
from llamaloom.chat.tools.families import GENERIC, CallSyntax, Family
from llamaloom.host.lazy import cached_property

Start = Literal["open", "reasoning", "answer", "continued"]
"""Where a prompt leaves the model: free to reason, reasoning, past that, or in its answer."""

Choice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class ReplyShape:
    """Optional reasoning, then an answer or tool calls."""

    style: ReasoningStyle | None = None
    start: Start = "answer"
    family: Family = GENERIC
    tools: Mapping[str, Tool] = field(default_factory=dict)
    choice: Choice = "auto"
    parallel: bool = True
    constrained: bool = False
    """Whether a grammar holds the answer. Calls then come in its place, never after it."""
    after_results: bool = False
    """Whether the reply follows the results of calls."""
    skips_gap: bool = True
    """Whether up to two newlines after the reasoning are layout rather than answer."""
    continues: bool = False
    """Whether the reply goes on with a started message, so that its first spaces count."""

    @property
    def answer_open(self) -> str:
        """What the model has yet to write in front of its answer."""
        return self.style.answer_open if self.style and self.start != "continued" else ""

    @cached_property
    def triggers(self) -> dict[str, list[CallSyntax]]:
        """The texts that start a call, with the syntaxes that may go on from each."""
        found: dict[str, list[CallSyntax]] = {}
        if not self.tools or (self.family.only_at_start and self.start == "continued"):
            return found
        # A trigger that is plain JSON may also start an answer; more of the call settles it.
        in_full = self.family.only_at_start and (self.constrained or self.choice == "none")
        for syntax in self.family.syntaxes:
            start = syntax.open + syntax.before_name
            heads = [start + name + syntax.after_name.rstrip() for name in self.tools]
            for trigger in heads if in_full else [syntax.trigger]:
                found.setdefault(trigger, []).append(syntax)
        return found

    @property
    def markers(self) -> list[str]:
        """Every fixed text that the parser has to see."""
        texts = [self.style.open, self.style.close, *self.style.wrappers] if self.style else []
        for syntax in self.family.syntaxes if self.tools else ():
            texts += [syntax.open, syntax.before_name, syntax.after_name, syntax.after_arguments]
            texts += [syntax.close, *syntax.notation.markers]
        return texts
