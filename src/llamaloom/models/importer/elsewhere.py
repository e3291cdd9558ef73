"""Whether a model that cannot be imported can be had as a GGUF."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gguf import MODEL_ARCH_NAMES

from llamaloom.models.importer.checkpoint import USE_A_GGUF

# How the model types begin that llama.cpp runs, but the gguf package lists under no like name.
_RENAMED = (
    "bamba camembert cohere distilbert embeddinggemma glm gptbigcode gptsw3 hunyuan hyv idefics3 "
    "inkling internlm iquestcoder janus kolibri laguna lfm llava mellum mimo minimax ministral "
    "mistral mixtral mt5 muse phi roberta sarvam shieldgemma smolvlm solar step umt5 voxtral "
    "xlmroberta youtu zaya"
)
_LOOK_ALIKE = ("clip", "gptj", "t5gemma", "modernbertdecoder")
_OTHER_HEADS = re.compile(r"For(TokenClassification|QuestionAnswering|MultipleChoice)")


def remedy_for(model_type: str, classes: Iterable[str]) -> str:
    """What to do about a model whose architecture the importer does not have."""
    if any(map(_OTHER_HEADS.search, classes)):
        return "llama.cpp has no such head either. Choose another model."
    names = tuple(map(_letters, [*MODEL_ARCH_NAMES.values(), *_RENAMED.split()]))
    given = _letters(model_type)
    if given.startswith(names) and not given.startswith(_LOOK_ALIKE):
        return USE_A_GGUF
    return "Nor is llama.cpp known to run it. Choose another model."


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
