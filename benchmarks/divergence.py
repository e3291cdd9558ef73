"""How far each kind of kernel takes a model's predictions from those of its F32 weights."""

from __future__ import annotations

import ctypes
import os
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random

import click
import numpy as np

from benchmarks.texts import edits, prose, records
from llamaloom.host.cpus import usable_cpus
from llamaloom.native.batch import Span
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.native.library import library
from llamaloom.native.model import NativeModel
from llamaloom.runtime.sources import resolve

MODELS = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",
    "openai-community/gpt2",
)
_LENGTH = 256


@click.command()
@click.argument("models", nargs=-1)
@click.option(
    "--original",
    is_flag=True,
    help="Compare with the publisher's weights in F32, so that their quantization counts too.",
)
def main(models: tuple[str, ...], original: bool) -> None:
    """Print the mean KL divergence over 1,024 positions of prose, rules, records and code.

    The reference is the file's own weights widened to F32, on the stock kernels. What is left is
    the kernels' own error.
    """
    click.echo("| Model | Ours | Stock | Ratio |\n|---|---|---|---|")
    for model in models or MODELS:
        path = resolve(model)
        with tempfile.TemporaryDirectory() as folder:
            wide = resolve(f"{model.split(':')[0]}:F32") if original else widened(path, folder)
            truth = _log_probabilities(wide, kernels=False)
        ours, stock = (
            np.mean(np.sum(np.exp(truth) * (truth - _log_probabilities(path, kernels=k)), -1))
            for k in (True, False)
        )
        click.echo(f"| {model} | {ours:.2e} | {stock:.2e} | {ours / stock:.2f} |")


def _texts() -> list[str]:
    random = Random(0)
    return [
        prose.chronicle(random, 2 * _LENGTH),
        prose.house_rules(random, 2 * _LENGTH),
        "\n".join(records.order(random)[0] for _ in range(16)),
        "\n".join(edits.edits(random, 2)),
    ]


def widened(path: Path, folder: str | Path) -> Path:
    """Write the same weights in F32."""
    api, target = library(), Path(folder, "wide.gguf")
    options = api.llama_model_quantize_default_params()
    options.ftype, options.allow_requantize = api.LLAMA_FTYPE_ALL_F32, True
    if api.llama_model_quantize(os.fsencode(path), os.fsencode(target), ctypes.byref(options)):
        raise click.ClickException(f"llama.cpp could not widen {path}.")
    return target


def _log_probabilities(path: Path, *, kernels: bool) -> np.ndarray:
    sizes = dict.fromkeys(("pool_size", "cells", "batch_size", "outputs"), _LENGTH)
    rows = []
    with (
        closing(NativeModel(path, gpu_layers=0, kernels=kernels)) as model,
        closing(NativeContext(model, ContextParams(slots=1, **sizes))) as context,
    ):
        context.set_threads(usable_cpus())
        for text in _texts():
            tokens = model.vocabulary.tokenize(text)[:_LENGTH]
            logits = context.decode([Span(0, 0, tokens, range(_LENGTH))]).astype(np.float64)
            logits -= logits.max(-1, keepdims=True)
            rows.append(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
            context.clear(0)
    return np.concatenate(rows)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.divergence")
