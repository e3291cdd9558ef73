"""An imported model's tokens, against its tokenizer.json."""

from contextlib import closing

import gguf
import pytest
from tokenizers import Tokenizer

import llamaloom as ll
from llamaloom.models import tokenizer_json
from llamaloom.models.header import TOKENIZER_JSON
from llamaloom.models.inspection import read_gguf
from llamaloom.native.model import NativeModel
from llamaloom.runtime.sources import resolve
from tests.models.checkpoints import SCRIPTS, TEXTS, make_tokenizer, write_llama

BYTE_LEVEL = ["gpt2", "smollm", "llama3", "qwen", "tekken", "phi4"]
STYLES = [*BYTE_LEVEL, "sentencepiece", "mistral", "phi3", "gemma", "bert", "unigram"]
MORE = ["unseen words, 9876 ∑", " a</s> b</s>c</s>\n", "x" * 101, "ПриветПривет ÇaÇa", "", " "]


@pytest.fixture
def opened(cache, tmp_path):
    """The vocabulary of an import, and the tokenizer that it came from."""
    models = []

    def open_style(style):
        folder = write_llama(tmp_path / style, style=style)
        models.append(NativeModel(resolve(folder), vocab_only=True))
        return models[-1].vocabulary, Tokenizer.from_file(str(folder / "tokenizer.json"))

    yield open_style
    for model in models:
        model.close()


@pytest.mark.parametrize("style", STYLES)
def test_each_kind_gives_the_ids_of_its_tokenizer_json(opened, monkeypatch, style):
    vocabulary, tokenizer = opened(style)
    texts = [*TEXTS, *SCRIPTS, *MORE]
    monkeypatch.setattr(tokenizer_json, "_PART", 3)
    for text in [*texts, " ".join(texts)]:
        expected = tokenizer.encode(text, add_special_tokens=False).ids
        assert vocabulary.tokenize(text, parse_special=True) == expected, text
    assert vocabulary.adds_bos == (style in ("llama3", "bert", "unigram"))


@pytest.mark.parametrize("style", STYLES)
def test_text_never_becomes_a_control_token(opened, style):
    vocabulary, _ = opened(style)
    markers = {t: id for t, id in vocabulary.control_tokens.items() if "unk" not in t.lower()}
    assert len(markers) > 1
    for text, token in markers.items():
        assert token not in vocabulary.tokenize(f"a {text} b{text}")
        assert vocabulary.tokenize(text, parse_special=True) == [token]


def test_an_added_token_for_indentation_is_written_as_spaces(opened):
    vocabulary, tokenizer = opened("gemma")
    assert vocabulary.piece(tokenizer.token_to_id("▁▁")) == b"  "


def test_the_description_stays_out_of_the_metadata(cache, tmp_path):
    info = read_gguf(resolve(write_llama(tmp_path / "m", style="unigram")))
    assert TOKENIZER_JSON not in info.metadata
    assert info.array_lengths[TOKENIZER_JSON] > 1000


def write_vocabulary(path, tokenizer, **keys):
    """A WordPiece vocabulary as the first release and llama.cpp's converter write it."""
    texts = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_tokenizer_model("bert")
    writer.add_token_list(texts[:4] + [t[2:] if t[:2] == "##" else f"▁{t}" for t in texts[4:]])
    writer.add_token_types([3] * 4 + [1] * (len(texts) - 4))
    writer.add_unk_token_id(1)
    for key, value in keys.items():
        writer.add_string(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_a_word_piece_file_without_a_description_gets_the_same_tokens(tmp_path):
    tokenizer = make_tokenizer("bert")
    path = write_vocabulary(tmp_path / "old.gguf", tokenizer)
    with closing(NativeModel(path, vocab_only=True)) as model:
        for text in [*TEXTS, *SCRIPTS, *MORE]:
            expected = tokenizer.encode(text, add_special_tokens=False).ids
            assert model.vocabulary.tokenize(text) == expected, text


@pytest.mark.parametrize(
    "described",
    [
        "{",
        '{"model": {"type": "WordLevel", "vocab": {"a": 9999}, "unk_token": "a"}}',
        '{"model": {"type": "WordLevel", "vocab": {}, "unk_token": "a"}}',
    ],
)
def test_a_damaged_description_is_a_model_error(tmp_path, described):
    keys = {TOKENIZER_JSON: described}
    path = write_vocabulary(tmp_path / "bad.gguf", make_tokenizer("bert"), **keys)
    with (
        closing(NativeModel(path, vocab_only=True)) as model,
        pytest.raises(ll.ModelError, match="tokenizer is damaged"),
    ):
        model.vocabulary.tokenize("a")


def test_minilm_tells_korean_words_apart():
    with ll.Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        sea, report = embedder.embed(["바다", "보도"])
        assert embedder.tokenize(["바다"]) == [[101, 1460, 30006, 29993, 30006, 102]]
    assert sea @ report < 0.99
