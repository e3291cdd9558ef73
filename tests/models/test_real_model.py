"""Imports of real models, which are downloaded into the user's cache on first use."""

import random
from contextlib import closing

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

import llamaloom as ll
from llamaloom.native.model import NativeModel
from llamaloom.runtime.sources import resolve
from tests.models.checkpoints import SCRIPTS, TEXTS
from tests.models.logprobs import log_probabilities
from tests.support.reference import reference_values

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def vocabulary():
    with closing(NativeModel(resolve(REPO), vocab_only=True)) as model:
        yield model.vocabulary


def test_it_tokenizes_as_its_tokenizer_json_does(vocabulary):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))
    pieces = [*"".join(TEXTS), *" ".join(TEXTS).split(), "<|im_start|>", "<|im_end|>", "   ", "²"]
    rng = random.Random(0)
    for text in [*TEXTS, *("".join(rng.choices(pieces, k=20)) for _ in range(500))]:
        tokens = vocabulary.tokenize(text, parse_special=True)
        assert tokens == tokenizer.encode(text).ids, text
        assert vocabulary.detokenize(tokens, special=True).decode() == text


def test_log_probabilities_at_f16_match_transformers(vocabulary):
    for case in reference_values()["score"]["cases"]:
        context, tokens = vocabulary.tokenize(case["context"]), case["tokens"]
        assert vocabulary.tokenize(case["context"] + case["continuation"]) == context + tokens
        rows = log_probabilities(resolve(f"{REPO}:F16"), context + tokens)[len(context) - 1 :]
        assert rows[range(len(tokens)), tokens] == pytest.approx(case["logprobs"], abs=0.02)


def test_the_multilingual_minilm_agrees_with_transformers_in_every_script():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    repo = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    name = snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = Tokenizer.from_file(f"{name}/tokenizer.json")
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    tokens = [tokenizer.encode(text).ids for text in SCRIPTS]
    expected = np.array([model(torch.tensor([ids]))[0][0].mean(0).numpy() for ids in tokens])
    with ll.Embedder(name) as embedder:
        assert embedder.tokenize(SCRIPTS) == tokens
        cosines = (embedder.embed(SCRIPTS) * expected).sum(1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() > 0.9999
