import contextlib
import csv
import gzip
import io
import itertools
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaloom.bulk.journal import encode_record
from llamaloom.bulk.readers import text_lines
from llamaloom.bulk.readers.json_text import read_schema
from llamaloom.bulk.readers.reader import Source
from llamaloom.errors import InputError, StateError

CLEAN = 'id,text\n1,"Café, ""très"" bon"\n2,"two\nlines"\n3,{id}\n'
ROWS = [
    {"id": "1", "text": 'Café, "très" bon'},
    {"id": "2", "text": "two\nlines"},
    {"id": "3", "text": "{id}"},
]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(content, name="in.csv", columns=("text",), notes=None, **options):
    source = Source(path=Path(name) if name else None, columns=tuple(columns), **options)
    stream = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return list(source.parse(stream, note=(notes if notes is not None else []).append))


def data(*args, **options):
    return [row.error or row.data for row in read(*args, **options)]


def table(delimiter, rows=ROWS):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


SAVED_AS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "ctrl-z": CLEAN + "\x1a",
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "sep line": "sep=;\n" + table(";"),
    "blank rows": "\n\n" + CLEAN.replace("\n3", "\n\n,\n  \n3") + ",\n",
    "title": "Reviews, March\n\n" + CLEAN,
    "padded title": "Text;\nExported today;\n;\n" + table(";"),
    "comments": "# a, b\n# c, d\n" + CLEAN,
    "trailing delimiters": 'id,text,\n1,"Café, ""très"" bon",\n2,"two\nlines",\n3,{id},\n',
    "spaces after commas": 'id, "text"\n1, "Café, ""très"" bon"\n2, "two\nlines"\n3, {id}\n',
    "joined files": CLEAN.replace("\n3", "\n\ufeffid,text\n3"),
    "fence": f"```csv\n{CLEAN}```\n",
    "all at once": ("Titre é\r\n\r\n" + table(";")).encode("cp1252"),
}


@pytest.mark.parametrize("name", ["in.csv", "IN.TSV", None])
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_gives_the_same_rows_however_it_was_saved(form, name):
    rows = read(SAVED_AS[form], name)
    assert [(row.index, row.data) for row in rows] == list(enumerate(ROWS))


@pytest.mark.parametrize("name", ["in.jsonl", None])
@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES.encode("utf-8-sig"),
        JSON_LINES.encode("utf-16"),
        JSON_LINES.encode("cp1252"),
        JSON_LINES.replace("\n", "\r\n\r\n"),
        JSON_LINES.replace("}\n", "},\n"),
        "// exported\n" + JSON_LINES,
        f"```jsonl\n{JSON_LINES}```\n",
    ],
)
def test_json_lines_give_the_same_rows_however_they_were_saved(content, name):
    assert data(content, name) == ROWS


@pytest.mark.parametrize("name", ["in.txt", None])
def test_plain_lines_are_one_column_and_keep_their_punctuation(name):
    lines = ['a, "b"', "one, text, two", "# c", "x\u2028y", "text", "{text}"]
    assert data("\r\n\r\n".join(lines), name) == [{"text": line} for line in lines]


def test_every_guess_is_reported():
    notes = []
    read(SAVED_AS["all at once"], notes=notes)
    assert len(notes) == 2
    assert "WINDOWS-1252: 'TITRE É'" in notes[0].upper()
    assert "on line 3" in notes[1]


def test_another_script_is_not_mistaken_for_windows_1252():
    content = "id,text\n1,Привет\n".encode("cp1251")
    assert data(content) == [{"id": "1", "text": "Привет"}]
    assert data(content, encoding="cp1251") == [{"id": "1", "text": "Привет"}]


REVIEWS = {
    "gbk": ["谢谢", "质量很好", "物流很快"],
    "cp1250": ["Děkuji, zboží přišlo včas", "Příliš drahé", "Výborná kvalita"],
    "windows-1250": ["Köszönöm, nagyon jó minőségű", "Túl drága és törékeny", "Gyönyörű"],
    "cp1254": ["Teşekkürler, çok güzel", "Ürün kırık geldi", "Fiyatı uygun değil"],
    "cp1257": ["Ačiū, labai gera prekė", "Per brangu, greitai sulūžo", "Puiki kokybė"],
    "cp1252": ["Très bon produit, livré à temps", "Déçu par la qualité", "Ça marche"],
    "utf-8": ["don’t"],
}


@pytest.mark.parametrize("encoding", REVIEWS)
@pytest.mark.parametrize("plain", [0, 300], ids=["together", "far apart"])
def test_a_file_has_one_encoding_wherever_its_lines_that_are_not_ascii_lie(encoding, plain):
    lines = [line for text in REVIEWS[encoding] for line in [*["a" * 999] * plain, text]]
    assert data("\n".join(lines).encode(encoding), "in.txt") == [{"text": x} for x in lines]


