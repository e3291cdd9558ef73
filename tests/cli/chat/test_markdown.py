from __future__ import annotations

import io
import re

import pytest
from rich.console import Console

from llamaloom.cli.chat import markdown
from llamaloom.cli.chat.markdown import StreamedText

ANSWER = """\
# Title

Some **bold** text about List<int> that is long enough to be wrapped.
A second line.

1. one

2. two

```python
{code}
```

| a | b |
|---|---|
| 1 | 2 |

The end.""".format(code="\n".join(f"x = {n}" for n in range(20)))
HEIGHT = 8


def drawn(pieces, **options):
    console = Console(file=io.StringIO(), force_terminal=True, width=40, height=HEIGHT)
    view = StreamedText(console, **options)
    for piece in pieces:
        view.add(piece)
    view.close()
    return console.file.getvalue()


def screen(output):
    """The lines that a terminal is left with. Fails if the cursor goes above its top."""
    lines, row = [""], 0
    for code, text in re.findall(r"(\x1b\[[\d;?]*\w|[\r\n])|([^\x1b\r\n]+)", output):
        row += {"\n": 1, "\x1b[1A": -1}.get(code, 0)
        lines += [""] * (row + 1 - len(lines))
        assert row >= max(0, len(lines) - HEIGHT)
        lines[row] = "" if code == "\x1b[2K" else lines[row] + text
    return "\n".join(line.rstrip() for line in lines).rstrip()


@pytest.fixture(autouse=True)
def draw_every_piece(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(markdown, "_MIN_PAUSE", 0)
    monkeypatch.setattr(markdown, "_PAUSE_PER_DRAWING_TIME", 0)


@pytest.mark.parametrize("dimmed", [False, True])
def test_streaming_leaves_the_same_screen_as_drawing_once(dimmed):
    pieces = re.findall(r"(?s).{1,3}", ANSWER)
    assert screen(drawn(pieces, dimmed=dimmed)) == screen(drawn([ANSWER], dimmed=dimmed))


def test_markdown_is_drawn_without_losing_text_or_line_ends():
    shown = screen(drawn([ANSWER]))
    assert "Some bold text about List<int>" in shown
    assert "\nA second line.\n" in shown
    assert all(shown.count(f"x = {n}\n") == 1 for n in range(20))


@pytest.mark.parametrize("dimmed", [False, True])
def test_a_model_cannot_send_escape_sequences(dimmed):
    text = "a\x1b]0;title\x07 \x1b[2J \x9b2J &#27;[2J &#x202e; [link](http://a\x1b[2J) b\x08"
    output = drawn(text, dimmed=dimmed)
    assert not re.search(r"\x1b\]|\x1b\[2J|[\x07\x08\x9b\u202e]", output)
    assert "title" in screen(output)


@pytest.mark.parametrize(
    "text",
    [
        "12*12 is a square, so 12*12",
        "2**3 < 2**4 and (a+b)*c*(d)",
        "x *y*z",
        "rm /tmp/*/a/* and *.py *.txt",
        "__init__ calls _setup_",
        r"C:\_a\*b and \(x\) and \\host",
        "&lt; is &#60; in <b>HTML</b>",
        "a[i](x), ![b](c) and ~~d~~",
        "[1]: http://a.b",
        "42.",
        "-",
        "3. c\n1. a\n7. g",
        "5\n+ 3\n===",
        "| a | b |\n|---|---|\n| 1 | 2 | 3 |",
        "```print(1)\n```",
    ],
)
def test_no_character_that_is_not_markup_is_lost(text):
    assert screen(drawn(text)).split() == text.split()


def test_emphasis_lists_and_tables_are_still_drawn():
    shown = screen(drawn(["***a*** (*b*), 很**好**的 **c**: `*d*`\n\n- e\n\n" + ANSWER]))
    assert shown.startswith("a (b), 很好的 c: *d*\n\n • e\n")
    assert not re.search(r"[|#`]|1\.", shown)


def test_a_wide_table_that_is_taller_than_the_screen_keeps_every_cell():
    cells = [f"{n}{'x' * 3 * n}." for n in range(12)]
    rows = "".join(f"| {cell} | some words that wrap |\n" for cell in cells)
    shown = screen(drawn(f"| a | b |\n|---|---|\n{rows}".splitlines(keepends=True)))
    assert all(cell in shown for cell in cells)
