"""`Generate` and `Embed`, called as Ray calls them, and then by Ray."""

import contextlib
import datetime
import json
from unittest import mock

import numpy as np
import pytest
from pydantic import BaseModel

pytest.importorskip("ray")

import pandas as pd
import pyarrow as pa
from ray.data.block import BlockAccessor

import llamaloom as ll
from llamaloom.integrations.ray import Embed, Generate
from llamaloom.integrations.ray.columns import read_rows
from tests.support.tiny_encoders import write_bert

FORMATS = {
    "numpy": lambda data: {name: np.array(cells, object) for name, cells in data.items()},
    "pandas": pd.DataFrame,
    "pyarrow": pa.table,
}


class Verdict(BaseModel):
    good: bool


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert") / "bert.gguf", context_size=64)


@pytest.fixture(scope="module")
def generate(tiny_paths):
    options = {"max_tokens": 4, "context_size": 128, "threads": 1, "system": "Be brief."}
    with contextlib.closing(Generate(tiny_paths["attention"], prompt="Q: {q}", **options)) as made:
        yield made


@pytest.mark.parametrize("form", FORMATS)
def test_generate_adds_its_columns_and_keeps_a_failure_to_its_row(generate, form):
    batch = FORMATS[form]({"q": ["one", None, "x" * 200, "{two}"], "id": [1, 2, 3, 4]})
    answered = generate(batch)
    assert type(answered) is type(batch)
    found = pa.table(answered).to_pydict()
    one, two = (
        generate.llm.chat(f"Q: {q}", system="Be brief.", max_tokens=4) for q in ("one", "{two}")
    )
    assert found["id"] == [1, 2, 3, 4]
    assert found["output"] == [one.text, None, None, two.text]
    assert found["output_finish_reason"] == ["length", None, None, "length"]
    assert found["output_error"][0::3] == [None, None]
    assert "is null" in found["output_error"][1]
    assert "128" in found["output_error"][2]


def test_the_rows_of_a_batch_share_the_engines_steps(generate):
    before = generate.llm.stats().steps
    generate({"q": [f"question {i}" for i in range(32)]})
    assert generate.llm.stats().steps - before < 32 * 4 / 2


def test_an_empty_batch_has_the_same_schema(generate):
    empty, full = (generate(pa.table({"q": pa.array(q, pa.string())})) for q in ([], ["a"]))
    assert (len(empty), empty.schema) == (0, full.schema)


def test_a_schema_gives_json_text(tiny_paths):
    with contextlib.closing(Generate(tiny_paths["attention"], schema=Verdict, threads=1)) as made:
        (text,) = made({"text": ["Is it?"]})["output"].to_pylist()
    assert json.loads(text).keys() == {"good"}


def test_cells_of_any_type_become_text():
    cells = {
        "int": np.array([3]),
        "float": np.array([0.5], np.float32),
        "missing": np.array([np.nan]),
        "bytes": ["é".encode()],
        "list": [np.array([1, 2])],
        "struct": [{"a": np.int64(1), "on": datetime.date(2024, 1, 2)}],
        "time": np.array(["2024-01-02T03:04"], "datetime64[ns]"),
    }
    (row,) = read_rows(cells, cells, ())
    texts = ["3", "0.5", None, "é", "[1, 2]", '{"a": 1, "on": "2024-01-02"}', "2024-01-02 03:04:00"]
    assert list(row.data.values()) == texts
    good, bad = read_rows({"b": [b"ok", b"a\xff"]}, ["b"], ())
    assert (good.cell("b"), bad.error) == (
        "ok",
        "A cell holds bytes that are not UTF-8, at byte 1.",
    )


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"text": ["a"]}, "no column 'q'. It has 'text'"),
        ({"q": ["a"], "output": ["b"]}, "already has a column 'output'"),
        ({"q": "one row, as map gives"}, "Use map_batches"),
        (["a"], "Use map_batches"),
    ],
)
def test_data_that_no_row_could_pass_is_refused(generate, batch, message):
    with pytest.raises(ll.InputError, match=message):
        generate(batch)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_token": 3}, TypeError, "Did you mean 'max_tokens'"),
        ({"temperature": -1}, ll.InputError, "temperature"),
        ({"prompt": "no column"}, ll.InputError, "names no column"),
        ({"logprobs": 3}, ll.InputError, "no column for logprobs"),
        ({"output": ""}, ll.InputError, "output must be"),
    ],
)
def test_bad_options_fail_before_any_row(tiny_paths, options, error, message):
    with pytest.raises(error, match=message):
        Generate(tiny_paths["attention"], **options)


