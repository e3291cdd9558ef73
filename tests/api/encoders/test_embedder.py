import random

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose

import llamaloom as ll
from llamaloom.host import reservations
from tests.api.encoders.plain_bert import hidden_states
from tests.support.reference import reference_values
from tests.support.tiny_encoders import write_bert
from tests.support.tiny_models import BOS, EOS, KINDS, WIDTH, write_model

CLOSE = {"atol": 3e-3}


@pytest.fixture(scope="module", params=["encoder", "decoder"])
def embedder(request, files):
    with ll.Embedder(files[request.param], threads=1) as embedder:
        yield embedder


def words(count, seed=0):
    return "".join(random.Random(seed).choices("abcdefg ", k=count))


def test_packed_texts_keep_their_order_and_equal_their_solo_vectors(embedder):
    texts = [words(1 + n % 30, n) for n in range(300)]
    texts[100:100] = [words(400), "", words(900)]
    before = embedder.stats()
    vectors = embedder.embed(texts)
    after = embedder.stats()
    assert (vectors.shape, vectors.dtype) == ((303, WIDTH), np.float32)
    assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert_allclose(vectors, [embedder.embed(text) for text in texts], **CLOSE)
    tokens = sum(map(len, embedder.tokenize(texts)))
    assert after.computed_tokens - before.computed_tokens == tokens
    assert after.steps - before.steps <= tokens // 256 + 2


def test_no_texts_give_an_empty_array(embedder):
    assert embedder.embed([]).shape == (0, WIDTH)
    assert embedder.embed(iter(()), dimensions=8).shape == (0, 8)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_vectors_match_a_bert_written_in_numpy(files, pooling):
    states = hidden_states(files["encoder"], [BOS, *b"green tea", EOS])
    expected = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling]
    with ll.Embedder(files["encoder"], pooling=pooling, threads=1) as embedder:
        assert_allclose(embedder.embed(["x", "green tea"], normalize=False)[1], expected, atol=0.02)
        assert_allclose(embedder.embed_tokens(["x", "green tea"])[1], states, atol=0.02)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("cpu_sizes")
def test_a_decoder_reads_a_long_text_in_pieces_to_the_same_vector(tmp_path, kind, pooling):
    texts = [words(600), "ab", "cdefg"]
    with ll.Model(write_model(tmp_path / "m.gguf", kind)) as model:
        pieces = ll.Embedder(model, pooling=pooling, threads=1)
        whole = ll.Embedder(model, pooling=pooling, threads=1, batch_size=1024)
        assert_allclose(pieces.embed(texts), [whole.embed(text) for text in texts], **CLOSE)
        assert (pieces.stats().steps, whole.stats().steps) == (3 + 1, 3)
        assert pieces.embed_tokens(texts)[0].shape == (601, WIDTH)


def test_a_cut_vector_is_scaled_to_unit_length_again(embedder):
    head = embedder.embed("tea", normalize=False)[:8]
    assert_allclose(embedder.embed("tea", dimensions=8), head / np.linalg.norm(head), atol=1e-6)


def test_a_text_past_the_limit_is_refused_before_any_work_unless_it_may_be_cut(embedder):
    long, before = words(2000), embedder.stats()
    with pytest.raises(ll.ContextOverflowError, match=r"Text 1 has 2,00\d tokens .* 1,024"):
        embedder.embed(["short", long])
    assert embedder.stats() == before
    fitting = long[: 1024 - len(embedder.tokenize([""])[0])]
    assert embedder.tokenize([long], truncate=True) == embedder.tokenize([fitting])
    assert_allclose(embedder.embed(long, truncate=True), embedder.embed(fitting), atol=1e-6)


def test_token_ids_are_read_as_they_are(embedder):
    (tokens,) = embedder.tokenize(["tea"])
    assert_allclose(
        embedder.embed([tokens, np.array(tokens)]), embedder.embed(["tea"] * 2), **CLOSE
    )
    assert embedder.tokenize([[1, 2]]) == [[1, 2]]


def test_a_special_token_in_a_text_stays_text(embedder):
    assert embedder.tokenize(["a</s>b"])[0].count(EOS) == 1


def test_prefixes_and_the_tuned_length_come_from_the_file(tmp_path):
    metadata = {"query_prefix": "q:", "document_prefix": "d:", "max_length": 16}
    path = write_bert(
        tmp_path / "m.gguf", metadata={f"llamaloom.{k}": v for k, v in metadata.items()}
    )
    with ll.Model(path) as model:
        plain, tuned = ll.Embedder(model), ll.Embedder(model, max_length="tuned", query_prefix="")
        assert plain.tokenize(["x"]) == tuned.tokenize(["x"]) == [[BOS, *b"d:x", EOS]]
        assert plain.tokenize(["x"], role="query") == [[BOS, *b"q:x", EOS]]
        assert tuned.tokenize(["x"], role="query") == [[BOS, *b"x", EOS]]
        assert (plain.max_length, tuned.max_length) == (512, 16)


def test_the_default_prompt_and_width_are_those_of_a_call_that_names_none(tmp_path):
    metadata = {"default_prefix": "a:", "document_prefix": "d:", "dimensions": 8}
    path = write_bert(
        tmp_path / "m.gguf", metadata={f"llamaloom.{k}": v for k, v in metadata.items()}
    )
    with ll.Model(path) as model:
        plain, bare = ll.Embedder(model), ll.Embedder(model, document_prefix="")
        whole = bare.embed("a:x", dimensions=WIDTH, normalize=False)
        assert_allclose(plain.embed("x", normalize=False), whole[:8], **CLOSE)
        assert (plain.dimensions, plain.embed([]).shape) == (8, (0, 8))
        assert plain.embed_tokens(["x"])[0].shape == (5, WIDTH)
        assert plain.tokenize(["x"], role="document") == [[BOS, *b"d:x", EOS]]


