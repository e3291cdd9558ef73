"""SmolVLM's answers and first-token log-probabilities, against transformers in float32.

    python -m benchmarks.image_agreement [--type Q8_0]... [--reference FILE]

It needs the `reference` extra. `--reference` keeps transformers' results, which take minutes.
"""

from __future__ import annotations

import io
import json
from pathlib import Path
from random import Random
from typing import Any

import click
import numpy as np

import llamaloom as ll
from benchmarks import pictures
from benchmarks.jobs import VIEWER

# They take from 5 to 17 tiles.
_SIZES = [(640, 480), (300, 300), (800, 380), (240, 500), (900, 200)]
_SIZES += [(2400, 590), (333, 161), (120, 490), (1024, 512), (97, 23)]
_TOKENS, _TOP = 24, 10


def cases() -> list[tuple[bytes, str]]:
    """Ten pictures, each with a question."""
    random, questions = Random(0), pictures.QUESTIONS * 2
    return [(pictures.picture(random, size), questions[n]) for n, size in enumerate(_SIZES)]


def from_transformers() -> list[dict[str, Any]]:
    """For each case: the prompt's length, the greedy tokens, and the likeliest first tokens."""
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(VIEWER)
    model = AutoModelForImageTextToText.from_pretrained(VIEWER, dtype=torch.float32).eval()
    found = []
    for png, question in cases():
        content = [{"type": "image"}, {"type": "text", "text": question}]
        prompt = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(png))], return_tensors="pt")
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.generate(**inputs, max_new_tokens=_TOKENS, **options)
        length = inputs["input_ids"].shape[1]
        values, ids = output.logits[0][0].log_softmax(-1).topk(_TOP)
        found.append(
            {
                "prompt_tokens": length,
                "tokens": output.sequences[0, length:].tolist(),
                "margins": [float(-row[0].topk(2).values.diff()) for row in output.logits],
                "top": list(zip(ids.tolist(), values.tolist(), strict=True)),
            }
        )
    return found


def compare(source: str, expected: list[dict[str, Any]]) -> None:
    """Print a line for each case, and a summary."""
    same, errors = 0, []
    with ll.LLM(source) as llm:
        ends = llm.model.special_tokens.end
        for (png, question), theirs in zip(cases(), expected, strict=True):
            result = llm.chat([png, question], max_tokens=_TOKENS, logprobs=200)
            assert result.logprobs
            ours = dict(result.logprobs[0].top)
            errors.append([abs(ours[token] - value) for token, value in theirs["top"]])
            wanted = [token for token in theirs["tokens"] if token not in ends]
            pairs = enumerate(zip([*result.tokens, -1], [*wanted, -1], strict=False))
            at = next((index for index, (one, other) in pairs if one != other), None)
            same += at is None
            verdict = "same" if at is None else f"parts at {at}, margin {theirs['margins'][at]:.3f}"
            click.echo(
                f"  prompt {result.usage.prompt_tokens}/{theirs['prompt_tokens']}, {verdict}, "
                f"largest error {max(errors[-1]):.3f}: {result.text!r}"
            )
    click.echo(
        f"{source}: {same} of {len(expected)} answers are the same. The {_TOP} likeliest first "
        f"tokens differ by {np.mean(errors):.4f} nats on average, and {np.max(errors):.4f} at most."
    )


@click.command()
@click.option("--type", "types", multiple=True, default=["F16", "Q8_0"], help="Repeatable.")
@click.option("--reference", type=click.Path(dir_okay=False, path_type=Path))
def main(types: tuple[str, ...], reference: Path | None) -> None:
    """Compare SmolVLM with transformers on ten generated pictures."""
    kept = reference is not None and reference.exists()
    expected = json.loads(reference.read_text()) if reference and kept else from_transformers()
    if reference and not kept:
        reference.write_text(json.dumps(expected))
    for kind in types:
        compare(f"{VIEWER}:{kind}", expected)


if __name__ == "__main__":
    main()
