import tracemalloc

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

from llamaloom.bulk.writers import workbook
from llamaloom.bulk.writers.table import Table
from llamaloom.errors import InputError
from tests.bulk.writers.test_table import SOURCE, TEXT, run


@pytest.fixture
def written(tmp_path):
    def sheets(records):
        Table(path := tmp_path / "t.xlsx", SOURCE, TEXT).write(path, lambda: records)
        return [list(sheet.rows) for sheet in openpyxl.load_workbook(path)]

    return sheets


@pytest.mark.parametrize(
    "text", ["=1+1", "{=A1}", "007", "https://a.b", "<r><t>a</t></r>", " a\r\nb ", "\0\x1b", "#N/A"]
)
def test_text_stays_text_in_a_name_an_input_and_an_answer(written, text):
    ((header, row),) = written([{"input": {text: text}, "text": text}])
    for cell in (header[0], row[0], row[1]):
        assert (unescape(cell.value), cell.data_type, cell.hyperlink) == (text, "s", None)


def test_numbers_are_numbers_unless_excel_would_round_them(written):
    values = [7, 0.5, True, 10**15 - 1, 10**15 + 1, ["a"], None]
    ((_, *rows),) = written([{"input": {"a": value}, "text": "b"} for value in values])
    expected = [7, 0.5, True, 10**15 - 1, "1000000000000001", '["a"]', None]
    assert repr([row[0].value for row in rows]) == repr(expected)


def test_a_long_text_goes_on_in_further_columns(written, monkeypatch):
    records = [{"input": {"a": text}, "text": "end"} for text in ("short", "🦩" * 40_000)]
    ((header, short, long),) = ([[c.value for c in row] for row in s] for s in written(records))
    assert header == ["a", "a (2)", "a (3)", "output", "error"]
    assert short == ["short", None, None, "end", None]
    assert long == ["🦩" * 16_383, "🦩" * 16_383, "🦩" * 7234, "end", None]
    monkeypatch.setattr(workbook, "MAX_COLUMNS", 4)
    with pytest.raises(InputError, match="need 5 columns"):
        written(records)


def test_rows_past_a_sheets_end_go_on_in_the_next(written, monkeypatch):
    monkeypatch.setattr(workbook, "SHEET_ROWS", 2)
    sheets = written([{"input": {"n": n}} for n in range(4)])
    assert [[row[0].value for row in sheet] for sheet in sheets] == [["n", 0, 1], ["n", 2, 3]]


def test_a_workbook_takes_no_more_memory_for_more_rows(tmp_path):
    def peak(count):
        tracemalloc.start()
        try:
            run(tmp_path / "t.xlsx", "overwrite", count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(600) + 300_000 > peak(6000)