def test_the_encoding_of_a_pipe_is_picked_when_it_first_matters():
    reading, writing = os.pipe()
    with open(reading, "rb") as stream, open(writing, "wb", buffering=0) as writer:
        lines = text_lines.read_pieces(stream, name="stdin", encoding=None, note=print)
        for text in ("plain", "Отличный товар, пришло быстро", "Да"):
            writer.write(f"{text}\r\n".encode("cp1251"))
            assert next(lines).text == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("こんにちは世界", "shift_jis"), ("Καλημέρα κόσμε", "cp1253")]
)
def test_the_encoding_of_another_script_is_found(text, encoding):
    assert data(f"id,text\n1,{text}\n".encode(encoding)) == [{"id": "1", "text": text}]


def test_the_encoding_that_is_given_overrides_the_guess():
    content = "id,text\n1,Győr\n".encode("cp1250")
    assert data(content, encoding="cp1250") == [{"id": "1", "text": "Győr"}]


@pytest.mark.parametrize(
    ("cells", "encoding"),
    [
        (["Łódź"], "cp1250"),
        (["Kraków", "Gdańsk", "Lublin", "Wrocław", "Częstochowa"], "cp1250"),
        (["Dziękuję", "może jutro"], "cp1250"),
        (["Llegó rápido, está bien", "El niño lo adora", "¿Por qué tan caro?"], "cp1252"),
    ],
)
def test_the_lines_that_follow_help_to_tell_polish_from_western_text(cells, encoding):
    content = "\n".join(["text", *cells]).encode(encoding)
    assert data(content) == [{"text": cell} for cell in cells]


