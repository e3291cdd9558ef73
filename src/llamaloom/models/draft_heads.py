"""Draft heads: small networks that guess the next tokens from a model's hidden states.

An MTP head lies in its model's file, or in an `mtp-` file beside it. An EAGLE-3 head has a file of
its own, which the user names.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from llamaloom.errors import ModelError
from llamaloom.models.fetching import fetch_file, gguf_names
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.models.layers import read_layers, setting
from llamaloom.models.names import find_source
from llamaloom.models.progress import OnProgress
from llamaloom.models.projectors import subject
from llamaloom.models.sources import HubSource, before_type, gguf_models, type_in_name, whole_models

EAGLE = "eagle3"
# Gemma 4's MTP head, which has no KV cache and reads its model's.
ASSISTANT = "gemma4-assistant"
# The graphs of these heads leave a state for every row, whatever they are asked for.
EVERY_ROW = (
    *("bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "glm-dsa", "glm4moe", "hy_v3"),
    *("mellum", "qwen35", "qwen35moe", "xing4_0"),
)
# The slots of these heads cannot rewind while they share cells.
UNSHARED = ("glm5-next", "qwen4exp")
# These heads have a layer for each token of a draft. Here the first layer makes all the tokens.
CHAINED = ("mimo2", "step35")
# llama.cpp aborts if it is asked for a head, or for hidden states, that an architecture lacks. So
# these lists have only what tests/native/head_architectures.py runs.
MTP_MODELS = (*EVERY_ROW, *UNSHARED, *CHAINED, "deepseek4", "nemotron_h_moe", "qwen3next")
LAST_STATE_MODELS = (*MTP_MODELS, "gemma4", "gpt-oss", "nemotron_h")
EAGLE_MODELS = (
    *("gemma4", "gpt-oss", "granite", "lfm2", "llama", "minimax-m2", "nemotron_h"),
    *("qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl"),
)
# llama.cpp loads a head without these, and then aborts.
_NEEDED = {
    "mellum": ("nextn.shared_head_norm",),
    "mimo2": ("attn_qkv", "ffn_gate", "ffn_up", "ffn_down"),
    "step35": ("ffn_gate", "ffn_up", "ffn_down"),
}
_MTP_FILE = re.compile(r"(.*/)?mtp[._/-]", re.IGNORECASE)

_logger = logging.getLogger("llamaloom")


def holds_head(info: GGUFInfo) -> bool:
    """Whether the file has the layers of a head, with a model or without."""
    projection = info.tensor(f"blk.{_depth(info)}.nextn.eh_proj.weight")
    return info.architecture in (EAGLE, ASSISTANT) or bool(projection)


def is_head(info: GGUFInfo) -> bool:
    """Whether the file has a head and no model."""
    alone = not any(tensor.name.startswith("blk.0.") for tensor in info.tensors)
    return info.architecture in (EAGLE, ASSISTANT) or (alone and holds_head(info))


def head_layers(model: GGUFInfo) -> range:
    """The layers of the model's own MTP head, which come behind its others."""
    return range(_depth(model), setting(model, "block_count"))


def blames_head(model: GGUFInfo, error: ModelError) -> bool:
    """Whether llama.cpp may have refused the model for its head. It names no surplus tensor."""
    prefixes = tuple(f"blk.{layer}." for layer in head_layers(model))
    if is_head(model) or not any(tensor.name.startswith(prefixes) for tensor in model.tensors):
        return False
    return any(sign in str(error) for sign in (*prefixes, "wrong number of tensors"))


def check_fit(head: GGUFInfo, model: GGUFInfo) -> None:
    """Raise `ModelError` unless llama.cpp can run `head` on `model`."""
    if fault := _mismatch(head, model):
        raise ModelError(
            f"The head in {head.paths[0].name} cannot draft for {model.paths[0].name}: {fault}.",
            remedy="Use a head that was made for this model.",
        )


def state_width(info: GGUFInfo) -> int:
    """The numbers in a hidden state."""
    if info.architecture in ("deepseek4", "qwen4exp"):
        return setting(info, "embedding_length") * setting(info, "hyper_connection.count")
    return setting(info, "embedding_length_out") or setting(info, "embedding_length")


def tapped_layers(head: GGUFInfo, model: GGUFInfo) -> tuple[int | None, ...]:
    """The model's layers whose inputs the head reads. None stands for its last hidden state."""
    layers = head.get("target_layers") if head.architecture == EAGLE else [None]
    return tuple(None if layer == _depth(model) else layer for layer in layers)


def own_head(
    source: str | os.PathLike[str], model: GGUFInfo, on_progress: OnProgress | None = None
) -> GGUFInfo | None:
    """The file with the MTP head of a model that has been resolved, downloaded if need be.

    That is `model` itself if it holds one. A head that cannot be had or run gives only a warning.
    """
    if model.architecture not in (*MTP_MODELS, "gemma4") or is_head(model):
        return None
    try:
        if holds_head(model):
            head = model
        elif path := _mtp_file(source, model.paths[0], on_progress):
            head = read_gguf(path)
        else:
            return None
        check_fit(head, model)
    except ModelError as error:
        warn_of_unused_head(model, error)
        return None
    return head


