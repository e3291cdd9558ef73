"""Runs heads, their hidden states and rollbacks on a tiny model of each architecture with them.

Run it as `python -m tests.native.head_architectures`. The models come from llama.cpp's own
generator, and get a head that is made of their own layers' tensors.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

import llamaloom as ll
from llamaloom.engine.speculation.suffix import SuffixProposer
from llamaloom.engine.speculation.throttle import Throttle
from llamaloom.models import draft_heads
from llamaloom.models.inspection import read_gguf
from llamaloom.models.layers import ROLLS_BACK
from llamaloom.native.batch import Span
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.native.head import HeadContext
from llamaloom.native.model import NativeModel
from llamaloom.runtime.planning import Placement
from tests.kernels.architectures import apart, generator
from tests.support.head_reference import draft_logits

PARAMS = ContextParams(pool_size=256, cells=256, slots=3, batch_size=64, outputs=64)
# The largest difference between logits, as a share of their spread.
LIMIT = 0.01
# The attention of these heads is like their model's first layer's, and unlike its last's.
LIKE_FIRST_LAYER = ("bailingmoe3", "deepseek4", "glm5-next", "nemotron_h_moe")


def head_tensors(name, tensors, layers, source):
    """The attention of layer `source`, the feed-forward of the last, and a head's own parts."""
    width, found = tensors["token_embd.weight"].shape[1], {}
    for full, data in tensors.items():
        layer, _, part = full.removeprefix("blk.").partition(".")
        if layer == str(layers - 1 if part.startswith(("ffn_", "exp_probs")) else source):
            found[part] = data
    if name in ("glm5-next", "xing4_0"):
        found = {part: data for part, data in found.items() if not part.startswith("hc_")}
    if name == "mimo2":
        parts = [found.pop(f"attn_{part}.weight") for part in "qkv"]
        found = {part: data for part, data in found.items() if not re.match(r"attn_[qkv]\.", part)}
        found["attn_qkv.weight"] = np.vstack(parts)
    projection = np.random.default_rng(0).standard_normal((width, 2 * width), np.float32)
    found["nextn.eh_proj.weight"] = projection / width
    last = "layer_output_norm" if name == "bailingmoe3" else "nextn.shared_head_norm"
    for norm in ("nextn.enorm", "nextn.hnorm", last):
        found[f"{norm}.weight"] = np.ones(width, np.float32)
    if name == "nemotron_h_moe":
        found["post_attention_norm.weight"] = found["attn_norm.weight"]
    if name == "qwen4exp":
        del found[f"{last}.weight"]
        found["nextn.hnorm.weight"] = np.ones_like(found["hc_attn_norm.weight"])
        for part in ("norm", "down", "up"):
            found[f"nextn.hc_head_{part}.weight"] = found[f"hc_attn_{part}.weight"]
    return found


def as_experts(tensors, values):
    """llama.cpp's generator writes nemotron_h_moe without experts, which its head needs."""
    up, down = (tensors[f"blk.2.ffn_{part}.weight"] for part in ("up", "down"))
    for name in [name for name in tensors if name.startswith("blk.2.ffn_")]:
        del tensors[name]
    for part, matrix in (("up", up), ("down", down)):
        tensors[f"blk.2.ffn_{part}_exps.weight"] = np.stack([matrix, matrix[::-1]])
        tensors[f"blk.2.ffn_{part}_shexp.weight"] = matrix
    tensors["blk.2.ffn_gate_inp.weight"] = up[:2].astype(np.float32)
    tensors["blk.2.exp_probs_b.bias"] = np.zeros(2, np.float32)
    counts = {"count": 2, "used_count": 1, "shared_feed_forward_length": len(up)}
    for key, count in (counts | {"feed_forward_length": len(up)}).items():
        values[f"nemotron_h_moe.expert_{key}"] = count


def generated(name, folder):
    """The generator cannot write step35, which is mimo2 without sinks."""
    command = [generator(), "-s", "1", "-o", folder, "-a", "mimo2" if name == "step35" else name]
    subprocess.run(command, check=True, capture_output=True)
    return max(Path(folder).glob("*.gguf"))


