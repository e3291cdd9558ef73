"""Renders a Jinja chat template in a sandbox, with the extensions that transformers adds."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from llamaloom.chat.templates.sandbox import Sandbox, limits
from llamaloom.errors import Error, InputError, ModelError
from llamaloom.host.callers import LOCAL, Caller

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""Used for a model that has no template."""

THINK_SWITCHES = ("enable_thinking", "thinking")
"""The variables that turn reasoning on. Granite's and Kimi's templates read the second."""

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class _Generation(Extension):
    """`{% generation %}` marks the text to train on. For a prompt it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _refuse(message: object) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {message}")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_ENVIRONMENT = Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class Template:
    """A compiled chat template."""

    def __init__(self, source: str, *, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        self._variables = {"bos_token": bos_token, "eos_token": eos_token, "documents": None}
        # FireFunction's template has its own variables for the tools and the date.
        self._takes_functions = re.search(r"\btools\b", source) is None and "functions" in source
        try:
            self._compiled = _ENVIRONMENT.bounded(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(
                f"The chat template is not valid Jinja: {error}"
                f" (line {getattr(error, 'lineno', '?')}). Pass another as chat_template."
            ) from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        options: Mapping[str, Any] | None = None,
        caller: Caller = LOCAL,
    ) -> str:
        """The text of the prompt. `options` are further variables, such as `enable_thinking`."""
        options = options or {}
        for name in _OWN_VARIABLES:
            if name in options:
                raise InputError(
                    f"template_options cannot set {name!r}, which comes from the call."
                )
        if self._takes_functions:
            functions = _tojson([tool["function"] for tool in tools or ()], indent=2)
            options = {"functions": functions, "datetime": f"{datetime.now():%b %d %Y}", **options}
        try:
            return self._compiled.render(
                {**self._variables, **options},
                **limits([self.source, messages, tools, options], caller),
                messages=messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
            )
        except Error:
            raise
        except Exception as error:
            # A template is a program from the model's file, so it can raise anything.
            raise InputError(
                f"The chat template failed on these messages: {type(error).__name__}: {error}."
                " Change the messages, or pass another template as chat_template."
            ) from error