def warn_of_unused_head(model: GGUFInfo, error: Exception) -> None:
    """Say why the model runs without its head."""
    _logger.warning("%s runs without its draft head, so slower. %s", model.paths[0].name, error)


def _mtp_file(
    source: str | os.PathLike[str], path: Path, on_progress: OnProgress | None
) -> Path | None:
    if isinstance(given := find_source(source), HubSource):
        report = on_progress or (lambda progress: None)
        file = _choose(gguf_names(given.repo, report), path.name)
        return fetch_file(given.repo, file, report) if file else None
    # A repository may have a folder for each type.
    folder = path.parent.parent if type_in_name(path.name) == path.parent.name else path.parent
    files = [*folder.glob("*.gguf"), *folder.glob("[Mm][Tt][Pp]/*.gguf")]
    file = _choose([file.relative_to(folder).as_posix() for file in files], path.name)
    return folder / file if file else None


def _choose(names: Collection[str], model: str) -> str | None:
    """Among `names`, the head that is named for the model: of its type, or else a small one."""

    def named_for(name: str) -> str:
        return subject(before_type(name)).replace("MTP", "")

    heads = [name for name in gguf_models(names) if _MTP_FILE.match(name)]
    if len({named_for(name) for name in (model, *whole_models(names))}) > 1:
        heads = [name for name in heads if named_for(name) == named_for(model)]
    order = (type_in_name(model), "Q4_K_M", "Q4_0", "Q8_0")
    return min(heads, key=lambda n: (*order, type_in_name(n)).index(type_in_name(n)), default=None)


def _depth(model: GGUFInfo) -> int:
    return setting(model, "block_count") - setting(model, "nextn_predict_layers")


def _mismatch(head: GGUFInfo, model: GGUFInfo) -> str | None:
    if head.architecture == EAGLE:
        known, width = model.architecture in EAGLE_MODELS, setting(head, "target_hidden_size")
    elif head.architecture == ASSISTANT:
        known, width = model.architecture == "gemma4", state_width(head)
    else:
        known = head.architecture == model.architecture and model.architecture in MTP_MODELS
        width = state_width(head)
    if not known:
        return f"a {head.architecture} head does not run on a {model.architecture} model"
    if width != state_width(model):
        return f"it reads states of {width:,} numbers, not {state_width(model):,}"
    if head.vocab_size != model.vocab_size:
        return f"it has {head.vocab_size:,} tokens, not {model.vocab_size:,}"
    check = {EAGLE: _eagle_fault, ASSISTANT: _assistant_fault}.get(head.architecture, _mtp_fault)
    return check(head, model)


def _mtp_fault(head: GGUFInfo, model: GGUFInfo) -> str | None:
    kind, layer = head.architecture, _depth(head)
    count = setting(head, "nextn_predict_layers")
    if not count or (count > 1 and kind not in CHAINED):
        return f"it has {count} layers, not 1"
    if kind in ("deepseek2", "xing4_0") and not setting(head, "attention.key_length_mla"):
        return "it was converted without latent attention"
    if kind == "deepseek4" and setting(head, "attention.compress_ratios", layer):
        return "its attention is compressed"
    parts = ("nextn.eh_proj", "nextn.enorm", "nextn.hnorm", *_NEEDED.get(kind, ()))
    names = (f"blk.{layer}.{part}.weight" for part in parts)
    return next((f"it lacks {name}" for name in names if not head.tensor(name)), None)


def _eagle_fault(head: GGUFInfo, model: GGUFInfo) -> str | None:
    layers = head.get("target_layers")
    most = _depth(model) - (model.architecture not in LAST_STATE_MODELS)
    if not isinstance(layers, tuple) or not all(layer in range(most + 1) for layer in layers):
        return f"it reads the layers {layers!r:.60}, and the model offers 0 to {most}"
    if setting(head, "block_count") != 1:
        return f"it has {setting(head, 'block_count')} layers, not 1"
    borrows = not (head.tensor("token_embd.weight") and head.tensor("output.weight"))
    if borrows and setting(head, "embedding_length") != setting(model, "embedding_length"):
        return "it has no embeddings or output of its own, and the model's are of another width"
    # This table gives the token of each of its outputs.
    if table := head.tensor("d2t"):
        ids = np.fromfile(table.file, "<u8", table.shape[0], offset=table.offset)
        if (
            table.type != "i64"
            or not head.tensor("output.weight")
            or ids.max(initial=0) >= head.vocab_size
        ):
            return "its table of tokens is damaged"
    return None


def _assistant_fault(head: GGUFInfo, model: GGUFInfo) -> str | None:
    sizes = [f"attention.{part}_length{kind}" for part in ("key", "value") for kind in ("", "_swa")]
    for key in sizes:
        if setting(head, key) != setting(model, key):
            return f"its {key} is {setting(head, key)}, not {setting(model, key)}"
    # Its sliding layers read the model's last layer but one, and its others the last.
    depth = _depth(model)
    for at, layer in enumerate(read_layers(head)):
        read = depth - 1 - bool(layer.window)
        alike = bool(layer.window) == bool(read_layers(model)[read].window)
        key = "attention.head_count_kv"
        if not alike or setting(head, key, at) != setting(model, key, read):
            return f"its layer {at} does not fit the model's KV cache"
    return None
