"""Turns a conversation into a prompt, with the constraint and the parser for its reply."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from llamaloom.chat.images import LEFT_OUT, Album
from llamaloom.chat.message_dicts import MessageDict
from llamaloom.chat.messages import Message, parse_message, parse_messages
from llamaloom.chat.parsing.constraint import may_start_with_newline, reply_constraint
from llamaloom.chat.parsing.reasoning import ReasoningStyle
from llamaloom.chat.parsing.reply_parser import PreambleReader, ReplyParser
from llamaloom.chat.parsing.reply_shape import Choice, ReplyShape, Start
from llamaloom.chat.templates.detect import Dialect
from llamaloom.chat.templates.history import split_reasoning, uses_tools, with_schema
from llamaloom.chat.templates.prompt import render_prompt
from llamaloom.chat.templates.render import CHATML, THINK_SWITCHES
from llamaloom.chat.token_index import TokenIndex
from llamaloom.chat.tools.definitions import Tool, as_tools
from llamaloom.chat.tools.syntax import GENERIC
from llamaloom.engine.jobs.images import Chunk
from llamaloom.engine.sampling.constraint import Constraint
from llamaloom.errors import InputError
from llamaloom.grammar import Grammar
from llamaloom.grammar.builds import Preparing
from llamaloom.grammar.renewal import start_request
from llamaloom.grammar.request import schema_of
from llamaloom.host import checks
from llamaloom.host.callers import LOCAL, Caller
from llamaloom.host.checks import option
from llamaloom.host.images import ImageError, ImageFile
from llamaloom.host.lazy import cached_property
from llamaloom.native.projector import Place
from llamaloom.vocabulary import Vocabulary

_CUT = "TheReplyGoesOnFromHere"


class ImageTokens(NamedTuple):
    """An image's part of a prompt, and the chunks among those tokens, by their first id."""

    tokens: list[int]
    chunks: dict[int, Chunk]


_Images = Mapping[str, Callable[[Place], ImageTokens]]


