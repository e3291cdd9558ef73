"""Workbooks and Parquet files as the input."""

import contextlib
import datetime
import json
import sys
import zipfile
from decimal import Decimal
from random import Random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llamaloom.bulk.readers.reader import Source
from llamaloom.errors import Error, InputError
from llamaloom.host.extras import MissingExtraError

TABLE = [["id", "text"], [1, 'Café, "bon"'], [2, "two\nlines"]]
ROWS = [dict(zip(TABLE[0], cells, strict=True)) for cells in TABLE[1:]]


def workbook(path, hidden=(), **sheets):
    pytest.importorskip("python_calamine")
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for cells in rows:
            sheet.append(cells)
    book.save(path)
    return path


def data(path, notes=None, **options):
    rows = Source(path=path, **{"columns": ("text",), **options}).rows(
        note=([] if notes is None else notes).append
    )
    return [row.error or row.data for row in rows]


@pytest.mark.parametrize(
    "sheets",
    [
        {"data": TABLE},
        {"data": [["Reviews, March"], [], *TABLE]},
        {"data": [[], *([None, *cells] for cells in TABLE)]},
        {"data": [*TABLE[:2], [], [" "], TABLE[0], TABLE[2], ["", ""]]},
        {"empty": [], "cover": [["About this file"]], "data": TABLE},
        {"hidden": ["old"], "old": TABLE[:2], "data": TABLE},
    ],
    ids=range(6),
)
def test_a_sheet_gives_the_same_rows_however_it_is_laid_out(tmp_path, sheets):
    assert data(workbook(tmp_path / "in.xlsx", **sheets)) == ROWS


def merged(path, rows, *ranges):
    book = openpyxl.load_workbook(workbook(path, data=rows))
    for cells in ranges:
        book.active.merge_cells(cells)
    book.save(path)
    return path


GROUPS = [["product", "text"], ["Kettle", "a"], [None, "b"], [], [None, "c"], [None, "d"]]


@pytest.mark.parametrize(
    ("rows", "ranges"),
    [
        (GROUPS, ["A2:A5"]),
        ([[], *([None, None, *cells] for cells in GROUPS)], ["C3:C6"]),
        ([["Reviews"], [], *GROUPS], ["A1:B2", "A4:A7"]),
        # A cell that is merged with the blank row below it makes no second row.
        (GROUPS, ["A2:A5", "B3:B4"]),
        # These lie outside the columns that are in use.
        ([[None, *cells] for cells in GROUPS], ["B2:B5", "A2:A6", "H2:H6"]),
    ],
    ids=range(5),
)
def test_a_merged_cell_has_its_value_in_each_row_that_it_spans(tmp_path, rows, ranges):
    found = data(merged(tmp_path / "in.xlsx", rows, *ranges))
    assert found == [{"product": "Kettle" * (text != "d"), "text": text} for text in "abcd"]


def test_a_merged_header_stays_out_of_the_rows(tmp_path):
    path = merged(tmp_path / "in.xlsx", [["product", "text"], [None, "a"]], "A1:A2")
    assert data(path) == [{"product": "", "text": "a"}]


