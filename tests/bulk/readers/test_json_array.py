import contextlib
import io
import json
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaloom.bulk.readers import json_array, reader, text_lines
from llamaloom.bulk.readers.reader import Source
from llamaloom.errors import InputError
from tests.bulk.readers.test_reader import JSON_LINES, ROWS, data, read

FLAT, PRETTY = json.dumps(ROWS, ensure_ascii=False), json.dumps(ROWS, indent=2)


@contextlib.contextmanager
def pieces_of(size):
    with mock.patch.object(text_lines, "PIECE", size), mock.patch.object(reader, "PIECE", size):
        yield


@pytest.mark.parametrize("name", ["in.json", "in.jsonl", None])
@pytest.mark.parametrize(
    "content",
    [
        FLAT,
        PRETTY,
        FLAT.encode("utf-16"),
        PRETTY.replace("\n", "\r\n").encode("utf-8-sig"),
        PRETTY.replace("}\n]", "},\n]"),
        PRETTY.replace("[\n", "[\n  // it's \"one\n"),
        f"```json\n{PRETTY}\n```\n",
        f"{json.dumps(ROWS[:1])}\n{json.dumps(ROWS[1:])}\n",
        JSON_LINES,
    ],
    ids=range(9),
)
def test_an_array_gives_the_same_rows_however_it_was_saved(content, name):
    assert data(content, name) == ROWS


def test_a_list_of_strings_is_rows_but_lines_of_lists_and_of_brackets_are_text():
    assert data('["a", "b"]', None) == data('["a",\n"b"]', None) == [{"text": "a"}, {"text": "b"}]
    assert data("[]", None) == []
    for lines in (['["a"]', '["b"]'], ["[INFO] up"], ["[1] A note", "[2] More"]):
        assert data("\n".join(lines), None) == [{"text": line} for line in lines]


def test_a_bad_item_is_an_error_on_that_row_alone(monkeypatch):
    monkeypatch.setattr(json_array, "MAX_LINE", 20)
    rows = data(f'[\n"a",\n{{"text": oops}},\n7,\n"{"x" * 30}",\n"b"]', "in.json")
    assert [rows[0], rows[4]] == [{"text": "a"}, {"text": "b"}]
    for error, cause in zip(
        rows[1:4], ["Line 3", "Line 4", "line 5 has more than 20"], strict=True
    ):
        assert cause in error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PRETTY[:-1], "still open"),
        ('[\n{"text": "a}\n]', "line 2 has a string"),
        ('["a"] and more', "outside"),
        ('["a"}]', "brace"),
    ],
    ids=range(4),
)
def test_an_array_whose_items_cannot_be_told_apart_is_refused(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content, "in.json")


TEXT = st.text('\\"[]{},#/ \né🦩a', max_size=6)
VALUES = st.recursive(
    TEXT | st.none() | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(
    st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=4),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 9),
)
def test_any_array_is_read_back_wherever_its_pieces_end(rows, indent, size):
    with pieces_of(size):
        assert data(json.dumps(rows, indent=indent, ensure_ascii=False), "in.json") == rows


@pytest.mark.parametrize("size", range(40, 44))
def test_a_piece_may_end_within_a_character(size):
    rows = [{"text": "こんにちは世界、表とソース" * 9}]
    with pieces_of(size):
        assert data(json.dumps(rows, ensure_ascii=False).encode("shift_jis"), "in.json") == rows


def test_an_array_on_one_line_is_never_held_whole():
    stream = io.BytesIO(json.dumps([{"text": "a" * 2000}] * 5000).encode())
    tracemalloc.start()
    try:
        rows = Source(path=Path("in.json"), columns=("text",)).parse(stream, note=print)
        assert sum(1 for _ in rows) == 5000
        assert tracemalloc.get_traced_memory()[1] < 2_500_000
    finally:
        tracemalloc.stop()