class Sight(Protocol):
    """A model's way of reading images."""

    def available(self) -> bool:
        """Whether it reads any."""

    def read(self, image: ImageFile, salt: str) -> Callable[[Place], ImageTokens]:
        """What gives the image's part of a prompt that has that cache salt, by its place there."""


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    """A chat's keywords. `ChatFormat` checks those that have no check here."""

    system: str | None = None
    tools: Any = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    think: bool | None = option(None, checks.flag)
    reasoning_budget: int | None = None
    template_options: Mapping[str, Any] | None = None
    continue_final: bool = False
    show_schema: bool = option(False, checks.flag)


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation. In `text`, a message's markers look like the template's."""

    text: str
    tokens: list[int]
    chunks: dict[int, Chunk]
    dialect: Dialect
    start: Start
    last: Message


@dataclass(frozen=True)
class PreparedChat:
    """Everything that one reply needs. The constraint and the parser serve one generation."""

    tokens: list[int]
    constraint: Constraint | None
    special: bool
    """Whether the parser must be given the text of control tokens."""
    parser: ReplyParser
    preamble: PreambleReader
    chunks: dict[int, Chunk]


class ChatFormat:
    """A model's way of holding a conversation. Safe to share between threads.

    `template` is Jinja source; None means ChatML. `tool_template`, where a model has one, takes
    its place whenever tools are involved. Neither is looked at before the first chat.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str | None,
        *,
        tool_template: str | None = None,
        sight: Sight | None = None,
    ) -> None:
        self._sight = sight
        self._vocabulary = vocabulary
        self._template = template or CHATML
        self._tool_template = tool_template
        self._token_index = TokenIndex(vocabulary)

    @cached_property
    def _plain(self) -> Dialect:
        return Dialect(self._vocabulary, self._template)

    @cached_property
    def _with_tools(self) -> Dialect:
        source = self._tool_template
        return Dialect(self._vocabulary, source) if source else self._plain

    @property
    def reasons(self) -> bool:
        """Whether the model has markers for reasoning."""
        return self._plain.style is not None

    def prepare(
        self,
        messages: Any,
        config: ChatConfig,
        answer: Grammar | None = None,
        salt: str = "",
        caller: Caller = LOCAL,
    ) -> Preparing[PreparedChat]:
        """Prepare one reply. `answer` holds its text; a reply of tool calls has no such text.

        `messages` may be the `Prompt` that was made of them with the same arguments.
        """
        budget, parallel = config.reasoning_budget, config.parallel_tool_calls
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InputError(
                f"reasoning_budget must be a number of tokens, 0 or more, not {budget!r}."
            )
        offered = as_tools(config.tools, caller)
        choice, named = _choose(config.tool_choice, offered)
        config = replace(config, tools=offered.values())
        prompt = messages
        if not isinstance(prompt, Prompt):
            prompt = self.prompt(messages, config, schema_of(answer), salt, caller)
        dialect, start = prompt.dialect, prompt.start
        state = None if answer is None else start_request(answer, self._vocabulary)
        reasons = dialect.style is not None and start in ("open", "reasoning")
        family = dialect.family if offered else GENERIC
        if parallel is None:
            # A model that never learned the form goes on calling for as long as it may.
            parallel = family.learned
        shape = ReplyShape(
            style=dialect.style,
            frame=dialect.frame,
            start=start,
            family=family,
            tools={named: offered[named]} if named else offered,
            choice=choice,
            parallel=bool(parallel) and not named,
            constrained=state is not None,
            after_results=prompt.last.role == "tool",
            continues=bool(config.continue_final and prompt.last.content),
            skips_gap=not (reasons and state and may_start_with_newline(state, self._token_index)),
        )
        special = bool(self._token_index.controls_in("\0".join(shape.markers)))
        # Not every template has a switch, and not every model heeds it.
        budget = 0 if config.think is False else budget
        constraint = yield from reply_constraint(
            shape, state, budget, self._token_index, special=special
        )
        parser, preamble = ReplyParser(shape), PreambleReader(shape)
        return PreparedChat(prompt.tokens, constraint, special, parser, preamble, prompt.chunks)

    def continued(self, begun: Mapping[str, Any], text: str, reasoning: str) -> MessageDict:
        """The message `begun`, extended by a reply that was made under `continue_final`."""
        message = parse_message(begun, "messages[-1]")
        if style := self._plain.style:
            message = split_reasoning(message, style)
            if (content := message.content.lstrip()).startswith(style.open):
                message = replace(message, content="", reasoning=content[len(style.open) :])
        if reasoning:
            message = replace(message, reasoning=(message.reasoning or "") + reasoning)
        return replace(message, content=message.content + text).as_dict()

    def prompt(
        self,
        messages: Any,
        config: ChatConfig,
        schema: str | None = None,
        salt: str = "",
        caller: Caller = LOCAL,
    ) -> Prompt:
        """The prompt alone, which needs no grammar. `schema` is that of the answer."""
        tools, sight = as_tools(config.tools, caller), self._sight
        album = Album(sight.available if sight else lambda: False)
        history = parse_messages(messages, config.system, album)
        history, images = _laid_out(album, history, sight, salt) if sight else (history, {})
        last, continue_final = history[-1], config.continue_final
        if schema and config.show_schema:
            history = with_schema(history, schema)
        options = _variables(config.template_options, config.think)
        chunks: dict[int, Chunk] = {}
        dialect = self._with_tools if tools or uses_tools(history) else self._plain
        style = dialect.style
        if style:
            history = [split_reasoning(message, style) for message in history]
        thought = None
        if continue_final:
            history, thought, continue_final = _started(history, style)

        def render(content: Sequence[Any]) -> str:
            messages, definitions, variables, begun = content
            if continue_final:
                return _render_open_ended(dialect, messages, definitions, variables, caller)
            text = render_prompt(dialect, messages, definitions, variables, caller)
            if style is None or begun is None:
                return text
            if text.rstrip().endswith(style.open):
                return text.rstrip() + str(begun) if begun else text
            return f"{text}{style.open}{begun}"

        def insert(word: str, place: Place) -> list[int]:
            found = images[word](place)
            chunks.update(found.chunks)
            return found.tokens

        definitions = [tool.definition() for tool in tools.values() if tool.listed]
        content = [history, definitions, options, thought]
        inserts = {word: partial(insert, word) for word in images}
        try:
            text, tokens = dialect.tokenizer.encode(content, render, salt, inserts)
        except RecursionError:
            raise InputError("The messages or template_options are nested too deeply.") from None
        start: Start = "reasoning" if thought is not None else _start(text.rstrip(), dialect)
        return Prompt(text, tokens, chunks, dialect, "continued" if continue_final else start, last)


