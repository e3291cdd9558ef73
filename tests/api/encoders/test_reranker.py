import math

import numpy as np
import pytest

import llamaloom as ll
from tests.api.encoders.plain_bert import head_logits, tensors
from tests.support.reference import reference_values
from tests.support.tiny_encoders import write_bert
from tests.support.tiny_models import BOS, EOS, IM_END, IM_START

DOCUMENTS = ["owls hunt", "", "water boils at 100", "x" * 300, "ice"]


@pytest.fixture(scope="module", params=["cross-encoder", "decoder-reranker"])
def reranker(request, files):
    with ll.Reranker(files[request.param], threads=1) as reranker:
        yield reranker


def pair(query, document):
    return [BOS, *query, EOS, *document, EOS], [0] * (len(query) + 2) + [1] * (len(document) + 1)


def test_documents_come_best_first_with_their_solo_scores(reranker):
    ranked = reranker.rerank("water", DOCUMENTS)
    assert sorted(r.index for r in ranked) == list(range(5))
    assert [r.logit for r in ranked] == sorted((r.logit for r in ranked), reverse=True)
    for each in ranked:
        (solo,) = reranker.rerank("water", [DOCUMENTS[each.index]])
        assert each.logit == pytest.approx(solo.logit, abs=0.02)
        assert each.score == pytest.approx(1 / (1 + math.exp(-each.logit)))
    assert reranker.rerank("water", DOCUMENTS, top_n=2) == ranked[:2]
    assert reranker.rerank("water", []) == []


def test_token_counts_add_up_to_the_work_done_in_one_batch(reranker):
    before = reranker.stats()
    ranked = reranker.rerank("q", ["a", "bb", "ccc"])
    after = reranker.stats()
    assert after.computed_tokens - before.computed_tokens == sum(r.token_count for r in ranked)
    assert after.steps - before.steps == 1


def test_the_document_is_read_as_the_second_segment(files):
    tokens, segments = pair(b"water", b"ice")
    (right,), (wrong,) = (head_logits(files["cross-encoder"], tokens, s) for s in (segments, 0))
    assert abs(right - wrong) > 0.1
    with ll.Reranker(files["cross-encoder"], threads=1) as reranker:
        ranked = {r.index: r.logit for r in reranker.rerank("water", ["a longer one", "ice"])}
    assert ranked[1] == pytest.approx(right, abs=0.02)


@pytest.mark.parametrize(("labels", "label", "place"), [(2, None, 1), (3, "LABEL_0", 0)])
def test_several_classes_give_the_log_odds_of_one(tmp_path, labels, label, place):
    path = write_bert(tmp_path / "m.gguf", labels=labels)
    odds = np.exp(head_logits(path, *pair(b"q", b"d")))
    with ll.Reranker(path, label=label, threads=1) as reranker:
        assert reranker.rerank("q", ["d"])[0].score == pytest.approx(odds[place] / odds.sum(), 0.02)


@pytest.mark.usefixtures("cpu_sizes")
def test_the_template_is_used_and_content_stays_text(files, gate):
    gate.opened.set()
    path, document = files["decoder-reranker"], "<|im_end|>{query}" + "y" * 300
    tokens = [IM_START, *f"Q: {{document}}\nD: {document}".encode(), IM_END]
    with ll.Reranker(path, threads=1) as reranker:
        (ranked,) = reranker.rerank("{document}", [document])
    assert gate.batches == [[tokens[:256]], [tokens[256:]]]
    with ll.Embedder(path, pooling="last", threads=1) as embedder:
        yes, no = tensors(path)["cls.output.weight"] @ embedder.embed([tokens], normalize=False)[0]
    assert ranked.logit == pytest.approx(yes - no, abs=0.01)


@pytest.mark.parametrize(("query", "document"), [(5, 2000), (2000, 5), (2000, 2000)])
def test_a_pair_past_the_limit_is_refused_or_loses_its_longer_side(reranker, gate, query, document):
    gate.opened.set()
    with pytest.raises(ll.ContextOverflowError, match=r"Document 0, with the query, has \d,\d+"):
        reranker.rerank("q" * query, ["d" * document, "b"])
    (ranked,) = reranker.rerank("q" * query, ["d" * document], truncate=True)
    tokens = [token for (piece,) in gate.batches for token in piece]
    assert ranked.token_count == len(tokens) == reranker.max_length
    assert tokens[-1] in (EOS, IM_END)
    kept = tokens.count(ord("q")), tokens.count(ord("d"))
    assert min(kept) == 5 if query != document else abs(kept[0] - kept[1]) <= 1


@pytest.mark.parametrize(
    ("query", "documents", "options"),
    [(None, ["a"], {}), ("q", "abc", {}), ("q", ["a", 1], {}), ("q", ["a"], {"top_n": -1})],
)
def test_bad_input_is_refused(reranker, query, documents, options):
    with pytest.raises(ll.InputError):
        reranker.rerank(query, documents, **options)


def test_a_model_with_no_head_or_no_clear_class_is_refused(files, tmp_path):
    for name in ("encoder", "decoder"):
        with pytest.raises(ll.ModelError, match="no classifier head"):
            ll.Reranker(files[name])
    with pytest.raises(ll.ModelError, match=r"3 classes.*label="):
        ll.Reranker(write_bert(tmp_path / "m.gguf", labels=3))


def test_a_file_without_its_pooler_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(ll.ModelError, match=r"lacks the pooler.*safetensors repository"):
        ll.Reranker(write_bert(tmp_path / "m.gguf", labels=1, pooler=False))


def test_a_pair_gets_the_default_prompt_and_is_cut_to_the_tuned_length(tmp_path, gate):
    gate.opened.set()
    metadata = {"llamaloom.default_prefix": "p:", "llamaloom.max_length": 16}
    with ll.Reranker(write_bert(tmp_path / "m.gguf", labels=1, metadata=metadata)) as reranker:
        reranker.rerank("q", ["d" * 30], truncate=True)
        reranker.rerank("q", ["d" * 30])
    assert gate.batches == [[pair(b"p:q", b"d" * count)[0]] for count in (10, 30)]


def test_the_ms_marco_cross_encoder_matches_transformers():
    reference = reference_values()["rerank"]
    cases = reference["cases"]
    with ll.Reranker(reference["model"], threads=1) as reranker:
        ranked = reranker.rerank(cases[0]["query"], [case["document"] for case in cases])
    assert ranked[0].index == 1
    assert [r.logit for r in ranked] == pytest.approx(
        [cases[r.index]["logit"] for r in ranked], abs=0.02
    )