@pytest.mark.parametrize(("max_length", "kept"), [(None, 14), (512, 100), (8, 6)])
def test_truncate_cuts_to_the_tuned_length_unless_a_length_is_given(tmp_path, max_length, kept):
    path = write_bert(tmp_path / "m.gguf", metadata={"llamaloom.max_length": 16})
    with ll.Embedder(path, max_length=max_length) as embedder:
        assert embedder.tokenize(["x" * 100], truncate=True) == [[BOS, *b"x" * kept, EOS]]


@pytest.mark.parametrize(
    ("file", "name", "query", "document"),
    [
        ("F16", "e5-small-v2", b"query: ", b"passage: "),
        ("m", "Multilingual E5 Large", b"query: ", b"passage: "),
        ("nomic-embed-text-v1.5.Q8_0", "", b"search_query: ", b"search_document: "),
        ("m", "snowflake-arctic-embed-l-v2.0", b"query: ", b""),
        ("m", "all-MiniLM-L6-v2", b"", b""),
    ],
)
def test_a_role_gets_the_prefix_that_the_model_card_gives(tmp_path, file, name, query, document):
    path = write_bert(tmp_path / f"{file}.gguf", metadata={"general.name": name})
    with ll.Embedder(path) as embedder:
        found = [embedder.tokenize(["x"], role=role) for role in ("query", "document", None)]
    assert found == [[[BOS, *prefix, *b"x", EOS]] for prefix in (query, document, b"")]


def test_a_text_past_the_limit_can_be_tokenized(embedder):
    (tokens,) = embedder.tokenize(["x" * 2000])
    assert tokens.count(ord("x")) == 2000
    with pytest.raises(ll.ContextOverflowError):
        embedder.embed([tokens])


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ([[-1]], {}, "-1"),
        ([[260]], {}, "260"),
        ([[]], {}, "no token ids"),
        (["a", None], {}, "Text 1 must be text"),
        ([1, 2], {}, "list of token ids"),
        ([b"a"], {}, "must be text"),
        (["\ud800"], {}, "surrogate"),
        (None, {}, "must be a list"),
        ({"a", "b"}, {}, "must be a list"),
        (["a"], {"dimensions": 65}, "from 1 to 64"),
        (["a"], {"role": "passage"}, "role"),
    ],
)
def test_bad_input_is_named_and_the_next_call_works(embedder, texts, options, cause):
    with pytest.raises(ll.InputError, match=cause):
        embedder.embed(texts, **options)
    assert embedder.embed("a").shape == (WIDTH,)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "max"},
        {"max_length": 5000},
        {"batch_size": 0},
        {"threads": 0},
        {"query_prefix": 1},
    ],
)
def test_a_bad_option_is_named(files, options):
    with pytest.raises(ll.InputError, match=next(iter(options))):
        ll.Embedder(files["encoder"], **options)


def test_a_model_of_another_kind_is_refused_with_the_remedy(files, tmp_path):
    with pytest.raises(ll.ModelError, match="Reranker"):
        ll.Embedder(files["cross-encoder"])
    with pytest.raises(ll.ModelError, match="pooling="):
        ll.Embedder(write_model(tmp_path / "chat.gguf"))
    with pytest.raises(ll.ModelError, match="vocab_only"):
        ll.Embedder(ll.Model(files["encoder"], vocab_only=True))
    with ll.Embedder(write_bert(tmp_path / "late.gguf", pooling="none"), threads=1) as embedder:
        assert embedder.embed_tokens(["ab"])[0].shape == (4, WIDTH)
        with pytest.raises(ll.ModelError, match="embed_tokens"):
            embedder.embed(["ab"])


@pytest.mark.cpu
def test_a_long_text_that_memory_cannot_hold_fails_alone(files, monkeypatch):
    with ll.Embedder(files["encoder"], threads=1) as embedder:
        expected = embedder.embed("a")
        monkeypatch.setattr(reservations, "available_ram", lambda: 0)
        with pytest.raises(ll.InsufficientMemoryError, match="1,024 tokens"):
            embedder.embed(words(900))
        assert_allclose(embedder.embed("a"), expected)


def test_damaged_weights_give_an_error_and_not_nan(tmp_path):
    path = write_bert(tmp_path / "m.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.1.layer_output_norm.bias"][0] = np.nan
    with ll.Embedder(path, threads=1) as embedder, pytest.raises(ll.ModelError, match="not finite"):
        embedder.embed("a")


def test_minilm_matches_transformers():
    reference = reference_values()["embed"]
    texts, expected = zip(*((c["text"], c["vector"]) for c in reference["cases"]), strict=True)
    with ll.Embedder(reference["model"], threads=1) as embedder:
        assert (embedder.embed(texts) * expected).sum(axis=1).min() > 0.9999
        assert embedder.embed("word " * 398).shape == (384,)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_decoder_pools_as_its_token_vectors_say(tiny_models, kind, pooling):
    texts = ["a", "two words", "x y " * 90]
    with ll.Embedder(tiny_models[kind], pooling=pooling, batch_size=128, threads=1) as embedder:
        pooled = embedder.embed(texts, normalize=False)
        rows = embedder.embed_tokens(texts)
        again = embedder.embed(texts, normalize=False)
    pick = {"mean": lambda each: each.mean(axis=0), "cls": lambda each: each[0]}
    expected = list(map(pick.get(pooling, lambda each: each[-1]), rows))
    np.testing.assert_allclose([pooled, again], [expected, expected], atol=0.02)