def with_head(name, path):
    reader, info, target = gguf.GGUFReader(path), read_gguf(path), path.with_suffix(".mtp")
    written, layers = info.architecture, info.get("block_count")
    source = 0 if name in LIKE_FIRST_LAYER else layers - 1
    count = 3 if name in draft_heads.CHAINED else 1
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    values = {key: field.contents() for key, field in reader.fields.items()}
    values |= {f"{written}.block_count": layers + count, f"{written}.nextn_predict_layers": count}
    if name == "step35":
        tensors = {each: data for each, data in tensors.items() if "attn_sinks" not in each}
    if name == "nemotron_h_moe":
        as_experts(tensors, values)
    for part, data in head_tensors(name, tensors, layers, source).items():
        tensors |= {f"blk.{layers + more}.{part}": data for more in range(count)}
    writer = gguf.GGUFWriter(target, name)
    for key, value in values.items():
        if isinstance(value, list) and len(value) == layers:
            value += value[source : source + 1] * count
        if value != [] and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key.replace(written, name), value, *reader.fields[key].types[:2])
    for each, data in tensors.items():
        writer.add_tensor(each, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def head_error(name, path):
    info = read_gguf(path := with_head(name, path))
    draft_heads.check_fit(info, info)
    model, tokens = NativeModel(path, gpu_layers=0, head=True), list(range(9))
    target = NativeContext(model, PARAMS)
    assert model.state_width == draft_heads.state_width(info)
    params = Placement(info, head=info).head_params(PARAMS)
    head = HeadContext(model, params, target, every_row=name in draft_heads.EVERY_ROW)
    target.tap([None])
    target.decode([Span(0, 0, tokens[:8], [7]), Span(1, 0, [20, 21, 22], [2])])
    states = target.states()[0]
    states = np.vstack([0 * states[0], states])
    # Another request's first tokens are shared, its others are taken back, and it goes on beside.
    head.decode([Span(1, 0, [*tokens[:4], 20, 21], [], states=states[:6])])
    head.copy(1, 0)
    assert head.truncate(0, 4)
    other = Span(1, 6, [22, 23], [7], states=states[:2])
    first = head.decode([Span(0, 4, tokens[4:], [8], states=states[4:]), other])[0].copy()
    (second,) = head.decode([Span(0, 9, [int(first.argmax())], [9], states=head.states()[0])])
    return difference([first, second], draft_logits("mtp", model, model, tokens, 2))


def drafts_error(name, path):
    """Between the log-probabilities of a crowd that always drafts, and of one that never does."""
    path, found = with_head(name, path), []
    prompts = [[*range(3, 40), *range(40 + n, 45 + 2 * n)] for n in range(5)]
    options = {"template": False, "max_tokens": 6, "logprobs": 1, "ignore_eos": True}
    with (
        mock.patch.object(SuffixProposer, "offer", return_value=None),
        mock.patch.object(Throttle, "lengths", lambda _, chances, **__: [2] * len(chances)),
    ):
        for speculate in ("auto", False):
            with ll.LLM(path, threads=1, sequences=3, speculate=speculate) as llm:
                rows = list(llm.map(prompts, temperature=0, **options))
            assert all(bool(row.drafts.proposed) == bool(speculate) for row in rows)
            found.append(np.array([[p.logprob for p in row.logprobs] for row in rows]))
    return difference(*found)


def states_error(name, path):
    model, info = NativeModel(path, gpu_layers=0), read_gguf(path)
    last = [None] * (name in draft_heads.LAST_STATE_MODELS)
    found = []
    for outputs in ([4], range(5)):
        context = NativeContext(model, PARAMS)
        context.tap([*range(info.get("block_count")), *last])
        context.decode([Span(0, 0, [1, 2, 3, 4, 5], outputs)])
        found += context.states()
    return difference(*found)


def rollback_error(name, path):
    model = NativeModel(path, gpu_layers=0)
    plain, rolling = (NativeContext(model, replace(PARAMS, rollback=n)) for n in (0, 3))
    plain.decode([Span(0, 0, [1, 2, 3], []), Span(1, 0, [4, 2, 3, 5, 6], [])])
    rolling.decode([Span(0, 0, [1, 2], []), Span(1, 0, [4, 2], [])])
    rolling.decode([Span(slot, 2, [3, 5, 6, 7], []) for slot in (0, 1)])
    assert rolling.truncate(0, 3) and rolling.truncate(1, 5)
    spans = [Span(0, 3, [8], [3]), Span(1, 5, [8], [5])]
    return difference(rolling.decode(spans), plain.decode(spans))


def difference(ours, theirs):
    return float(np.abs(ours - theirs).max() / theirs.std())


def main():
    os.environ["GGML_NO_BACKTRACE"] = "1"
    failures = 0
    checks = {
        head_error: draft_heads.MTP_MODELS,
        drafts_error: draft_heads.MTP_MODELS,
        states_error: draft_heads.EAGLE_MODELS,
        rollback_error: ROLLS_BACK,
    }
    for check, names in checks.items():
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                error = apart(check, name, generated(name, folder))
            passed = error is not None and error <= LIMIT
            failures += not passed
            print(name, "passed:" if passed else "failed:", check.__name__, error, flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main()))