@pytest.mark.parametrize("form", FORMATS)
def test_embed_gives_a_failed_row_nan_and_an_error(bert, form):
    with contextlib.closing(Embed(bert, dimensions=8, threads=1)) as embed:
        found = pa.table(embed(FORMATS[form]({"text": ["a", "x" * 99, None, "b"]})))
        expected = embed.embedder.embed(["a", "b"], dimensions=8)
    vectors = np.array(found["embedding"].to_pylist(), float)
    np.testing.assert_allclose(vectors[[0, 3]], expected, atol=1e-3)
    assert np.isnan(vectors[1:3]).all()
    fine, long, null, _ = found["embedding_error"].to_pylist()
    assert (fine, "truncate=True" in long, "is null" in null) == (None, True, True)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("embeds_first", [False, True])
def test_blocks_have_one_schema_after_two_stages_whichever_rows_failed(
    generate, bert, form, embeds_first
):
    with contextlib.closing(Embed(bert, column="q", threads=1)) as embed:

        def schema(texts):
            block = pa.table({"q": texts})
            for stage in (embed, generate) if embeds_first else (generate, embed):
                batch = BlockAccessor.for_block(block).to_batch_format(form)
                block = BlockAccessor.batch_to_block(stage(batch))
            return BlockAccessor.for_block(block).to_arrow().schema

        good, bad = "one", "x" * 200
        assert schema([good]) == schema([good, bad]) == schema([bad])


def test_other_columns_of_nulls_are_not_taken_for_text(generate):
    batch = {"q": ["a"], "tags": np.array([None]), "x": [1.0], "x_error": np.array([np.nan])}
    answered = generate(batch)
    assert all(answered[name] is batch[name] for name in batch)


@pytest.mark.ray
def test_a_pipeline_generates_and_embeds_with_as_many_threads_as_cpus(
    cluster, tiny_paths, bert, tmp_path
):
    import pyarrow.parquet
    import ray.data

    class Counted(Generate):
        def __init__(self, **options):
            with mock.patch("llamaloom.integrations.ray.data.LLM", wraps=ll.LLM) as opened:
                super().__init__(**options)
            self.threads = opened.call_args.kwargs["threads"]

        def __call__(self, batch):
            return {**super().__call__(batch), "threads": [self.threads] * len(batch["text"])}

    texts = ["x" * 200 if i == 3 else f"row {i}" for i in range(6)]
    # A block for each row, so each of our text columns is all null in some blocks only.
    data = ray.data.from_arrow([pa.table({"id": [i], "text": [t]}) for i, t in enumerate(texts)])
    each = {"batch_size": 1, "compute": ray.data.ActorPoolStrategy(size=1)}
    options = {"source": tiny_paths["attention"], "max_tokens": 3, "context_size": 128}
    data = data.map_batches(Counted, fn_constructor_kwargs=options, **each)
    data = data.map_batches(Embed, fn_constructor_args=[bert], **each)
    data.materialize().write_parquet(tmp_path)

    # This refuses files whose schemas differ, in whatever order they come.
    table = pa.concat_tables(map(pyarrow.parquet.read_table, tmp_path.iterdir())).sort_by("id")
    found, good = table.to_pydict(), texts[:3] + texts[4:]
    with ll.LLM(tiny_paths["attention"], threads=1) as llm, ll.Embedder(bert) as embedder:
        expected = [result.text for result in llm.map(good, max_tokens=3)]
        vectors = embedder.embed(good)
    assert found["output"] == [*expected[:3], None, *expected[3:]]
    assert [i for i, error in enumerate(found["output_error"]) if error] == [3]
    np.testing.assert_allclose(np.delete(found["embedding"], 3, axis=0), vectors, atol=1e-3)
    assert set(found["threads"]) == {1}
