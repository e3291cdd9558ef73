"""Qwen3's reranker: a generator whose score is how much likelier it finds "yes" than "no"."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np
from gguf import PoolingType

from llamaloom.models.importer.blueprint import Blueprint, Config, Slot

# The prompt that the model was trained on, with the instruction that its makers default to.
_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def with_head(config: Config, model: Blueprint) -> Blueprint:
    """`model` with the classes yes and no, if it is the reranker; else `model` itself."""
    if not _is_reranker(config):
        if config.classifies:
            raise config.unsupported("a classifier other than Qwen3-Reranker's, with its prompt,")
        return model
    width = model.settings["embedding_length"]
    if config.classifies:
        if len(config.labels()) != 1:
            raise config.unsupported("a Qwen3-Reranker with several labels")
        # llama.cpp ends with a softmax, so the one score is set against a class that scores 0.
        head = Slot("cls.output.weight", "score.weight", (1, width), rows=(0, 0))
        head = replace(head, adjust=lambda rows: rows * np.array([[1], [0]], np.float32))
    else:
        with config.checkpoint.reading("its tokenizer"):
            ids = config.checkpoint.json("tokenizer.json", required=True)["model"]["vocab"]
            rows = ids["yes"], ids["no"]
        source = "embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
        head = Slot("cls.output.weight", f"{source}.weight", (model.vocab_size, width), rows=rows)
    return replace(
        model,
        slots=[*model.slots, replace(head, exact=True)],
        settings={**model.settings, "classifier.output_labels": ["yes", "no"]},
        metadata={"tokenizer.chat_template.rerank": _TEMPLATE},
        pooling=PoolingType.RANK,
    )


def _is_reranker(config: Config) -> bool:
    # Its config.json is a generator's. Only its name tells, or sentence-transformers' last module.
    checkpoint = config.checkpoint
    names = f"{checkpoint.name} {config.get('_name_or_path', '')}"
    named = re.search(r"qwen3[-_ ]?reranker", names, re.IGNORECASE)
    scored = any(file.endswith("_LogitScore/config.json") for file in checkpoint.files)
    trained_on = _TEMPLATE.splitlines()[1].partition(" based on")[0]
    template = "chat_template.jinja"
    prompted = scored and template in checkpoint.files and trained_on in checkpoint.text(template)
    return bool(named or prompted)