def test_a_format_whose_merged_cells_are_unknown_is_still_read(tmp_path):
    pytest.importorskip("python_calamine")
    cell = '<table:table-cell office:value-type="string" office:string-value="{}"/>'
    rows = "".join(f"<table:table-row>{cell.format(x)}</table:table-row>" for x in ("text", "a"))
    with zipfile.ZipFile(tmp_path / "in.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="data">{rows}</table:table>')
    assert data(tmp_path / "in.ods") == [{"text": "a"}]


def test_the_sheet_that_is_read_is_noted_and_can_be_named(tmp_path):
    path, notes = workbook(tmp_path / "in.xlsx", Jan=TABLE[:2], Feb=TABLE), []
    assert data(path, notes) == ROWS[:1] and "'Jan'" in notes[0]
    assert data(path, sheet="feb") == ROWS
    with pytest.raises(InputError, match=r"no sheet 'Mar'. It has 'Jan', 'Feb'"):
        data(path, sheet="Mar")
    with pytest.raises(InputError, match=r"no column 'body'.* 'id', 'text'"):
        data(path, columns=("body",))


def test_cells_reach_the_prompt_as_the_sheet_shows_them(tmp_path):
    cells = [7, 0.1 + 0.2, "007", True, datetime.date(2024, 1, 31), datetime.time(9, 30)]
    path = workbook(tmp_path / "in.xlsx", data=[["text"], *([cell] for cell in cells)])
    texts = [row.cell("text") for row in Source(path=path, columns=("text",)).rows()]
    assert texts == ["7", "0.3", "007", "true", "2024-01-31", "09:30:00"]


def test_a_stray_cell_in_the_far_corner_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "text"
    book.save(tmp_path / "in.xlsx")
    old = sys.version_info < (3, 11)
    kind, cause = (MissingExtraError, "Python 3.11") if old else (InputError, "stray cell")
    with pytest.raises(kind, match=cause):
        data(tmp_path / "in.xlsx")


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (pa.array([0.1], pa.float32()), 0.1),
        (pa.array([float("nan")], pa.float32()), None),
        (pa.array([2**64 - 1], pa.uint64()), 2**64 - 1),
        ([Decimal("1.50")], "1.50"),
        ([datetime.date(2024, 1, 31)], "2024-01-31"),
        ([datetime.datetime(2024, 1, 31, 9)], "2024-01-31 09:00:00"),
        (pa.array([1], pa.timestamp("ns", "UTC")), "1970-01-01 00:00:00.000000001Z"),
        (pa.array([[1001]], pa.list_(pa.timestamp("ns"))), ["1970-01-01 00:00:00.000001"]),
        (pa.array([[("a", 10**9)]], pa.map_(pa.string(), pa.time64("ns"))), [["a", "00:00:01"]]),
        ([{"bytes": b"\xff", "path": b"a"}], {"bytes": "/w==", "path": "a"}),
        (pa.array(["a"]).dictionary_encode(), "a"),
    ],
    ids=range(11),
)
def test_a_parquet_value_is_one_that_json_holds(tmp_path, column, value):
    pq.write_table(pa.table({"text": column}), tmp_path / "no-suffix")
    assert data(tmp_path / "no-suffix") == [{"text": value}]


def test_a_parquet_file_without_the_column_is_refused(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    with pytest.raises(InputError, match=r"no column 'body'. It has 'id', 'text'"):
        data(tmp_path / "in.parquet", columns=("body",))
    with pytest.raises(InputError, match="--sheet"):
        data(tmp_path / "in.parquet", sheet="a")


@pytest.fixture(params=["python_calamine", "pyarrow"])
def sample(request, tmp_path):
    if request.param == "pyarrow":
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "in")
    else:
        workbook(tmp_path / "in", data=TABLE)
    return request.param, tmp_path / "in"


def test_without_the_extra_the_error_says_what_to_install(sample, monkeypatch):
    monkeypatch.setitem(sys.modules, sample[0], None)
    with pytest.raises(Error, match=r"llamaloom\[tables\]"):
        data(sample[1])


def test_a_damaged_file_gives_rows_or_an_input_error(sample):
    path, random = sample[1], Random(0)
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    with pytest.raises(InputError, match="cannot be read"):
        data(path)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[random.randrange(8, len(whole))] = random.randrange(256)
        path.write_bytes(damaged)
        with contextlib.suppress(InputError):
            json.dumps(data(path), allow_nan=False)


def test_int96_dates_are_read_whatever_their_year(tmp_path):
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1, 0, 0, 0, 5)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"text": days}), path := tmp_path / "in.parquet", **options)
    assert data(path) == [{"text": "9999-12-31 00:00:00"}, {"text": "0001-01-01 00:00:00.000005"}]
    pq.write_table(pa.table({"text": [{"until": days[:1]}]}), path, **options)
    assert data(path) == [{"text": {"until": ["9999-12-31 00:00:00"]}}]
    pq.write_table(pa.table({"text": pa.array([1], pa.timestamp("ns"))}), path, **options)
    assert data(path) == [{"text": "1970-01-01 00:00:00.000000001"}]


YEAR_0 = pa.array([-719528, 1], pa.date32())


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (YEAR_0, ["0000-01-01", "1970-01-02"]),
        (pa.ListArray.from_arrays([0, 1, 2], YEAR_0), [["0000-01-01"], ["1970-01-02"]]),
        (pa.array([2**62, 1], pa.duration("s")), [str(2**62), "0:00:01"]),
    ],
    ids=range(3),
)
def test_a_time_that_python_cannot_hold_is_text(tmp_path, column, values):
    pq.write_table(pa.table({"text": ["a", "b"], "when": column}), tmp_path / "in.parquet")
    assert [row["when"] for row in data(tmp_path / "in.parquet")] == values
