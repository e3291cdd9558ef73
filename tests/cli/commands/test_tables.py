"""Tables as the output of batch, embed and rerank."""

import csv
import datetime
import json
import os
import stat
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import llamaloom as ll
from llamaloom.bulk.jobs import embed_rerank
from llamaloom.bulk.journal import Journal
from llamaloom.bulk.readers.reader import Source
from llamaloom.cli import row_jobs
from llamaloom.host.files import mode_within
from tests.cli.row_jobs import PROGRAM, invoke, records
from tests.support.tiny_encoders import write_bert
from tests.support.tiny_models import write_model

TYPED = pa.table(
    {
        "id": pa.array([1, 2, None], pa.int8()),
        "text": ["owls", None, "water boils"],
        "when": pa.array([1, 2, 3], pa.timestamp("ns", "UTC")),
        "price": [Decimal("1.50"), None, Decimal("2.25")],
        "day": [datetime.date(2024, 1, 2)] * 3,
        "blob": [b"\xff", b"", None],
        "tag": pa.array(["a", "b", "a"]).dictionary_encode(),
    }
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    return {
        "batch": write_model(folder / "tiny.gguf", context_size=512),
        "embed": write_bert(folder / "bert.gguf"),
        "rerank": write_bert(folder / "cross.gguf", labels=1),
    }


@pytest.fixture
def job(models, tmp_path, monkeypatch):
    """Each command's arguments, in a folder with in.csv."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("id,text\n" + "".join(f"{n},row {n}\n" for n in range(6)))
    own = {"batch": ("-p", "Say {text}", "--max-tokens", "4"), "rerank": ("--query", "water")}
    return {
        name: (name, "-m", str(path), "--threads", "1", *own.get(name, ()))
        for name, path in models.items()
    }


def rows(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    if name.endswith(".xlsx"):
        header, *rest = openpyxl.load_workbook(name).active.values
        return [dict(zip(header, cells, strict=True)) for cells in rest]
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if name.endswith("tsv") else ","))


@pytest.mark.parametrize("name", ["out.csv", "OUT.CSV", "out.tsv", "out.parquet", "out.xlsx"])
def test_the_answer_stands_beside_the_inputs_columns(job, name):
    asked = (*job["batch"], "in.csv", "--choices", "yes,no")
    invoke(*asked, "-o", name)
    error = None if name.endswith(("parquet", "xlsx")) else ""
    assert rows(name) == [
        {**record["input"], "output": record["value"], "error": error}
        for record in records(invoke(*asked))
    ]


def test_a_schemas_fields_are_typed_columns_that_leave_the_input_its_names(job, tmp_path):
    fields = {"id": {"const": 7}, "ok": {"const": True}, "tags": {"const": ["a"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    (tmp_path / "s.json").write_text(json.dumps(schema))
    asked = (*job["batch"], "in.csv", "--schema", "s.json", "--max-tokens", 99)
    invoke(*asked, "-o", "out.parquet")
    invoke(*asked, "-o", "out.csv")
    assert list(rows("out.csv")[0]) == ["id", "text", "output_id", "ok", "tags", "error"]
    assert list(rows("out.csv")[0].values()) == ["0", "row 0", "7", "true", '["a"]', ""]
    assert list(rows("out.parquet")[0].values()) == ["0", "row 0", 7, True, ["a"], None]


def test_parquet_keeps_its_types_through_embed_and_rerank(job, models):
    pq.write_table(TYPED, "in.parquet")
    invoke(*job["embed"], "in.parquet", "-o", "vectors.parquet")
    invoke(*job["rerank"], "in.parquet", "-o", "ranked.parquet")
    vectors, ranked = pq.read_table("vectors.parquet"), pq.read_table("ranked.parquet")
    assert vectors.select(TYPED.column_names).equals(TYPED)
    assert vectors["embedding"].type == pa.list_(pa.float32())
    with ll.Embedder(models["embed"], threads=1) as embedder:
        assert_allclose(vectors["embedding"][0].as_py(), embedder.embed(["owls"])[0], atol=3e-3)
    assert vectors["embedding"][1].as_py() is None and "null" in vectors["error"][1].as_py()
    order = [record["index"] for record in records(invoke(*job["rerank"], "in.parquet"))]
    assert ranked["index"].to_pylist() == order != [0, 1, 2]
    assert ranked.select(range(6)).equals(TYPED.select(range(6)).take(order))


def test_an_empty_input_gives_a_header(job, tmp_path):
    invoke(*job["batch"], "-o", "out.csv", stdin="")
    assert (tmp_path / "out.csv").read_text("utf-8-sig") == "text,output,finish_reason,error\n"


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_stopped_job_resumes_to_the_same_table_in_the_same_order(job, tmp_path, name):
    asked = (*job["batch"], "in.csv", "-o", name, "--resume", "--temperature", 1, "--top-k", 3)
    invoke(*asked)
    whole, journal = rows(name), tmp_path / f"{name}.rows"
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([lines[0], lines[2], lines[3], lines[4][:9]]))
    (tmp_path / name).unlink()
    assert "Finished 3 rows" in invoke(*asked).stderr
    assert rows(name) == whole
    assert "Finished 0 rows" in invoke(*asked).stderr
    assert rows(name) == whole


def test_every_row_lands_once_through_a_kill(job, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"row {n}\n" for n in range(400)))
    asked, journal = (*job["batch"], "in.txt", "-o", "out.csv"), tmp_path / "out.csv.rows"
    with subprocess.Popen([*PROGRAM, *asked]) as child:
        while not (journal.exists() and journal.stat().st_size) and child.poll() is None:
            time.sleep(0.002)
        child.kill()
    with pytest.raises(ll.InputError, match=r"did not finish.*--resume"):
        invoke(*asked)
    invoke(*asked, "--resume")
    assert [row["text"] for row in rows("out.csv")] == [f"row {n}" for n in range(400)]


def test_a_table_that_was_edited_is_not_replaced_and_one_that_was_deleted_is(job, tmp_path):
    asked, out = (*job["batch"], "in.csv", "-o", "out.csv"), tmp_path / "out.csv"
    invoke(*asked)
    out.write_text("my notes")
    for options, cause in (([], "already exists"), (["--resume"], "has been changed")):
        with pytest.raises(ll.Error, match=cause):
            invoke(*asked, *options)
    assert out.read_text() == "my notes"
    out.unlink()
    invoke(*asked, "-p", "Shout {text}")
    assert len(rows("out.csv")) == 6


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_json_lines_that_the_first_release_began_under_a_tables_name_go_on(job, tmp_path, name):
    # That release wrote the same lines and the same job's file as are written for this name.
    invoke(*job["batch"], "in.csv", "-o", "out.jsonl")
    whole = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl.job").rename(f"{name}.job")
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    result = invoke(*job["batch"], "in.csv", "-o", name, "--resume")
    assert (tmp_path / name).read_bytes() == whole
    assert "begun as JSON Lines" in result.stderr


@pytest.mark.parametrize("name", ["batch", "embed", "rerank"])
def test_a_job_that_cannot_start_leaves_no_file(job, tmp_path, name):
    for options, cause in (
        (["-o", "a.xls"], r"a\.xlsx"),
        (["-o", "a.csv", "-m", "b.gguf"], "b.gguf"),
    ):
        with pytest.raises(ll.Error, match=cause):
            invoke(*job[name], "in.csv", *options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


@pytest.mark.parametrize(("name", "output"), [("embed", "v.npy"), ("rerank", "r.csv")])
def test_a_second_run_on_a_whole_output_is_refused(job, tmp_path, name, output):
    first = row_jobs.whole_output(tmp_path / output, {}, Source(path=None, columns=("text",)))
    with first, pytest.raises(ll.StateError, match="Another"):
        invoke(*job[name], "in.csv", "-o", output, "--overwrite")


def test_an_int96_date_is_copied_to_parquet_as_it_was(job):
    table = pa.table({"text": ["a"], "until": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    invoke(*job["embed"], "in.parquet", "-o", "out.parquet")
    assert rows("out.parquet")[0]["until"] == datetime.datetime(9999, 12, 31)


@pytest.mark.parametrize("name", ["batch", "embed"])
def test_an_input_that_is_saved_again_stops_the_job_and_keeps_its_rows(
    job, tmp_path, monkeypatch, name
):
    first = "text\n" + "".join(f"row {n}\n" for n in range(60))
    (table := tmp_path / "in.csv").write_text(first)
    asked, write = (*job[name], "in.csv", "-o", "out.csv"), Journal.write

    def saving(self, record):
        table.write_text("text\nother\n")
        return write(self, record)

    monkeypatch.setattr(embed_rerank, "CHUNK_ROWS", 3)
    with monkeypatch.context() as patch, pytest.raises(ll.StateError, match=r"changed.*are kept"):
        patch.setattr(Journal, "write", saving)
        invoke(*asked, *(("--sequences", 1) if name == "batch" else ()))
    table.write_text(first)
    assert "Kept" in invoke(*asked, "--resume").stderr
    assert [row["text"] for row in rows("out.csv")] == first.splitlines()[1:]


def begun_by_the_first_release(asked, read_as):
    """Leave out.jsonl as that release did after one row, if it read the input as these rows."""
    Path("as-read.jsonl").write_text("\n".join(map(json.dumps, read_as)))
    invoke(*asked, "as-read.jsonl", "-o", "out.jsonl")
    whole, saved = Path("out.jsonl").read_bytes(), json.loads(Path("out.jsonl.job").read_text())
    Path("out.jsonl").write_bytes(whole.splitlines(keepends=True)[0])
    Path("out.jsonl.job").write_text(json.dumps({**saved, "version": 1}))
    return whole


@pytest.mark.parametrize(
    ("texts", "encoding", "read_as"),
    [
        (["质量很好", "谢谢", "物流很快"], "gbk", ["质量很好", "лл", "物流很快"]),
        (["Ürün kırık geldi", "Fiyatı değil"], "cp1254", ["Ürün kýrýk geldi", "Fiyatý deðil"]),
        (["Tromsø", "a"], "cp1252", ["Tromsø", "a"]),
    ],
)
def test_a_job_of_the_first_release_goes_on_with_the_text_that_it_read(
    job, texts, encoding, read_as
):
    whole = begun_by_the_first_release(job["batch"], [{"text": text} for text in read_as])
    asked = (*job["batch"], "in.txt", "-o", "out.jsonl", "--resume")
    Path("in.txt").write_bytes("\r\n".join([*texts, "more"]).encode(encoding))
    with pytest.raises(ll.StateError, match="input has changed"):
        invoke(*asked)
    Path("in.txt").write_bytes("\r\n".join(texts).encode(encoding))
    assert "as it was when the job began" in invoke(*asked).stderr
    assert Path("out.jsonl").read_bytes() == whole


def test_a_job_of_the_first_release_goes_on_with_the_dates_that_it_read(job):
    table = pa.table({"text": ["a", "b"], "until": [datetime.datetime(9999, 12, 31)] * 2})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    read_as = [{"text": text, "until": "1816-03-29 05:56:08.066277376"} for text in "ab"]
    whole = begun_by_the_first_release(job["batch"], read_as)
    invoke(*job["batch"], "in.parquet", "-o", "out.jsonl", "--resume")
    assert Path("out.jsonl").read_bytes() == whole


def test_a_job_of_the_first_release_goes_on_with_the_merged_cells_that_it_read(job):
    pytest.importorskip("python_calamine")
    book = openpyxl.Workbook()
    for cells in (["text", "group"], ["a", "x"], ["b"]):
        book.active.append(cells)
    book.active.merge_cells("B2:B3")
    book.save("in.xlsx")
    read_as = [{"text": "a", "group": "x"}, {"text": "b", "group": ""}]
    whole = begun_by_the_first_release(job["batch"], read_as)
    invoke(*job["batch"], "in.xlsx", "-o", "out.jsonl", "--resume")
    assert Path("out.jsonl").read_bytes() == whole
    invoke(*job["batch"], "in.xlsx", "-o", "new.csv")
    assert [row["group"] for row in rows("new.csv")] == ["x", "x"]


@pytest.mark.parametrize("name", ["batch", "embed"])
def test_a_table_of_the_first_rows_is_completed_by_a_resumed_job(job, name):
    pq.write_table(TYPED, "in.parquet")
    asked = (*job[name], "in.parquet", "-o", "out.parquet")
    invoke(*asked, "--limit", 1)
    assert pq.read_table("out.parquet")["text"].to_pylist() == ["owls"]
    invoke(*asked, "--resume")
    assert pq.read_table("out.parquet")["text"].equals(TYPED["text"])


@pytest.mark.parametrize("name", ["batch", "embed", "rerank"])
def test_a_job_in_which_no_row_succeeds_exits_with_1_and_keeps_its_errors(job, name):
    invoke(*job[name], "-o", "none.csv", stdin="x" * 600, status=1)
    assert "tokens" in rows("none.csv")[0]["error"]
    invoke(*job[name], "-o", "some.csv", stdin="x" * 600 + "\na")
    invoke(*job[name], "-o", "empty.csv", stdin="")


@pytest.fixture
def modes(tmp_path):
    """Gives the mode of each file whose name starts with "out", under the usual umask."""
    if sys.platform == "win32":
        pytest.skip("needs POSIX modes")
    umask = os.umask(0o022)
    yield lambda: {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("out*")}
    os.umask(umask)


@pytest.mark.parametrize(("given", "made"), [(0o600, 0o600), (0o440, 0o640), (0o666, 0o644)])
def test_no_new_file_is_more_open_than_the_input(job, modes, given, made):
    os.chmod("in.csv", given)
    for name, output in (("batch", "csv"), ("batch", "jsonl"), ("embed", "npy"), ("rerank", "tsv")):
        invoke(*job[name], "in.csv", "-o", f"out.{output}")
    names = ("csv", "csv.rows", "csv.rows.job", "jsonl", "jsonl.job", "npy", "tsv")
    assert modes() == {f"out.{name}": made for name in names}


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_jobs_files_are_no_more_open_than_its_output(job, modes, output):
    invoke(*job["batch"], "in.csv", "-o", output, "--limit", 1)
    os.chmod(output, 0o600)
    invoke(*job["batch"], "in.csv", "-o", output, "--resume")
    assert set(modes().values()) == {0o600}


def test_what_only_another_group_may_read_is_not_opened_to_ours(tmp_path, modes):
    def theirs(mode):
        return SimpleNamespace(st_mode=stat.S_IFREG | mode, st_gid=tmp_path.stat().st_gid + 1)

    assert [mode_within(tmp_path / "a", theirs(mode)) for mode in (0o660, 0o664)] == [0o600, 0o644]


def test_saved_chats_and_states_are_private_unless_the_file_was_there(models, modes, tmp_path):
    (tmp_path / "out.shared").touch()
    with ll.LLM(models["batch"], threads=1) as llm:
        for name in ("out.json", "out.shared"):
            llm.conversation(system="Secret").save(tmp_path / name)
        with llm.model.context(threads=1) as context, context.sequence() as sequence:
            sequence.feed(llm.model.tokenize("Secret"))
            sequence.save(tmp_path / "out.state")
    assert modes() == {"out.json": 0o600, "out.state": 0o600, "out.shared": 0o644}


@pytest.mark.parametrize("name", ["batch", "rerank"])
def test_view_columns_go_from_parquet_to_parquet(job, name):
    table = pa.table({"text": pa.array(["a text of some length"] * 2, pa.string_view())})
    pq.write_table(table.append_column("b", pa.array([b"a"] * 2, pa.binary_view())), "in.parquet")
    invoke(*job[name], "in.parquet", "-o", "out.parquet")
    assert pq.read_table("out.parquet").select([0, 1]).equals(pq.read_table("in.parquet"))


@pytest.mark.parametrize(("name", "column"), [("embed", "embedding"), ("rerank", "score")])
def test_the_encoders_write_workbooks(job, tmp_path, name, column):
    invoke(*job[name], "in.csv", "-o", "out.xlsx")
    found = [json.loads(str(row[column])) for row in rows("out.xlsx")]
    assert_allclose(found, [r[column] for r in records(invoke(*job[name], "in.csv"))], atol=1e-6)
    assert not any(path.is_dir() for path in tmp_path.iterdir())
