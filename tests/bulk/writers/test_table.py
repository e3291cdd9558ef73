import contextlib
import csv
import errno
import json
import tempfile
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaloom.bulk.readers.reader import Source
from llamaloom.bulk.rows import Row
from llamaloom.bulk.writers import layout
from llamaloom.bulk.writers.layout import Answers
from llamaloom.bulk.writers.table import Table, TableJournal
from llamaloom.errors import InputError, StateError

SOURCE = Source(path=None, columns=("text",))
TEXT = Answers(keys={"text": "string"})


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def written(path, records, answers=TEXT):
    Table(path, SOURCE, answers).write(path, lambda: records)
    return read(path)


def run(path, mode, count=5, only=None, source=SOURCE):
    """Do the rows in `only` and stop, or do them all and finish. Returns those that were to do."""
    with contextlib.closing(TableJournal(Table(path, source, TEXT), mode)) as journal:
        rows, pending = (Row(n, {"n": str(n)}) for n in range(count)), 0
        for row in journal.start({}, rows, digest=None):
            pending += 1
            if only is None or row.index in only:
                journal.write({"index": row.index, "input": row.data, "text": "a"})
        if only is None:
            journal.finish()
    return pending


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "\n=1", "＝1", "-1-1"]
)
def test_a_formula_stays_text_in_a_name_an_input_and_an_answer(tmp_path, text):
    (row,) = written(tmp_path / "t.csv", [{"input": {text: text}, "text": text}])
    assert row == {f"'{text}": f"'{text}", "output": f"'{text}", "error": ""}
    (row,) = written(tmp_path / "t.parquet", [{"input": {text: text}, "text": text}])
    assert row == {text: text, "output": text, "error": None}


@pytest.mark.parametrize("value", [-5, "-5", "+1.5", "-1,5", "-1e-3", "-5%", "a=b", "it's", "é\nb"])
def test_numbers_and_plain_text_are_left_alone(tmp_path, value):
    assert written(tmp_path / "t.csv", [{"input": {"a": value}}])[0]["a"] == str(value)


def test_late_columns_and_unreadable_rows_lose_nothing(tmp_path):
    records = [
        {"input": {"Error": "x"}, "text": "a"},
        {"input": "{oops", "error": "bad"},
        {"input": {"output": "y", "input": "z"}, "text": "b"},
    ]
    assert [
        {k: v for k, v in row.items() if v} for row in written(tmp_path / "t.csv", records)
    ] == [
        {"Error": "x", "output_output": "a"},
        {"output_input": "{oops", "output_error": "bad"},
        {"output": "y", "input": "z", "output_output": "b"},
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, "", 2.5], [1.0, None, 2.5]),
        ([1, "a", True], ["1", "a", "true"]),
        ([2**60 + 1, 1], [2**60 + 1, 1]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([2**70], [str(2**70)]),
        ([{"a": [1]}, {"b": {}}], [{"a": [1], "b": None}, {"a": None, "b": "{}"}]),
    ],
)
def test_a_parquet_column_has_the_type_that_holds_all_its_values(tmp_path, values, expected):
    rows = written(tmp_path / "t.parquet", [{"input": {"a": value}} for value in values])
    assert repr([row["a"] for row in rows]) == repr(expected)


def test_a_field_has_its_declared_type_though_every_row_failed(tmp_path):
    fields = {"n": {"type": "number"}, "all": {"type": "array", "items": {"type": "integer"}}}
    answers = Answers(keys={"value": None}, schema={"properties": fields})
    written(tmp_path / "t.parquet", [{"input": {"a": "b"}, "error": "bad"}], answers)
    assert pq.read_schema(tmp_path / "t.parquet").types[1:3] == [pa.float64(), pa.list_(pa.int64())]


NAMES = st.sampled_from(["a", "A", "", "output", "error", "input", "=a", "'=a", "a.b"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2**53 + 1, -(2**63), 2**64, 0.5, "", "a", '"\n,', "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
INPUTS = st.dictionaries(NAMES, VALUES, max_size=3) | st.just("?")


@settings(max_examples=100)
@given(st.lists(st.fixed_dictionaries({"input": INPUTS, "value": VALUES}), max_size=4))
def test_any_records_give_a_table_with_a_row_for_each(records):
    before = json.dumps(records)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("t.csv", "t.parquet"):
            rows = written(Path(folder, name), records, Answers(keys={"value": None}))
            assert len(rows) == len(records)
    assert json.dumps(records) == before


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sets(st.integers(0, 7)), st.integers(0, 90)), max_size=4))
def test_any_stops_and_torn_writes_end_in_the_same_table(stops):
    with tempfile.TemporaryDirectory() as folder:
        path, journal = Path(folder, "t.csv"), Path(folder, "t.csv.rows")
        for only, torn in stops:
            run(path, "resume", 8, only)
            journal.write_bytes(journal.read_bytes()[: -torn or None])
        run(path, "resume", 8)
        assert [row["n"] for row in read(path)] == list("01234567")


def test_an_older_table_stays_until_the_job_that_replaces_it_is_finished(tmp_path):
    (path := tmp_path / "t.csv").write_text("older")
    run(path, "overwrite", only=[1])
    assert path.read_text() == "older"
    assert run(path, "resume") == 4
    assert run(path, "resume", 7) == 2 and len(read(path)) == 7


def test_a_table_that_cannot_be_written_costs_no_row(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space")

    with monkeypatch.context() as patch, pytest.raises(StateError, match="5 rows are safe"):
        patch.setattr(Table, "write", full)
        run(tmp_path / "t.csv", "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.csv.rows", "t.csv.rows.job"]
    assert run(tmp_path / "t.csv", "resume") == 0 and len(read(tmp_path / "t.csv")) == 5


def test_a_parquet_input_that_changed_meanwhile_is_not_copied(tmp_path):
    pq.write_table(pa.table({"text": ["a"]}), path := tmp_path / "in.parquet")
    table = Table(tmp_path / "t.parquet", Source(path=path, columns=("text",)), TEXT)
    pq.write_table(pa.table({"text": ["other", "rows"]}), path)
    with pytest.raises(StateError, match="changed"):
        table.write(table.path, list)


def test_too_many_columns_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_COLUMNS", 3)
    with pytest.raises(InputError, match="more than 3 different columns"):
        written(tmp_path / "t.csv", [{"input": {str(n): n}} for n in range(9)])


def test_a_table_takes_no_more_memory_for_more_rows(tmp_path):
    def peak(count):
        tracemalloc.start()
        try:
            run(tmp_path / "t.csv", "overwrite", count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300) + 150_000 > peak(3000)
