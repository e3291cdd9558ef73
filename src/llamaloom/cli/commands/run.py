"""`llamaloom run`: answer one prompt."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from llamaloom.api.llm.llm import LLM
from llamaloom.api.results import Result
from llamaloom.cli import options as shared
from llamaloom.cli import piped
from llamaloom.cli.constraints import constraint_keywords, constraint_options
from llamaloom.cli.escapes import printable
from llamaloom.cli.notes import Notes
from llamaloom.cli.progress import progress_bars
from llamaloom.errors import InputError
from llamaloom.events import ReasoningEvent, TextEvent
from llamaloom.host.images import read_image
from llamaloom.models.recommendations import default_sampling
from llamaloom.models.sources import parse_hub


@click.command(context_settings={"allow_extra_args": True})
@click.argument("prompt", required=False)
@shared.model_option
@click.option("-s", "--system", help="A system message.")
@click.option(
    "--image",
    "images",
    metavar="FILE",
    multiple=True,
    help="An image to show the model before the prompt. Repeatable.",
)
@click.option(
    "--stdin/--no-stdin",
    default=None,
    help="Wait for stdin even if it is a socket or a terminal, or never read it.",
)
@shared.encoding_option
@constraint_options
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@click.option("--stats", is_flag=True, help="Print token counts and speeds on stderr.")
@shared.sampling_options
@shared.engine_options
def command(prompt: str | None, source: str, system: str | None, **options: Any) -> None:
    """Answer PROMPT, and stream the answer to stdout.

    Text that is piped in is put before PROMPT, or is the whole prompt.
    """
    _check_arguments(prompt or "", click.get_current_context())
    if options["raw"] and (system or options["images"]):
        name = "--system" if system else "--image"
        raise InputError(f"{name} needs a chat template, so it does not go with --raw.")
    images = [read_image(Path(name), name) for name in options["images"]]
    keywords = shared.sampling_keywords(options) | constraint_keywords(options)
    text, has_more = _question(prompt, options["stdin"], options["encoding"])
    with progress_bars() as on_progress:
        llm = LLM(source, on_progress=on_progress, **shared.engine_keywords(options))
        if images:
            llm._requests.runtime.vision.require()
    if not keywords.keys() & {"schema", "choices", "regex"}:
        keywords = default_sampling(llm.model.info.metadata) | keywords
    with llm:
        # It is read after the load, which so overlaps the work of the program that writes it.
        before = has_more and piped.piped_text(options["encoding"], needed=bool(options["stdin"]))
        if before and before.strip():
            text = f"{before.rstrip()}\n\n{text}"
        if options["raw"]:
            stream = llm.stream_complete(text, **keywords)
        else:
            stream = llm.stream_chat([*images, text] if images else text, system=system, **keywords)
        with stream:
            _show(stream)
    if stream.result.finish_reason == "length":
        Notes()(_cut_off(stream.result, keywords.get("max_tokens")))
    if options["stats"]:
        click.echo(_speeds(stream.result), err=True)


def _check_arguments(prompt: str, context: click.Context) -> None:
    """Other tools take the model as their first argument."""
    unnamed = context.get_parameter_source("source") is not ParameterSource.COMMANDLINE
    if unnamed and (parse_hub(prompt) or re.fullmatch(r"\S+\.gguf", prompt, re.IGNORECASE)):
        hint = f'{prompt} looks like a model. To use it: llamaloom run -m {prompt} "Your question"'
        # "TCP/IP" and "3/4" have the same form, and are prompts.
        if context.args or re.search(r"[A-Za-z][-.:\d]", prompt):
            raise InputError(hint)
        Notes()(hint)
    if context.args:
        context.fail(f"Got an extra argument, {context.args[0]!r}. Put the prompt in quotes.")


def _question(prompt: str | None, stdin: bool | None, encoding: str | None) -> tuple[str, bool]:
    """The question, and whether stdin may yet bring text to go before it."""
    reads = sys.stdin is not None and (piped.is_redirected() if stdin is None else stdin)
    if prompt and prompt.strip() and prompt != "-":
        return prompt, reads and (stdin or not piped.is_partly_read())
    text = piped.piped_text(encoding, needed=prompt in (None, "-") or bool(stdin)) if reads else ""
    if not text.strip():
        raise InputError('There is no prompt. Pass one, as in: llamaloom run "Hello"')
    return text, False


def _show(events: Iterable[object]) -> None:
    """Write the answer to stdout, and the reasoning to stderr if a person is watching it."""
    dim = not os.environ.get("NO_COLOR")
    is_reasoning = False
    for event in events:
        if isinstance(event, ReasoningEvent) and sys.stderr.isatty():
            text = printable(event.text)
            click.echo(click.style(text, dim=True) if dim else text, err=True, nl=False)
            is_reasoning = True
        elif isinstance(event, TextEvent):
            if is_reasoning:
                click.echo("\n", err=True)
            is_reasoning = False
            _write(event.text)
    if is_reasoning:
        click.echo(err=True)
    _write("\n")


def _cut_off(result: Result, max_tokens: int | None) -> str:
    tokens = result.usage.completion_tokens
    limit = "--max-tokens" if tokens == max_tokens else "--context-size"
    if result.reasoning and not result.text.strip():
        return (
            f"The model was still reasoning after {tokens:,} tokens. Raise {limit} for an answer."
        )
    return f"The answer was cut off after {tokens:,} tokens. Raise {limit} for the rest."


def _write(text: str) -> None:
    if sys.stdout.isatty():
        text = printable(text)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def _speeds(result: Result) -> str:
    usage, first = result.usage, max(result.first_token_seconds, 1e-9)
    rate = max(0, usage.completion_tokens - 1) / max(result.seconds - first, 1e-9)
    return (
        f"prompt: {usage.prompt_tokens:,} tokens, {usage.prompt_tokens / first:,.1f} tokens/s; "
        f"first token after {first:.2f} s\n"
        f"output: {usage.completion_tokens:,} tokens, {rate:,.1f} tokens/s; "
        f"{result.drafts.accepted:,} of {result.drafts.proposed:,} drafted tokens accepted; "
        f"seed {result.seed}"
    )