def _variables(options: Mapping[str, Any] | None, think: bool | None) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise InputError(f"template_options must be a dict, not {type(options).__name__}.")
    switches = {} if think is None else dict.fromkeys(THINK_SWITCHES, think)
    return {**switches, **(options or {})}


def _laid_out(
    album: Album, history: list[Message], sight: Sight, salt: str
) -> tuple[list[Message], _Images]:
    """What gives each image's tokens. In tools' results, a note replaces one that is damaged."""
    images = {}
    for word, image in album.images.items():
        try:
            images[word] = sight.read(image, salt)
        except ImageError:
            if any(word in message.content and message.role != "tool" for message in history):
                raise
            history = [replace(m, content=m.content.replace(word, LEFT_OUT)) for m in history]
    return history, images


def _choose(tool_choice: Any, tools: Mapping[str, Tool]) -> tuple[Choice, str | None]:
    """The kind of choice, and the one tool that it names, if any."""
    if tool_choice is None or tool_choice == "auto":
        return "auto", None
    if tool_choice == "none":
        return "none", None
    if not tools:
        raise InputError(f"tool_choice is {tool_choice!r}, but no tools were given.")
    if tool_choice == "required":
        return "required", None
    name = tool_choice
    if isinstance(tool_choice, Mapping):
        function = tool_choice.get("function") or tool_choice.get("custom") or tool_choice
        name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in tools:
        raise InputError(
            f"tool_choice is {tool_choice!r}. Use 'auto', 'none', 'required' or the name of a"
            f" tool: {', '.join(tools)}."
        )
    return "required", name


def _started(
    history: list[Message], style: ReasoningStyle | None
) -> tuple[list[Message], str | None, bool]:
    """The history to render, reasoning that was left open, and whether an answer was begun."""
    *before, last = history
    if last.role != "assistant" or last.tool_calls or not before:
        raise InputError(
            "continue_final needs a conversation that ends in an assistant message"
            " without tool calls."
        )
    content = last.content.lstrip()
    if style and content.startswith(style.open):
        return before, content[len(style.open) :], False
    if last.content or last.reasoning is not None:
        return history, None, True
    return before, None, False


def _render_open_ended(
    dialect: Dialect,
    messages: list[Message],
    tools: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any],
    caller: Caller,
) -> str:
    marked = [*messages[:-1], replace(messages[-1], content=messages[-1].content + _CUT)]
    text = render_prompt(dialect, marked, tools, options, caller, add_generation_prompt=False)
    if _CUT not in text:
        raise InputError("This chat template leaves out the last message, so it cannot go on.")
    return text[: text.rindex(_CUT)]


def _start(prompt: str, dialect: Dialect) -> Start:
    if (style := dialect.style) is None:
        return "answer"
    if prompt.endswith(style.open):
        return "reasoning"
    # Where the answer has a header, reasoning closes just as the user's turn does.
    return "answer" if prompt.endswith(style.close) and not dialect.frame.open else "open"
