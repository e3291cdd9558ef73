"""`llamaloom inspect`: a model's metadata, chat template and memory needs, without loading it."""

from __future__ import annotations

import json
import math
import sys
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from llamaloom.cli.columns import echo_columns
from llamaloom.cli.escapes import escaped
from llamaloom.cli.options import model_option
from llamaloom.cli.progress import progress_bars
from llamaloom.errors import ModelError
from llamaloom.host.reservations import available_ram
from llamaloom.host.sizes import format_bytes
from llamaloom.kernels.choice import Choice, installed
from llamaloom.kernels.coverage import left_to_llama_cpp
from llamaloom.kernels.device import is_packed
from llamaloom.kernels.placement import room_to_pack
from llamaloom.models.draft_heads import holds_head
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.models.layers import memory_kind, setting
from llamaloom.models.memory import CACHE_TYPES, MemoryEstimate, estimate
from llamaloom.models.recommendations import recommended_sampling
from llamaloom.runtime.sources import resolve

_TEMPLATE = "tokenizer.chat_template"
_CACHE_TYPE = click.Choice(CACHE_TYPES)


@click.command()
@click.argument("given", metavar="[SOURCE]", required=False)
@model_option
@click.option(
    "--context-size",
    "sizes",
    type=click.IntRange(2, 2**31),
    multiple=True,
    help="Estimate for this size. Repeatable. By default 4,096 and the trained size.",
)
@click.option("--sequences", type=click.IntRange(1, 256), default=1, help="Each at full size.")
@click.option("--gpu-layers", type=click.IntRange(min=0), default=0, help="Layers on the GPU.")
@click.option("--key-type", type=_CACHE_TYPE, default="f16", help="The type of cached keys.")
@click.option("--value-type", type=_CACHE_TYPE, default="f16", help="The type of cached values.")
@click.option("--template", "only_template", is_flag=True, help="Print only the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    given: str | None,
    source: str,
    sizes: tuple[int, ...],
    only_template: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Show a model's metadata, chat template and memory needs, without loading it."""
    if only_template and as_json:
        raise click.UsageError("Give --template or --json, not both.")
    with progress_bars() as on_progress:
        info = read_gguf(resolve(given or source, on_progress=on_progress))
    if only_template:
        if _TEMPLATE not in info.metadata:
            raise ModelError(f"{given or source} has no chat template.")
        _echo_template(info, newline=sys.stdout.isatty())
        return
    trained = setting(info, "context_length") or 4096
    sizes = sizes or tuple(sorted({min(4096, trained), trained}))
    is_model = bool(info.tensors) and not info.is_adapter
    kernels = installed()
    options["packed"] = bool(kernels.kernels)
    needs = {size: estimate(info, context_size=size, **options) for size in sizes if is_model}
    for size in needs if holds_head(info) else ():
        needs[size] += estimate(info, context_size=size, head=True, **options)
    (_echo_json if as_json else _echo_text)(info, needs, _kernels_for(info, kernels))


def _kernels_for(info: GGUFInfo, choice: Choice) -> str:
    if not choice.kernels:
        return str(choice)
    types = ", ".join(dict.fromkeys(t.type for t in info.tensors if is_packed(t, choice.name)))
    packs = room_to_pack(info) <= available_ram()
    left = " and ".join(left_to_llama_cpp(info, choice.name, packs=packs))
    return f"{choice}, on {types or 'no'} weights" + (left and f"; llama.cpp's for {left}")


def _echo_json(info: GGUFInfo, needs: dict[int, MemoryEstimate], kernels: str) -> None:
    record = {
        "files": list(map(str, info.paths)),
        "architecture": info.architecture,
        "parameters": info.parameters,
        "bytes": info.size,
        "bytes_by_type": _bytes_by_type(info),
        "cpu_kernels": kernels,
        "recommended_sampling": recommended_sampling(info.metadata),
        "estimates": [{"context_size": size, **asdict(need)} for size, need in needs.items()],
        "metadata": {key: _json_safe(value) for key, value in info.metadata.items()},
        "array_lengths": info.array_lengths,
    }
    click.echo(json.dumps(record, indent=2))


def _echo_text(info: GGUFInfo, needs: dict[int, MemoryEstimate], kernels: str) -> None:
    types = ", ".join(f"{name} {format_bytes(size)}" for name, size in _bytes_by_type(info).items())
    summary = [
        *(("File", str(path)) for path in info.paths),
        ("Architecture", info.architecture),
        ("Parameters", f"{info.parameters:,}"),
        ("Weights", f"{format_bytes(info.size)} ({types})" if types else "none"),
        ("Vocabulary", f"{info.vocab_size:,} tokens"),
    ]
    sampling = ", ".join(f"{k}={v}" for k, v in recommended_sampling(info.metadata).items())
    of_a_model = [
        ("State", memory_kind(info)),
        ("Kernels on a CPU", kernels),
        ("Recommended sampling", sampling or "none given"),
    ]
    echo_columns(summary + of_a_model if needs else summary)
    click.echo("\nMetadata")
    keys = sorted({*info.metadata, *info.array_lengths} - {_TEMPLATE})
    echo_columns([("", key, _brief(info, key)) for key in keys])
    if _TEMPLATE in info.metadata:
        click.echo("\nChat template")
        _echo_template(info, newline=True)
    if needs:
        click.echo(f"\nEstimated memory ({format_bytes(available_ram())} of RAM is available)")
        head = ("", "Context size", "Model RAM", "Context RAM", "Total RAM", "VRAM")
        rows = [
            ("", f"{size:,}", *map(format_bytes, (n.model_ram, n.context_ram, n.ram, n.vram)))
            for size, n in needs.items()
        ]
        echo_columns([head, *rows])


def _echo_template(info: GGUFInfo, *, newline: bool) -> None:
    text = str(info.metadata[_TEMPLATE])
    # A pipe gets the exact text, so that it can be saved, edited and passed back.
    shown = escaped(text, keep="\n\t") if sys.stdout.isatty() else text
    click.echo(shown, nl=newline, color=True)


def _bytes_by_type(info: GGUFInfo) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tensor in info.tensors:
        sizes[tensor.type] += tensor.bytes
    return dict(sizes.most_common())


def _brief(info: GGUFInfo, key: str) -> str:
    value = info.metadata.get(key)
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if key in info.array_lengths:
        text = str(list(value or ()))
        return text if value and len(text) <= 80 else f"[{info.array_lengths[key]:,} items]"
    return text if len(text) <= 80 else f"{text[:77]}..."


def _json_safe(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_json_safe, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
