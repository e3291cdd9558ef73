"""A stand-in for a GPU: a real context, but for its batches, which take a fixed time."""

from __future__ import annotations

import random
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

from llamaloom.native import devices
from llamaloom.native.context import NativeContext
from llamaloom.runtime import sizing
from tests.support.engine_source import dev_cache, engine_source
from tests.support.tiny_models import CHATML

STEP_SECONDS = 0.010
# The rows that a step's logits are taken from, at random: more than a processor's caches hold.
_BANK_ROWS = 512
_WIDTH = 32
_CARD = devices.Device("StandIn0", "a stand-in", "gpu", "StandIn", 24 << 30, 24 << 30)


def model_path() -> Path:
    """A model of one small layer, on Qwen2's vocabulary of 151,936 tokens."""
    path = dev_cache() / "stand-in.gguf"
    if path.exists():
        return path
    fields = gguf.GGUFReader(engine_source() / "models" / "ggml-vocab-qwen2.gguf").fields
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "llama")
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_chat_template(CHATML)
    writer.add_context_length(32768)
    writer.add_embedding_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {
        "token_embd": (len(fields["tokenizer.ggml.tokens"].data), _WIDTH),
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (_WIDTH,)),
        **{f"blk.0.{name}": (_WIDTH, _WIDTH) for name in matrices},
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.replace(path)


def realistic_logits(rows: int, size: int) -> np.ndarray:
    """A bell-shaped tail, and 200 common tokens whose odds fall off by a power of their rank."""
    draw = np.random.default_rng(0)
    logits = draw.standard_normal((rows, size), np.float32)
    logits *= 2
    for row in logits:
        steepness = draw.uniform(1.3, 3)
        head = draw.choice(np.arange(256, 20_000), 200, replace=False)
        row[head] = 19 - steepness * np.log(np.arange(1, 201))
    return logits


class StandIn(NativeContext):
    """Works for `STEP_SECONDS` from each launch, off the GIL. Its cells stay empty."""

    def __init__(self, model, params) -> None:
        super().__init__(model, params)
        self.launches: list[float] = []
        self._bank = realistic_logits(_BANK_ROWS, model.vocabulary.size)
        self._random = random.Random(0)
        self._outputs = 0

    def launch(self, spans) -> bool:
        self._filled(spans)
        self._outputs = sum(len(span.outputs) for span in spans)
        self.launches.append(time.perf_counter())
        return True

    def collect(self) -> np.ndarray:
        time.sleep(max(0.0, self.launches[-1] + STEP_SECONDS - time.perf_counter()))
        start = self._random.randint(0, _BANK_ROWS - self._outputs)
        return self._bank[start : start + self._outputs]

    def load(self, slot, state, length, *, partial=False) -> bool:
        return True


@contextmanager
def standing_in():
    """Models opened inside find a GPU of 24 GiB. Gives the list of the contexts made."""
    made: list[StandIn] = []

    def make(model, params):
        made.append(StandIn(model, params))
        return made[-1]

    with (
        mock.patch.object(sizing, "NativeContext", make),
        mock.patch.object(devices, "devices", lambda: [_CARD]),
    ):
        yield made
