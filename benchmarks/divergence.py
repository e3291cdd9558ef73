"""How far each kind of kernel takes a model's predictions from those of its F32 weights."""

from __future__ import annotations

import ctypes
import itertools
import os
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random
from unittest import mock

import click
import numpy as np

from benchmarks.texts import edits, prose, records
from llamaloom.host.cpus import usable_cpus
from llamaloom.kernels.choice import Choice, choose
from llamaloom.kernels.device import Kernels
from llamaloom.models.tensor_types import BY_NAME
from llamaloom.native.batch import Span
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.native.library import library
from llamaloom.native.model import NativeModel
from llamaloom.runtime.sources import resolve
from tests.kernels import builds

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
@click.option("--type", "kinds", multiple=True, help="Requantize the layers to it. Repeatable.")
@click.option(
    "--set",
    "sets",
    type=click.Choice(["AVX2", "AVX2 VNNI"]),
    multiple=True,
    help="Add this set, emulated if the processor lacks it. Repeatable.",
)
@click.option("--cache-type", default="f16", help="The KV cache's, but for the reference. [f16]")
def main(
    models: tuple[str, ...],
    original: bool,
    kinds: tuple[str, ...],
    sets: tuple[str, ...],
    cache_type: str,
) -> None:
    """Print the mean KL divergence over 1,024 positions of prose, rules, records and code.

    The reference is the file's own weights widened to F32, on the stock kernels. What is left is
    the kernels' own error.
    """
    choices = {"Ours": choose(), "Stock": choose(False)}
    for name in sets:
        kernels = choose().kernels
        if name not in kernels.sets:
            kernels = Kernels(builds.emulated())
            kernels.bind()
        choices[name] = Choice(kernels, name)
    click.echo(f"| Model | {' | '.join(choices)} |\n|---|{'---|' * len(choices)}")
    for model, kind in itertools.product(models or MODELS, kinds or [""]):
        with tempfile.TemporaryDirectory() as folder:
            path = _requantized(resolve(model), folder, kind) if kind else resolve(model)
            wide = resolve(f"{model.split(':')[0]}:F32") if original else widened(path, folder)
            truth = log_probabilities(wide, choices["Stock"])
            found = (log_probabilities(path, choice, cache_type) for choice in choices.values())
            cells = [f"{divergence(truth, one):.2e}" for one in found]
        click.echo(f"| {model} {kind} | {' | '.join(cells)} |")


def divergence(truth: np.ndarray, found: np.ndarray) -> float:
    """The mean KL divergence between two sets of rows of log-probabilities."""
    return float(np.mean(np.sum(np.exp(truth) * (truth - found), -1)))


def _texts() -> list[str]:
    random = Random(0)
    return [
        prose.chronicle(random, 2 * _LENGTH),
        prose.house_rules(random, 2 * _LENGTH),
        "\n".join(records.order(random)[0] for _ in range(16)),
        "\n".join(edits.edits(random, 2)),
    ]


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("type", ctypes.c_int))


def widened(path: Path, folder: str | Path) -> Path:
    """Write the same weights in F32."""
    return _converted(path, Path(folder, "wide.gguf"), "ALL_F32")


def _requantized(path: Path, folder: str, kind: str) -> Path:
    layers = (_Override * 2)((b"blk", BY_NAME[kind.lower()].code))
    return _converted(path, Path(folder, "narrow.gguf"), "MOSTLY_Q8_0", ctypes.addressof(layers))


def _converted(path: Path, target: Path, file_type: str, overrides: int | None = None) -> Path:
    api = library()
    options = api.llama_model_quantize_default_params()
    options.ftype, options.allow_requantize = getattr(api, f"LLAMA_FTYPE_{file_type}"), True
    options.tt_overrides = ctypes.cast(overrides, dict(options._fields_)["tt_overrides"])
    if api.llama_model_quantize(os.fsencode(path), os.fsencode(target), ctypes.byref(options)):
        raise click.ClickException(f"llama.cpp could not convert {path}.")
    return target


def log_probabilities(path: Path, choice: Choice, cache_type: str = "f16") -> np.ndarray:
    """A row for each position of the texts."""
    sizes = dict.fromkeys(("pool_size", "cells", "batch_size", "outputs"), _LENGTH)
    params, rows = ContextParams(slots=1, key_type=cache_type, value_type=cache_type, **sizes), []
    with (
        mock.patch("llamaloom.native.model.choose", return_value=choice),
        closing(NativeModel(path, gpu_layers=0)) as model,
        closing(NativeContext(model, params)) as context,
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
