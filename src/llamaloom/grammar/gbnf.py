"""GBNF to Lark.

GBNF has no lexer, while llguidance's is greedy: with its own converter, `word "s"` can never end
if `word` is `[a-z]+`. So a grammar without recursion becomes one terminal, and any other becomes
rules over single characters. Both match exactly what llama.cpp matches.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from llamaloom.errors import GrammarError
from llamaloom.grammar.lark import START
from llamaloom.grammar.limits import MAX_GROUP_DEPTH, MAX_MINIMUM, MAX_OPTIONAL

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*")
_SPACE_AND_LINES = re.compile(r"(?:\s|#[^\r\n]*)*")
_NAME = re.compile(r"[\w-]+")
_TOKEN = re.compile(r"<[^<>\s]+>|!<\[[0-9]+\]>")
_REPEAT = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
_CHARACTER = re.compile(
    r'\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|([nrt"\\\[\]-]))|([^\\])'
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
# Cannot occur in the Lark text, where all but letters and digits of a literal are escaped.
_RULE_MARK = "\0"


@dataclass
class _Rule:
    body: str = ""
    uses: set[str] = field(default_factory=set)
    has_tokens: bool = False


def gbnf_to_lark(text: str) -> str:
    """Translate a GBNF grammar. Raises `GrammarError` with the line of a mistake."""
    parser = _Parser(text)
    rules = _reachable(parser.rules())
    prefix = "R" if _is_regular(rules) else "r"
    lines = [f"{START}{parser.name('root')}"]
    lines += [f"{parser.name(name)}: {rule.body}" for name, rule in rules.items()]
    return "\n".join(lines).replace(_RULE_MARK, prefix)


def _reachable(rules: dict[str, _Rule]) -> dict[str, _Rule]:
    found: dict[str, _Rule] = {}
    waiting = ["root"]
    while waiting:
        name = waiting.pop()
        if name not in rules:
            raise GrammarError(f"The GBNF grammar needs a rule named {name!r}. Define it.")
        if name not in found:
            found[name] = rules[name]
            waiting += sorted(rules[name].uses)
    return found


def _is_regular(rules: dict[str, _Rule]) -> bool:
    try:
        TopologicalSorter({name: rule.uses for name, rule in rules.items()}).prepare()
    except CycleError:
        return False
    return not any(rule.has_tokens for rule in rules.values())


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._numbers: dict[str, int] = {}
        self._rule = _Rule()

    def name(self, name: str) -> str:
        """Number the rules, since Lark gives a meaning to the case of a name."""
        return f"{_RULE_MARK}{self._numbers.setdefault(name, len(self._numbers))}"

    def rules(self) -> dict[str, _Rule]:
        rules = {}
        self._match(_SPACE_AND_LINES)
        while self._position < len(self._text):
            name = self._match(_NAME) or self._fail("the name of a rule")
            self._match(_SPACE)
            self._expect("::=")
            rules[name[0]] = self._rule = _Rule()
            self._rule.body = self._alternatives(0)
            self._match(_SPACE_AND_LINES)
        return rules

    def _alternatives(self, depth: int) -> str:
        options = []
        while True:
            self._match(_SPACE_AND_LINES)
            options.append(self._sequence(depth))
            self._match(_SPACE_AND_LINES)
            if not self._take("|"):
                return " | ".join(options)

    def _sequence(self, depth: int) -> str:
        space = _SPACE_AND_LINES if depth else _SPACE
        items, repeats = [], 0
        while item := self._item(depth):
            self._match(space)
            levels = depth
            while repeat := self._match(_REPEAT):
                levels = self._deeper(levels)
                repeats += 1
                if repeats > MAX_OPTIONAL:
                    self._fail(f"at most {MAX_OPTIONAL:,} repetitions in a sequence")
                item = self._repeat(
                    f"({item})" if " " in item or levels > depth + 1 else item, repeat
                )
                self._match(space)
            items.append(item)
        return " ".join(items) or '""'

    def _repeat(self, item: str, repeat: re.Match[str]) -> str:
        if repeat[1] is None:
            return item + repeat[0]
        low = int(repeat[1])
        if low > MAX_MINIMUM:
            self._fail(f"at most {MAX_MINIMUM:,} required repetitions")
        if repeat[2] and repeat[3] is None:
            return f"{item}{{{low},}}"
        high = int(repeat[3] or low)
        if high < low:
            self._fail("a repetition whose upper bound is not below its lower bound")
        return f"{item}{{{low},{high}}}" if high else '""'

    def _item(self, depth: int) -> str | None:
        if self._take('"'):
            characters = []
            while not self._take('"'):
                characters.append(f"/{self._character()}/")
            return " ".join(characters) or '""'
        if self._take("["):
            return self._character_class()
        if self._take("("):
            inner = self._alternatives(self._deeper(depth))
            self._expect(")")
            return f"({inner})"
        if self._take("."):
            return "/(?s:.)/"
        if token := self._match(_TOKEN):
            self._rule.has_tokens = True
            return token[0].replace("!<[", "<[^")
        if name := self._match(_NAME):
            self._rule.uses.add(name[0])
            return self.name(name[0])
        return None

    def _character_class(self) -> str:
        members = "^" if self._take("^") else ""
        while not self._take("]"):
            members += self._character()
            if not self._text.startswith("-]", self._position) and self._take("-"):
                members += "-" + self._character()
        return {"": '""', "^": "/(?s:.)/"}.get(members, f"/[{members}]/")

    def _character(self) -> str:
        match = self._match(_CHARACTER) or self._fail("a character, an escape or a closing mark")
        if digits := match[1] or match[2] or match[3]:
            return rf"\x{{{int(digits, 16):x}}}"
        character = match[5] or _ESCAPES.get(match[4], match[4])
        plain = character.isascii() and character.isalnum()
        return character if plain else rf"\x{{{ord(character):x}}}"

    def _deeper(self, depth: int) -> int:
        if depth >= MAX_GROUP_DEPTH:
            self._fail(f"at most {MAX_GROUP_DEPTH} levels of groups and repetitions")
        return depth + 1

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._position):
            self._position = match.end()
        return match

    def _take(self, mark: str) -> bool:
        found = self._text.startswith(mark, self._position)
        self._position += len(mark) if found else 0
        return found

    def _expect(self, mark: str) -> None:
        if not self._take(mark):
            self._fail(repr(mark))

    def _fail(self, expected: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        rest = self._text[self._position : self._position + 20]
        place = f"before {rest!r}" if rest else "at its end"
        raise GrammarError(f"The GBNF grammar needs {expected} on line {line}, {place}.")
