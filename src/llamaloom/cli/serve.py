"""`llamaloom serve`: a server for OpenAI's and Anthropic's clients."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import llamaloom as ll
from llamaloom.cli import options as shared
from llamaloom.cli.progress import progress_bars

_LIMITS = {
    "max_queue": (click.IntRange(0, 10_000), "Requests that may wait before others get a 429."),
    "max_body_bytes": (click.IntRange(min=1), "The largest request."),
    "max_schema_bytes": (click.IntRange(min=1), "The largest schema, tool or grammar."),
    "max_n": (click.IntRange(min=1), "The most choices for one prompt."),
    "max_inputs": (click.IntRange(min=1), "The most messages, prompts or texts in one request."),
    "max_stored_bytes": (click.IntRange(min=0), "The memory for stored responses."),
    "stall_seconds": (click.FloatRange(min=0.001), "Drop a client that stalls for this long."),
}


def _limit_options(command: Any) -> Any:
    for name, (kind, text) in reversed(_LIMITS.items()):
        command = click.option(f"--{name.replace('_', '-')}", type=kind, help=text)(command)
    return command


@click.command()
@shared.model_option
@click.option("--embedding-model", metavar="SOURCE", help="A model for /v1/embeddings.")
@click.option("--rerank-model", metavar="SOURCE", help="A model for /v1/rerank.")
@click.option("--model-name", help="The generator's id in answers and in /v1/models.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes a free one.",
)
@click.option(
    "--api-key", envvar="LLAMALOOM_API_KEY", show_envvar=True, help="A key that clients must send."
)
@click.option(
    "--cors-origin", multiple=True, help="Let web pages from this origin call it. Repeatable."
)
@click.option(
    "--chat-template",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    help="A Jinja file to use in place of the model's template.",
)
@click.option(
    "--shutdown-seconds",
    type=click.FloatRange(0, 86_400),
    default=25,
    show_default=True,
    help="How long running requests may go on after SIGTERM or Ctrl-C.",
)
@click.option(
    "--cache-bytes", type=click.IntRange(min=0), help="The most host memory for cached prefixes."
)
@click.option("--access-log", is_flag=True, help="Log each request on stderr.")
@_limit_options
@shared.engine_options
def command(**options: Any) -> None:
    """Start a server for OpenAI's and Anthropic's clients.

    With --embedding-model or --rerank-model and no model, it loads no generator.
    """
    # Without the extra, this raises with the install command.
    from llamaloom.server import Limits, create_app, runner

    source, embedding, rerank = (options[k] for k in ("source", "embedding_model", "rerank_model"))
    chosen = click.get_current_context().get_parameter_source("source") != ParameterSource.DEFAULT
    keywords = shared.engine_keywords(options)
    if options["chat_template"]:
        keywords["chat_template"] = options["chat_template"].read()
    if options["cache_bytes"] is not None:
        keywords["cache_bytes"] = options["cache_bytes"]
    ll.set_thread_limit(options["threads"])
    _log_to_stderr(options["access_log"])
    with runner.listen(options["host"], options["port"]) as listener, ExitStack() as bars:
        keywords["on_progress"] = bars.enter_context(progress_bars())
        for_all = ("threads", "gpu_layers", "kernels", "on_progress")
        common = {name: keywords[name] for name in for_all if name in keywords}
        llm = ll.AsyncLLM(source, **keywords) if chosen or not (embedding or rerank) else None
        embedder = ll.AsyncEmbedder(embedding, **common) if embedding else None
        reranker = ll.AsyncReranker(rerank, **common) if rerank else None
        app = create_app(
            llm,
            embedder=embedder,
            reranker=reranker,
            model_name=options["model_name"] or _name(source),
            embedding_model_name=_name(embedding),
            rerank_model_name=_name(rerank),
            api_key=options["api_key"],
            cors_origins=options["cors_origin"],
            limits=Limits(**{k: options[k] for k in _LIMITS if options[k] is not None}),
        )

        def on_ready() -> None:
            bars.close()
            # What is loaded stays, so collections need not hold up streams by walking it.
            gc.freeze()
            _announce(*listener.getsockname()[:2], keyed=options["api_key"] is not None)

        serving = runner.serve(
            app,
            [engine for engine in (embedder, reranker, llm) if engine is not None],
            listener,
            on_ready=on_ready,
            shutdown_seconds=options["shutdown_seconds"],
            access_log=options["access_log"],
        )
        asyncio.run(serving)


def _name(source: str | None) -> str | None:
    """A repository goes by the name that was typed. Clients never see a folder's path."""
    if source is None:
        return None
    try:
        path = Path(source).expanduser()
        local = path.exists()
    except (OSError, RuntimeError):
        return None
    name = (path.absolute().name if path.is_dir() else path.stem) if local else source
    return name.encode(errors="replace").decode()


def _log_to_stderr(access_log: bool) -> None:
    logger = logging.getLogger("uvicorn.access")
    if access_log:
        logger.setLevel(logging.INFO)
    logging.basicConfig(format="%(asctime)s %(message)s")


def _announce(host: str, port: int, *, keyed: bool) -> None:
    if not keyed and not ipaddress.ip_address(host).is_loopback:
        click.echo("Warning: anyone who can reach this port may use it. Set --api-key.", err=True)
    click.echo(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1", err=True)
