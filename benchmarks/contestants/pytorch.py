"""An encoder on transformers, batched by length as sentence-transformers does."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.contestants.base import Contestant, Setup
from benchmarks.flags import TRANSFORMERS_BATCH
from benchmarks.jobs import JOBS


class Transformers(Contestant):
    """The weights that the GGUF was imported from, with mean pooling."""

    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self._tokenizer = AutoTokenizer.from_pretrained(JOBS[setup.job].model)
        self._model = AutoModel.from_pretrained(JOBS[setup.job].model).eval()

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> Any:
        tokens = self._tokenizer(texts)["input_ids"]
        order = sorted(range(len(texts)), key=lambda index: len(tokens[index]))
        vectors = torch.empty(len(texts), self._model.config.hidden_size)
        for start in range(0, len(order), TRANSFORMERS_BATCH):
            chosen = order[start : start + TRANSFORMERS_BATCH]
            batch = self._tokenizer.pad(
                {"input_ids": [tokens[index] for index in chosen]}, return_tensors="pt"
            )
            states = self._model(**batch).last_hidden_state
            vectors[chosen] = (states * batch["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return torch.nn.functional.normalize(vectors).numpy()
