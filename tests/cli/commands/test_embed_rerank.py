import numpy as np
import pytest
from numpy.testing import assert_allclose

import llamaloom as ll
from llamaloom.bulk.jobs import embed_rerank
from llamaloom.cli.meter import Meter
from tests.cli.row_jobs import invoke, records
from tests.support.tiny_encoders import write_bert

TEXTS = ["owls hunt", "x" * 600, "Café", "water boils", "ice"]
GOOD = [0, 2, 3, 4]
TABLE = "id,Body\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("embed") / "tiny.gguf")


@pytest.fixture
def embed(model, monkeypatch):
    monkeypatch.setattr(embed_rerank, "CHUNK_ROWS", 3)
    return ("embed", "-m", model, "--threads", "1", "--column", "body")


@pytest.fixture
def rerank(tmp_path, monkeypatch):
    monkeypatch.setattr(embed_rerank, "CHUNK_ROWS", 3)
    path = write_bert(tmp_path / "cross.gguf", labels=1)
    return ("rerank", "-m", path, "--threads", "1", "--column", "body", "--query", "water")


def test_a_matrix_keeps_row_numbers_by_giving_a_failed_row_nan(embed, model, tmp_path):
    result = invoke(*embed, "-o", tmp_path / "out.npy", stdin=TABLE)
    matrix = np.load(tmp_path / "out.npy")
    with ll.Embedder(model, threads=1) as embedder:
        assert_allclose(matrix[GOOD], embedder.embed([TEXTS[n] for n in GOOD]), atol=3e-3)
    assert matrix.dtype == np.float32 and np.isnan(matrix[1]).all()
    assert "1 row failed. Row 1: The text has 602 tokens" in result.stderr
    assert "--truncate" in result.stderr


def test_options_reach_the_embedder(embed, model):
    options = ["--truncate", "--max-length", 8, "--dimensions", 4, "--no-normalize"]
    result = invoke(*embed, *options, "--pooling", "cls", "--prefix", "q:", stdin=TABLE)
    with ll.Embedder(model, pooling="cls", document_prefix="q:", max_length=8) as embedder:
        expected = embedder.embed(TEXTS, truncate=True, dimensions=4, normalize=False)
    assert_allclose([record["embedding"] for record in records(result)], expected, atol=3e-3)


def test_json_lines_are_resumed_unless_a_setting_changed(embed, tmp_path):
    out = tmp_path / "out.jsonl"
    invoke(*embed, "-o", out, stdin=TABLE)
    out.write_bytes(out.read_bytes()[:-100])
    with pytest.raises(ll.StateError, match="dimensions"):
        invoke(*embed, "-o", out, "--resume", "--dimensions", 8, stdin=TABLE)
    assert "Finished 1 row " in invoke(*embed, "-o", out, "--resume", stdin=TABLE).stderr
    assert [record["index"] for record in records(out) if "embedding" in record] == GOOD


def test_an_empty_input_gives_an_empty_matrix(embed, tmp_path):
    invoke(*embed, "-o", tmp_path / "out.npy", stdin="")
    assert np.load(tmp_path / "out.npy").shape == (0, 64)


@pytest.mark.parametrize("name", ["embed", "rerank"])
def test_a_whole_output_is_replaced_only_when_asked_and_finished(request, tmp_path, name):
    out = tmp_path / "folder" / "out.npy"
    out.parent.mkdir()
    out.write_text("precious")
    command = (*request.getfixturevalue(name), "-o", out)
    with pytest.raises(ll.InputError, match="--overwrite"):
        invoke(*command, stdin=TABLE)
    with pytest.raises(ll.InputError, match="no column"):
        invoke(*command, "--overwrite", stdin="a,b\n1,2\n")
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "precious"
    invoke(*command, "--overwrite", stdin=TABLE)
    assert out.stat().st_size > 500


def test_rows_are_ranked_across_chunks_with_failures_last(rerank):
    with ll.Reranker(rerank[2], threads=1) as reranker:
        expected = reranker.rerank("water", [TEXTS[n] for n in GOOD])
    *ranked, failed = records(invoke(*rerank, stdin=TABLE))
    assert [record["input"]["Body"] for record in ranked] == [
        TEXTS[GOOD[r.index]] for r in expected
    ]
    assert_allclose([record["score"] for record in ranked], [r.score for r in expected], atol=0.01)
    assert failed["index"] == 1 and "--truncate" in failed["error"]
    assert records(invoke(*rerank, "--top", 2, stdin=TABLE)) == ranked[:2]


def test_progress_counts_only_this_runs_rows_in_its_rate(capsys):
    now = [0.0]
    with Meter(1000, done=500, clock=lambda: now[0]) as meter:
        for index in range(20):
            now[0] += 0.5
            meter.count({"index": index, **({} if index else {"error": "bad"})})
    assert capsys.readouterr().err == "520/1,000 rows, 2.0 rows/s, 4m 00s left, 1 failed\n"
