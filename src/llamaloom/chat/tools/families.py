"""How each family of models writes a tool call. A new family is one more entry in `FAMILIES`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from llamaloom.chat.tools.arguments import Notation
from llamaloom.chat.tools.arguments.gemma import GemmaObject
from llamaloom.chat.tools.arguments.json_object import JsonObject
from llamaloom.chat.tools.arguments.tagged import Tagged

ID = "{id}"
"""Stands for letters and digits with which the model numbers its call."""

_JSON = JsonObject()


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `open`, then one or more calls joined by `separator`, then `close`.

    A call is `before_name`, the name, `after_name`, the arguments, `after_arguments`.
    """

    trigger: str
    """The start of `open + before_name` that shows a call has begun."""
    before_name: str
    after_name: str
    after_arguments: str = ""
    notation: Notation = _JSON
    open: str = ""
    separator: str | None = ""
    """None where a reply holds one call at most."""
    close: str = ""


@dataclass(frozen=True)
class Family:
    """The ways in which a family writes calls. All of them are accepted."""

    name: str
    syntaxes: tuple[CallSyntax, ...]
    only_at_start: bool = False
    """Whether the trigger is ordinary text anywhere but at the start of the answer."""
    short_ids: bool = False
    """Whether the template demands ids of nine letters and digits."""
    prints_python: bool = False
    """Whether the template would show lists and objects in Python's notation."""

    @property
    def parallel(self) -> bool:
        """Whether a reply can hold several calls."""
        return self.syntaxes[0].separator is not None


def _json_list(opening: str, closing: str, after_arguments: str = "}") -> CallSyntax:
    return CallSyntax(
        opening,
        '{"name": "',
        '", "arguments": ',
        after_arguments,
        open=f"{opening}[",
        separator=", ",
        close=f"]{closing}",
    )


def _xml(tag: str, pad: str) -> CallSyntax:
    return CallSyntax(
        f"<{tag}>",
        f"<{tag}>\n<function=",
        ">\n",
        f"</function>\n</{tag}>",
        Tagged("<parameter=", f">{pad}", f"{pad}</parameter>\n"),
        separator="\n",
    )


def _glm(pad: str) -> CallSyntax:
    notation = Tagged("<arg_key>", f"</arg_key>{pad}<arg_value>", f"</arg_value>{pad}")
    return CallSyntax("<tool_call>", "<tool_call>", pad, "</tool_call>", notation, separator=pad)


def _harmony(before_name: str, after_name: str) -> CallSyntax:
    return CallSyntax(before_name, before_name, f"{after_name}<|message|>", separator=None)


_HERMES = CallSyntax(
    "<tool_call>", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", separator="\n"
)
_LLAMA = CallSyntax('{"name": "', '{"name": "', '", "parameters": ', "}", separator=None)
_MISTRAL = CallSyntax("[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]")
_WITH_ID = f', "id": "{ID}"}}'

GENERIC = Family("generic", (_HERMES,))
"""For templates that cannot show tools, or show them in a syntax that is not listed here."""

FAMILIES = (
    Family("hermes", (_HERMES,)),
    Family("qwen-xml", (_xml("tool_call", "\n"),)),
    Family("seed", (_xml("seed:tool_call", ""),), prints_python=True),
    Family(
        "llama-3",
        (_LLAMA, replace(_LLAMA, trigger='<|python_tag|>{"name": "', open="<|python_tag|>")),
        only_at_start=True,
    ),
    Family("mistral", (_MISTRAL,), short_ids=True),
    Family("mistral-3.2", (replace(_MISTRAL, after_name=f"[CALL_ID]{ID}[ARGS]"),), short_ids=True),
    Family("mistral-nemo", (_json_list("[TOOL_CALLS]", "", _WITH_ID),), short_ids=True),
    Family(
        "gemma-4",
        (CallSyntax("<|tool_call>", "<|tool_call>call:", "", "<tool_call|>", GemmaObject()),),
    ),
    Family(
        "gpt-oss",
        (
            _harmony("<|channel|>commentary to=functions.", " <|constrain|>json"),
            _harmony("<|channel|>commentary to=functions.", " json"),
            _harmony("<|channel|>commentary to=functions.", ""),
            _harmony("<|channel|>analysis to=functions.", " <|constrain|>json"),
            _harmony(" to=functions.", "<|channel|>commentary json"),
            _harmony(" to=functions.", "<|channel|>commentary <|constrain|>json"),
            _harmony(" to=functions.", "<|channel|>commentary <|constrain|> json"),
        ),
    ),
    Family("glm-4.6", (_glm("\n"),)),
    Family("glm-4.7", (_glm(""),)),
    Family("nemotron", (_json_list("<TOOLCALL>", "</TOOLCALL>"),)),
    Family(
        "minimax-m2",
        (
            CallSyntax(
                "<minimax:tool_call>",
                '<invoke name="',
                '">\n',
                "</invoke>",
                Tagged('<parameter name="', '">', "</parameter>\n"),
                open="<minimax:tool_call>\n",
                separator="\n",
                close="\n</minimax:tool_call>",
            ),
        ),
    ),
)
"""A model belongs to the first family that can read a call rendered by its template."""
