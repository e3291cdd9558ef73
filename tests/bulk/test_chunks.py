"""Rows that are large are held a few at a time, in each reader, worker and writer."""

import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import llamaloom as ll
from llamaloom.bulk import chunks
from llamaloom.bulk.jobs import generate
from llamaloom.bulk.jobs.embed_rerank import encode_rows
from llamaloom.bulk.readers.reader import Source
from llamaloom.bulk.rows import Row
from llamaloom.bulk.writers.layout import Answers
from llamaloom.bulk.writers.table import Table

SIZE = 100_000


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2 * SIZE)
    monkeypatch.setattr(generate, "_HELD_BYTES", 2 * SIZE)


def large_rows(count):
    return (Row(n, {"text": "a", "image": {"bytes": f"{n:{SIZE}}"}}) for n in range(count))


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_ten_times_the_rows_take_no_more_memory_from_parquet_to_a_table(tmp_path, output):
    def peak(count):
        path = tmp_path / "in.parquet"
        pq.write_table(pa.Table.from_pylist([row.data for row in large_rows(count)]), path)
        source = Source(path=path, columns=("text",))
        table = Table(tmp_path / output, source, Answers(keys={"n": "integer"}))
        tracemalloc.start()
        try:
            table.write(
                table.path,
                lambda: encode_rows(source.rows(), "text", lambda t: [{"n": 1}] * len(t)),
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10) + 10 * SIZE > peak(100)


def test_batch_reads_large_rows_only_a_few_ahead_and_answers_them_all(tiny_paths):
    read = []
    rows = (read.append(row.index) or row for row in large_rows(9))
    with ll.LLM(tiny_paths["attention"], threads=1) as llm:
        answers = generate.Task(prompt="{text}", sampling={"max_tokens": 30}).answer(llm, rows)
        ahead = [len(read) - record["index"] for record in answers]
    assert (len(ahead), max(ahead)) == (9, 2)