def test_a_broken_byte_in_utf8_spoils_only_its_row():
    first, second, third = read("Déjà livré à Gênes\n".encode() + b"caf\xc3\nok\n", "in.txt")
    assert (first.data, third.data) == ({"text": "Déjà livré à Gênes"}, {"text": "ok"})
    assert "Line 2 is not valid UTF-8" in second.error


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": ', "not valid JSON"),
        ("{'text': 'a'}", "straight double quotes"),
        ("[1]", "not a JSON object"),
        ('{"text": "a", "text": "b"}', "appears twice"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"text": 1e999}', "too large"),
        ('{"text": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100"),
        ("[" * 100_000, "nested more than 100"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_json_line_is_an_error_on_that_row_alone(line, cause):
    rows = read(f'{{"text": "a"}}\n{line}\n"b"\n', "in.jsonl")
    assert [row.data for row in rows] == [{"text": "a"}, line, {"text": "b"}]
    assert cause in rows[1].error
    assert "ine 2" in rows[1].error


@pytest.mark.parametrize(
    ("line", "cause"), [('2,"open', "quote"), ("2,a,b", "3 cells"), ("2", "1 cells")]
)
def test_a_bad_table_row_does_not_swallow_the_next(line, cause):
    rows = read(f'id,text\n{line}\n3,c\n4,"d"\n')
    assert cause in rows[0].error
    assert [row.data for row in rows] == [line, {"id": "3", "text": "c"}, {"id": "4", "text": "d"}]


def test_quotes_in_an_unquoted_tsv_are_text():
    cells = ['"Great" film', '"open', 'close"']
    content = "text\tn\n" + "".join(f"{cell}\t1\n" for cell in cells)
    assert data(content, "in.tsv") == [{"text": cell, "n": "1"} for cell in cells]


def test_commas_in_a_single_column_need_no_quotes():
    assert data("text\nyes, please\n") == [{"text": "yes, please"}]


def test_unnamed_and_repeated_columns_lose_no_cell():
    assert data(",text,n,n\n0,a,1,2\n") == [{"column_1": "0", "text": "a", "n": "1", "n_4": "2"}]


def test_a_column_is_found_despite_case_and_spacing():
    (row,) = read("ID, Full Name \n1,Ann\n", columns=["full_name"])
    assert row.cell("full_name") == "Ann"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Title\nid;body\n1;a\n", {}, "no column 'text'. Its header, on line 2, has 'id', 'body'"),
        (",a\n1,2\n", {"columns": ["_"]}, "no column '_'"),
        ("text,text\na,b\n", {}, "more than one column 'text'"),
        ("a\nb\n", {"name": None, "columns": ["line"]}, "the one column is 'text'"),
        ("a\n", {"format": "lines", "columns": ["line"]}, "one column, 'text'"),
        (json.dumps({"data": ROWS}, indent=2), {"name": None}, "one JSON object"),
        (b"PK\x03\x04....", {}, "Excel workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, "gzip"),
        (CLEAN, {"encoding": "klingon"}, "not a text encoding"),
        (CLEAN, {"encoding": "utf-16"}, "is not utf-16"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_a_long_cell_is_read_and_an_overlong_line_is_a_row_error(monkeypatch):
    assert data("text\n" + "a" * 200_000) == [{"text": "a" * 200_000}]
    monkeypatch.setattr(text_lines, "MAX_LINE", 10)
    assert data("a" * 10 + "\n" + "b" * 35 + "\nc", "in.txt") == [
        {"text": "a" * 10},
        "Line 2 has more than 10 characters.",
        {"text": "c"},
    ]


def test_rows_come_from_a_pipe_before_it_ends():
    reading, writing = os.pipe()
    with open(reading, "rb") as stream, open(writing, "wb", buffering=0) as writer:
        writer.write(JSON_LINES.encode())
        rows = Source(path=None, columns=("text",)).parse(stream, note=print)
        assert [row.data for row in itertools.islice(rows, 3)] == ROWS


def test_the_survey_counts_rows_and_ignores_how_they_were_saved(tmp_path):
    def survey(content):
        (tmp_path / "in.csv").write_bytes(content)
        return Source(path=tmp_path / "in.csv", columns=("text",)).survey()

    assert survey(CLEAN.encode()).rows == 3
    assert survey(CLEAN.encode()) == survey(SAVED_AS["all at once"])
    assert survey(CLEAN.encode()) != survey(CLEAN.replace("two", "six").encode())


def test_a_file_with_no_usable_row_is_refused_before_any_work(tmp_path):
    (tmp_path / "in.jsonl").write_text(JSON_LINES, encoding="utf-8")
    with pytest.raises(InputError, match=r"no column 'txet'. It has 'id', 'text'"):
        Source(path=tmp_path / "in.jsonl", columns=("txet",)).survey()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_schema_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "s.json").write_bytes('{\r\n "enum": ["café"]\r\n}\r\n'.encode(encoding))
    assert read_schema(tmp_path / "s.json", note=print) == {"enum": ["café"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("[]", "must be an object"),
        ('{\n"type": "string",\n}', "Line [23] .* no trailing comma"),
        ("{\n// why\n}", "Line 2 .* no comments"),
        ("{“type”: 1}", "straight double quotes"),
        ("```json\n{}\n```", "Markdown fence"),
        ('{"maximum": NaN}', "NaN is not a JSON number"),
    ],
)
def test_a_bad_schema_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "s.json").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        read_schema(tmp_path / "s.json", note=print)


CELLS = st.text(" ,;|\t\n\"'#{}é🦩atex", max_size=8)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;|"))
def test_whatever_the_csv_module_writes_is_read_back(cells, delimiter):
    rows = [{"id": str(n), "text": a, "more": b} for n, (a, b) in enumerate(cells)]
    assert data(table(delimiter, rows)) == rows


PIECES = [
    *(bytes([byte]) for byte in b',;\t\n\r" {}[]:#\0\x1a\xff\xe9\x81a1'),
    *(b"text", b"Text", b"sep=", b"```", b'{"text":', b"\\ud800", b"\xef\xbb\xbf", b"\xff\xfe"),
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join),
    st.sampled_from(["a.csv", "a.tsv", "a.jsonl", "a.txt", None]),
)
def test_any_bytes_give_rows_that_can_be_written_or_an_input_error(content, name):
    with contextlib.suppress(InputError):
        for index, row in enumerate(read(content, name)):
            assert row.index == index
            assert (row.error is None) == isinstance(row.data, dict)
            assert json.loads(encode_record({"input": row.data}))["input"] == row.data


@pytest.mark.parametrize(("name", "delimiter"), [("in.csv", ","), ("in.tsv", "\t")])
def test_a_quote_left_open_on_every_line_is_not_quadratic(monkeypatch, name, delimiter):
    read_lines = []
    reader = csv.reader

    def counting(lines, **options):
        return reader((read_lines.append(1) or line for line in lines), **options)

    monkeypatch.setattr(csv, "reader", counting)
    rows = read(f"id{delimiter}text\n" + f'x"{delimiter}"y\n' * 1000, name)
    assert len(rows) == 1000
    assert len(read_lines) < 3000


def test_a_cell_of_two_lines_is_still_read_after_a_stray_quote():
    rows = data('id,text\n1,"open\n2,plain\n3,"two\nlines"\n')
    assert "quote" in rows[0]
    assert rows[1:] == [{"id": "2", "text": "plain"}, {"id": "3", "text": "two\nlines"}]


@pytest.mark.parametrize("options", [{"columns": [""]}, {"columns": [" "]}, {"encoding": "a\0"}])
def test_an_empty_column_or_an_impossible_encoding_is_refused(options):
    with pytest.raises(InputError, match=r"name is empty|not a text encoding"):
        read("a,,text\n1,2,3\n", **options)


@pytest.mark.parametrize("saved", ["", "text\n" + "new\n" * 200_000], ids=["emptied", "longer"])
@pytest.mark.parametrize("on_stdin", [False, True])
def test_no_row_comes_from_a_file_that_was_saved_again(tmp_path, monkeypatch, saved, on_stdin):
    (path := tmp_path / "in.csv").write_text("text\n" + "old\n" * 100_000)
    with path.open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        rows = Source(path=None if on_stdin else path, columns=("text",)).rows()
        assert next(rows).data == {"text": "old"}
        path.write_text(saved)
        with pytest.raises(StateError, match="changed while the job read it"):
            next(rows)


def test_a_file_that_is_replaced_after_its_survey_is_not_read(tmp_path):
    (path := tmp_path / "in.csv").write_text("text\nold\n")
    source = Source(path=path, columns=("text",))
    source.survey()
    (tmp_path / "new").write_text("other\ncolumn\n")
    (tmp_path / "new").replace(path)
    with pytest.raises(StateError, match="changed while the job read it"):
        next(source.rows())
