"""`run --image`, and a column of images in `batch`."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

import llamaloom as ll
from llamaloom.cli.main import cli
from tests.cli.row_jobs import invoke, records
from tests.support.tiny_vision import file_of, url_of, write_pair

CAT, DOG = (file_of(Image.new("RGB", (56, 40), colour)) for colour in ("red", "blue"))
LETTERS = {"regex": "[a-z]{12}"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("seeing"), "m-rope")


@pytest.fixture(scope="module")
def answers(model):
    with ll.LLM(model, threads=1) as llm:
        cat, dog, both = (llm.chat([*i, "Hi"], **LETTERS).text for i in ([CAT], [DOG], [CAT, DOG]))
    assert len({cat, dog, both}) == 3
    return cat, dog, both


@pytest.fixture
def options(model, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.png").write_bytes(DOG)
    return "-m", model, "--threads", 1, "--regex", LETTERS["regex"]


def failure(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert isinstance(result.exception, ll.InputError)
    return str(result.exception)


def test_run_shows_the_images_in_order(options, answers, tmp_path):
    images = ("--image", tmp_path / "in" / "cat.png", "--image", tmp_path / "dog.png")
    assert invoke("run", *options, *images, "Hi").stdout == f"{answers[2]}\n"


def test_run_names_what_is_wrong(options, tiny_paths, tmp_path):
    dog, blind = tmp_path / "dog.png", ("-m", tiny_paths["attention"])
    assert "no.png cannot be read" in failure("run", "-m", "no.gguf", "--image", "no.png", "Hi")
    assert "reads only text" in failure("run", *blind, "--image", dog, "Hi")
    invoke("run", *options, *blind, "--projector", options[1].parent, "--image", dog, "Hi")
    dog.write_bytes(DOG[:-40])
    assert "dog.png is damaged" in failure("run", *options, "--image", dog, "Hi")


def test_batch_reads_paths_from_the_tables_folder(options, answers, tmp_path):
    cells = [
        "in/cat.png",
        " in\\cat.png ",
        f'"""{tmp_path}/dog.png"""',
        "",
        "no.png",
        "https://a/b",
    ]
    lines = ["n;Photo", *(f"{n};{cell}" for n, cell in enumerate(cells))]
    (table := tmp_path / "rows.csv").write_text("\n".join(lines))
    rows = records(invoke("batch", table, *options, "-p", "Hi", "--image", "photo"))
    assert [row["value"] for row in rows[:3]] == [answers[0], answers[0], answers[1]]
    causes = ("names no image", "no.png cannot be read", "no address is fetched")
    assert all(cause in row["error"] for cause, row in zip(causes, rows[3:], strict=True))


def test_batch_reads_images_that_are_in_the_table(options, answers, tiny_paths, tmp_path):
    text = url_of(DOG).partition(",")[2]
    cells = [url_of(DOG), text, {"bytes": text, "path": "x"}, {"bytes": None, "path": "dog.png"}]
    (table := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"a": c}) for c in cells))
    batch = ("batch", table, *options, "-p", "Hi", "--image", "a")
    assert [row["value"] for row in records(invoke(*batch))] == [answers[1]] * 4
    assert "reads only text" in failure(*batch, "-m", tiny_paths["attention"])


def test_rows_whose_images_were_missing_are_done_by_a_resumed_job(options, answers, tmp_path):
    (table := tmp_path / "rows.csv").write_text("n,photo\n0,cat.png\n1,\n2,../dog.png\n")
    out = tmp_path / "out.jsonl"
    asked = (*options, "-p", "Hi", "--image", "photo", "-o", out, "--resume")
    invoke("batch", table, *asked, status=1)
    result = invoke("batch", table.rename(tmp_path / "in" / "rows.csv"), *asked)
    assert "Finished 2 rows" in result.stderr
    values = [(row["index"], row.get("value")) for row in records(out)]
    assert values == [(1, None), (0, answers[0]), (2, answers[1])]


@pytest.mark.parametrize("nested", [False, True])
def test_the_bytes_of_any_format_are_read_from_parquet(options, model, tmp_path, nested):
    def saved(colour, format):
        Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), format)
        return file.getvalue()

    files = [saved("red", "BMP"), saved("red", "TIFF"), saved("black", "BMP")]
    # Pillow's default resolution is the only part of this file that is not ASCII.
    files[2] = bytes(byte & 127 for byte in files[2])
    cells = [{"bytes": file} for file in files] if nested else files
    pq.write_table(pa.table({"a": cells}), table := tmp_path / "in.parquet")
    rows = records(invoke("batch", table, *options, "-p", "Hi", "--image", "a"))
    with ll.LLM(model, threads=1) as llm:
        assert [r.get("value") for r in rows] == [
            llm.chat([f, "Hi"], **LETTERS).text for f in files
        ]
