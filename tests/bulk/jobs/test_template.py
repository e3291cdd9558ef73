import pytest

from llamaloom.bulk.jobs.template import Template
from llamaloom.bulk.rows import Row
from llamaloom.errors import InputError


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{a} and { a }", "x and x"),
        ("{Full Name}!", "Ann!"),
        ("{{a}} {a}", "{a} x"),
        ("{{{a}}}", "{x}"),
        ('As {"k": {"n": 1}}: {a}', 'As {"k": {"n": 1}}: x'),
        ('As {{"k": {{"n": 1}}}}: {a}', 'As {"k": {"n": 1}}: x'),
        ('{"k": "{a}"} {} {', '{"k": "x"} {} {'),
        ("{n} {list}", '1.5 ["é", true]'),
    ],
)
def test_only_column_names_in_single_braces_are_replaced(prompt, expected):
    row = Row(0, {"a": "x", "full name": "Ann", "n": 1.5, "list": ["é", True]})
    assert Template.parse(prompt).render(row) == expected


@pytest.mark.parametrize("cell", ["{b}", "{{b}}", "{0.__class__}", "{% raw %}", "\\1 %s $b", "}{"])
def test_a_cell_is_never_interpreted(cell):
    assert Template.parse("{a}|{b}").render(Row(0, {"a": cell, "b": "B"})) == f"{cell}|B"


@pytest.mark.parametrize("prompt", ["", "Summarise", "Summarise {{text}}"])
def test_a_prompt_with_no_column_is_refused(prompt):
    with pytest.raises(InputError, match="names no column"):
        Template.parse(prompt)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row(0, {"b": "x"}), "no column 'a'. It has 'b'"),
        (Row(0, {"a": None}), "is null"),
        (Row(0, "junk", "Line 3 is bad."), "Line 3 is bad"),
    ],
)
def test_a_row_without_the_cell_is_an_input_error(row, message):
    with pytest.raises(InputError, match=message):
        Template.parse("{a}").render(row)
