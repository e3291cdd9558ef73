"""`llamaloom run`: answer one prompt."""

from __future__ import annotations

import json
import sys
from typing import Any

import click

from llamaloom.api.llm.llm import LLM
from llamaloom.api.results import Result
from llamaloom.cli import options as shared
from llamaloom.cli.escapes import printable
from llamaloom.cli.progress import progress_bars
from llamaloom.errors import InputError
from llamaloom.events import TextEvent


@click.command()
@click.argument("prompt", required=False)
@shared.model_option
@click.option("-s", "--system", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the prompt, with no chat template.")
@click.option("--stats", is_flag=True, help="Print token counts and speeds on stderr.")
@shared.sampling_options
@shared.engine_options
def command(
    prompt: str | None, source: str, system: str | None, raw: bool, stats: bool, **options: Any
) -> None:
    """Answer PROMPT, or what comes on stdin, and stream the answer to stdout."""
    if raw and system:
        raise InputError("--system needs a chat template, so it does not go with --raw.")
    text = _read_stdin() if prompt in (None, "-") else prompt
    if not text or not text.strip():
        raise InputError('There is no prompt. Pass one, as in: llamaloom run "Hello"')
    with progress_bars() as on_progress:
        llm = LLM(source, on_progress=on_progress, **shared.engine_keywords(options))
    keywords = shared.sampling_keywords(options)
    with llm:
        if raw:
            stream = llm.stream_complete(text, **keywords)
        else:
            stream = llm.stream_chat(text, system=system, **keywords)
        with stream:
            for event in stream:
                if isinstance(event, TextEvent):
                    _write(event.text)
    _write("\n")
    if stats:
        click.echo(_speeds(stream.result), err=True)


def _read_stdin() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"stdin is not UTF-8 text: byte {error.start:,} is {error.object[error.start]:#04x}. "
            "Convert it, as with iconv -f WINDOWS-1252 -t UTF-8."
        ) from None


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
