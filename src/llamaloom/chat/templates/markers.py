"""Finds the tokens that give a prompt its structure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from llamaloom.vocabulary import Vocabulary

_BRACKETED = re.compile(r"<\S+>|\[\S+\]")
_PUNCTUATION = re.compile(r"[^\w\s▁]")
# Gemma's vocabularies define these for web pages; they mean nothing to a conversation.
_HTML = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class Markers:
    """Every control token, and the user-defined tokens that are not just ordinary text."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self.ids = {
            text: token for text, token in vocabulary.control_tokens.items() if text.strip()
        }
        for text, token in vocabulary.user_tokens.items():
            tagged = _BRACKETED.fullmatch(text) and not _HTML.fullmatch(text)
            if tagged or (len(text) > 2 and _PUNCTUATION.search(text) and text in template):
                self.ids[text] = token
        # Some vocabularies have thousands, too many for the alternatives of one regex.
        lengths: dict[str, set[int]] = defaultdict(set)
        for text in self.ids:
            lengths[text[:2]].add(len(text))
        self._lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}
        self._starts = re.compile("|".join(map(re.escape, sorted(lengths)[::-1])) or "(?!)")
        guards = {_guard(text) for text in self.ids}
        self.guards = re.compile("|".join(sorted(guards)) or "(?!)")
        """Matches at least one character of every marker."""

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """The position and text of each marker in `text`, the longest where several start."""
        position = 0
        while start := self._starts.search(text, position):
            at = start.start()
            position = at + 1
            for size in (*self._lengths[start.group()], 1):
                if (candidate := text[at : at + size]) in self.ids:
                    yield at, candidate
                    position = at + len(candidate)
                    break

    def listed(self, text: str) -> list[str]:
        """The markers in `text`, in order."""
        return [marker for _, marker in self.find(text)]


def _guard(marker: str) -> str:
    if mark := _PUNCTUATION.search(marker):
        return re.escape(mark.group())
    return f"{re.escape(marker[0])}(?={re.escape(marker[1:])})"
