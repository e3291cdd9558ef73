"""Tokenizes a rendered prompt so that only the template's own markers become structural tokens.

Content that holds a character of a marker, such as `<`, is rendered a second time with that
character hidden behind a stand-in. The markers left in that text can only be the template's.
This also covers a template that joins or edits content into a marker.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from llamaloom.chat.images import PLACEHOLDER
from llamaloom.chat.messages import Message
from llamaloom.chat.templates.markers import Markers
from llamaloom.chat.templates.token_cache import RecentPrompts
from llamaloom.engine.kv.media import has_media
from llamaloom.errors import InputError
from llamaloom.events import ToolCall
from llamaloom.native.projector import Place
from llamaloom.vocabulary import Vocabulary

# Rare ideographs: `repr`, `upper` and `trim` all leave them as they are.
_STAND_INS = range(0x20000, 0x2A6D0)
_RECORDS = (Message, ToolCall)

_Images = Mapping[str, Callable[[Place], list[int]]]


class PromptTokenizer:
    """Turns content and a way to render it into tokens."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        self._template = template
        self._markers = Markers(vocabulary, template)
        self._structural = frozenset(self._markers.ids.values())
        self._recent = RecentPrompts(vocabulary, self._markers)

    def encode(
        self,
        content: Any,
        render: Callable[[Any], str],
        salt: str = "",
        images: _Images | None = None,
    ) -> tuple[str, list[int]]:
        """The text and tokens of `render(content)`. Every string in `content` stays text.

        `images` gives the tokens for each placeholder, by its place in the prompt.
        """

        def trusted(text: str) -> tuple[str, list[int]]:
            tokens = _around(images, text, lambda part: self._recent.tokenize(part, salt))
            return text, self._with_one_bos(tokens)

        joined = "\0".join(_strings([content]))
        guards = set(self._markers.guards.findall(joined))
        if not guards:
            return trusted(render(content))
        stand_ins = dict(zip(sorted(guards), _unused(joined + self._template), strict=False))

        def hide(text: str) -> str:
            return self._markers.guards.sub(lambda guard: stand_ins[guard.group()], text)

        def reveal(text: str) -> str:
            for guard, stand_in in stand_ins.items():
                text = text.replace(stand_in, guard).replace(_escaped(stand_in), guard)
            return text

        hidden = render(_map_strings(content, hide))
        if next(self._markers.find(joined), None) is None:
            # Preferred, because a template may act on characters that were hidden.
            plain = render(content)
            if self._markers.listed(plain) == self._markers.listed(hidden):
                return trusted(plain)
        tokens = _around(images, hidden, lambda part: self._mixed(part, reveal))
        return reveal(hidden), self._with_one_bos(tokens)

    def _mixed(self, hidden: str, reveal: Callable[[str], str]) -> list[int]:
        tokens: list[int] = []
        position, before = 0, ""
        for at, marker in [*self._markers.find(hidden), (len(hidden), "")]:
            text = reveal(hidden[position:at])
            if before and text[:1].isspace() and self._swallows_space(before):
                text = text.lstrip(" \t\r\n\v\f")
            tokens += self._as_text(text)
            if marker:
                tokens.append(self._markers.ids[marker])
            position, before = at + len(marker), marker
        return tokens

    def _swallows_space(self, marker: str) -> bool:
        return len(self._vocabulary.tokenize(marker + " ", parse_special=True)) == 1

    def _as_text(self, text: str) -> list[int]:
        tokens = self._vocabulary.tokenize(text) if text else []
        if self._structural.isdisjoint(tokens):
            return tokens
        # The tokenizer always matches user-defined tokens, so it must not see one whole.
        cuts = [0]
        while found := next(self._markers.find(text[cuts[-1] :]), None):
            cuts.append(cuts[-1] + found[0] + 1)
        first, *rest = (text[a:b] for a, b in zip(cuts, [*cuts[1:], len(text)], strict=True))
        tokens = self._vocabulary.tokenize(first)
        for part in rest:
            tokens += self._continuation(part)
        if not self._structural.isdisjoint(tokens):
            raise InputError(
                "A message holds a marker that this vocabulary cannot write as ordinary text:"
                f" {self._markers.listed(text)[:1]}. Remove it."
            )
        return tokens

    def _continuation(self, text: str) -> list[int]:
        """Tokenize without the space that SentencePiece puts in front of a text."""
        anchor = self._vocabulary.tokenize("\n")
        tokens = self._vocabulary.tokenize("\n" + text)
        if tokens[: len(anchor)] == anchor:
            return tokens[len(anchor) :]
        return self._vocabulary.tokenize(text)

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        if bos is None:
            return tokens
        if bos in tokens[1:3] and tokens[0] != bos and self._vocabulary.adds_bos:
            at = tokens.index(bos)
            piece = self._vocabulary.piece
            if not has_media(tokens[:at]) and all(piece(t).isspace() for t in tokens[:at]):
                tokens = tokens[at:]
        while tokens[:2] == [bos, bos]:
            tokens = tokens[1:]
        return [bos, *tokens] if self._vocabulary.adds_bos and tokens[:1] != [bos] else tokens


def _around(images: _Images | None, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
    if not images:
        return tokenize(text)
    parts = PLACEHOLDER.split(text)
    if not images.keys() <= set(parts):
        raise InputError(
            "The chat template leaves out a message that has an image.",
            remedy="Put the image in a user's message.",
        )
    tokens: list[int] = []
    count = 0
    for part in filter(None, parts):
        tokens += images[part](Place(count, len(tokens))) if part in images else tokenize(part)
        count += part in images
    return tokens


def _escaped(stand_in: str) -> str:
    return json.dumps(stand_in)[1:-1]


def _unused(text: str) -> Iterator[str]:
    taken = set(text) | set(re.findall(r"\\ud8\w\w\\ud\w\w\w", text))
    for character in map(chr, _STAND_INS):
        if character not in taken and _escaped(character) not in taken:
            yield character
    raise InputError("The messages use every character from U+20000 to U+2A6CF. Leave some out.")


def _strings(values: Iterable[Any]) -> Iterator[str]:
    """Every string among `values`, at any depth."""
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, _RECORDS):
            yield from _strings(filter(None, vars(value).values()))
        elif isinstance(value, list | tuple):
            yield from _strings(value)
        elif isinstance(value, Mapping):
            yield from _strings(value.items())


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, _RECORDS):
        fields = {name: item and _map_strings(item, change) for name, item in vars(value).items()}
        return type(value)(**fields)
    if isinstance(value, Mapping):
        return {
            _map_strings(key, change): _map_strings(item, change) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_map_strings(item, change) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value
