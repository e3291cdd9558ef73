"""The tokenizer on the vocabulary files that come with the engine's source."""

import subprocess
import sys
import threading
from contextlib import closing

import pytest

from llamaloom.errors import InputError, InsufficientMemoryError
from llamaloom.models.inspection import read_gguf
from llamaloom.native import stack
from llamaloom.native.model import NativeModel
from tests.models.gguf_files import rewrite
from tests.support.engine_source import engine_source
from tests.support.tiny_models import write_model

WITH_CASES = [
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"),
    *("llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]
VOCABULARIES = [*WITH_CASES, "aquila", "baichuan", "gpt-neox", "nomic-bert-moe"]

CHILD = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from llamaloom.native.model import NativeModel

path, repeats, *units = sys.argv[1:]
vocabulary = NativeModel(path, vocab_only=True).vocabulary
threading.stack_size(512 * 1024)  # as on macOS
with ThreadPoolExecutor(1) as worker:
    for unit in units:
        text = unit * int(repeats)
        tokens = vocabulary.tokenize(text)
        assert tokens == worker.submit(vocabulary.tokenize, text).result()
        print(vocabulary.detokenize(tokens).decode().count(unit))
"""


def vocabulary_file(name):
    return engine_source() / "models" / f"ggml-vocab-{name}.gguf"


def repeats_that_come_back(path, repeats, *units):
    command = [sys.executable, "-c", CHILD, path, str(repeats), *units]
    return [int(count) for count in subprocess.check_output(command).split()]


def test_every_vocabulary_file_is_listed():
    found = (engine_source() / "models").glob("*.gguf")
    assert set(found) == set(map(vocabulary_file, VOCABULARIES))


@pytest.mark.parametrize("name", WITH_CASES)
def test_texts_give_the_tokens_that_ship_with_the_vocabulary(name):
    path = vocabulary_file(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) >= len(lines) > 40
    with closing(NativeModel(path, vocab_only=True)) as model:
        assert model.vocabulary.size == read_gguf(path).vocab_size
        for text, line in zip(texts, lines, strict=False):
            assert model.vocabulary.tokenize(text) == list(map(int, line.split())), text


@pytest.mark.parametrize("name", VOCABULARIES)
def test_200_000_repeats_tokenize_on_the_main_thread_and_on_a_worker(name):
    # To WordPiece, a word of over 100 characters is one unknown token.
    expected = 0 if name == "bert-bge" else 200_000
    assert repeats_that_come_back(vocabulary_file(name), 200_000, "q") == [expected]


@pytest.mark.parametrize(
    ("pre_tokenizer", "units"),
    [("falcon", ["!"]), ("deepseek-v3", ["\n", "日"]), ("gpt-4o", ["q"]), ("exaone-moe", ["a b"])],
)
def test_other_long_matches_do_not_overflow_the_stack(tmp_path, pre_tokenizer, units):
    changes = {"tokenizer.ggml.pre": pre_tokenizer, "tokenizer.ggml.clean_spaces": False}
    (path,) = rewrite(write_model(tmp_path / "a.gguf"), tmp_path / "b.gguf", changes)
    assert repeats_that_come_back(path, 100_000, *units) == [100_000] * len(units)


def test_a_run_past_the_limit_is_refused_but_a_longer_text_is_not():
    with pytest.raises(InputError, match=r"500,001 characters.*limit is 500,000"):
        stack.with_stack_for("q" * 500_001, list)
    assert stack.with_stack_for("word " * 100_001, list) == []


def test_prose_needs_no_thread():
    prose = "The shuttle crossed the loom, and came back. " * 100
    assert stack.with_stack_for(prose, threading.current_thread) is threading.current_thread()


def test_a_stack_that_the_system_refuses_is_a_typed_error(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(InsufficientMemoryError, match="stack of 203 MiB"):
        stack.with_stack_for("q" * 200_000, list)
    assert threading.stack_size() == 0
