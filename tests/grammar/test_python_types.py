import datetime
import enum
import pickle
import typing
import uuid
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, NaiveDatetime, TypeAdapter, field_validator

from llamaloom.errors import GrammarError, InputError
from llamaloom.grammar import Grammar
from tests.grammar.walks import matches, walks


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Invoice(BaseModel):
    number: int = Field(ge=1, alias="No")
    issued: datetime.date
    total: Decimal = Field(ge=0, max_digits=6, decimal_places=2)
    note: str | None = Field(None, max_length=5)
    ceiling: float = float("inf")


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    children: list[Annotated["Leaf | Branch", Field(discriminator="kind")]] = Field(max_length=2)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    when: datetime.datetime
    colour: Colour


@dataclass
class Point:
    x: int
    tags: list[str] = field(default_factory=list)


class Author(typing.TypedDict, total=False):
    name: str
    pupil: "Author"


class Book(typing.TypedDict):
    authors: list[Author]
    editor: Author | None


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def _is_even(cls, number: int) -> int:
        if number % 2:
            raise ValueError("it is odd")
        return number


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Invoice, Invoice),
        (Branch, Branch),
        (Strict, Strict),
        (Point, Point),
        (Book, dict),
        (list[Book], list),
        (Colour, Colour),
        (tuple[int, bool], tuple),
        (dict[int, bool], dict),
        (dict[Colour, bool], dict),
        (dict[Annotated[str, Field(pattern="^[a-c]$")], bool], dict),
        (Literal["a", 2], (str, int)),
        (int | None, (int, type(None))),
        (Annotated[int, Field(gt=3), {"unhashable": True}], int),
        (uuid.UUID, uuid.UUID),
        (NaiveDatetime, datetime.datetime),
        (Decimal, Decimal),
        (TypeAdapter(list[bool]), list),
    ],
)
def test_every_output_for_a_type_is_read_as_that_type(kind, expected):
    grammar = Grammar.json_schema(kind)
    values = [grammar.value(text) for text in walks(grammar, 12)]
    assert values and all(isinstance(value, expected) for value in values)


def test_fields_keep_their_order_aliases_and_defaults():
    grammar = Grammar.json_schema(Invoice)
    text = '{"No":7,"issued":"2024-02-29","total":12.5}'
    assert matches(grammar, text)
    assert grammar.value(text) == Invoice(No=7, issued="2024-02-29", total=Decimal("12.5"))
    totals = ["12", "12.5", "12.50", "0.07", "9999.99", "12.505", "10000", "-1"]
    assert [t for t in totals if matches(grammar, text.replace("12.5", t))] == totals[:5]


def test_the_tag_of_a_union_is_written_although_it_has_a_default():
    grammar = Grammar.json_schema(Branch)
    assert matches(grammar, '{"children":[{"kind":"leaf"}]}')
    assert not matches(grammar, '{"children":[{}]}')


def test_a_typed_dict_from_typing_keeps_its_required_keys():
    grammar = Grammar.json_schema(Book)
    assert matches(grammar, '{"authors":[{"pupil":{"name":"A"}}],"editor":null}')
    assert not matches(grammar, '{"authors":[]}')


def test_a_validator_that_refuses_is_a_grammar_error_with_its_cause():
    grammar = Grammar.json_schema(Even)
    assert grammar.value('{"number":2}') == Even(number=2)
    with pytest.raises(GrammarError, match=r"Even refused the output at number: .*odd") as caught:
        grammar.value('{"number":3}')
    assert caught.value.__cause__.error_count() == 1


@pytest.mark.parametrize("schema", [Point, {"type": "object"}])
def test_half_a_value_is_not_read(schema):
    with pytest.raises(GrammarError, match="JSON"):
        Grammar.json_schema(schema).value('{"x":1')


def test_a_set_is_refused_with_the_remedy():
    with pytest.raises(GrammarError, match=r"'uniqueItems' at # .* Use a plain list"):
        Grammar.json_schema(set[int])


class Opaque:
    pass


class Unfinished(BaseModel):
    part: "Missing"  # noqa: F821


@pytest.mark.parametrize("kind", [Opaque, typing.Callable[[], int], Unfinished])
def test_a_type_without_a_schema_is_refused(kind):
    with pytest.raises(GrammarError, match="has no JSON Schema"):
        Grammar.json_schema(kind)


@pytest.mark.parametrize("schema", [Point(1), Leaf(), 3, [int], '{"type": "object"}'])
def test_what_is_no_type_is_an_input_error(schema):
    with pytest.raises(InputError, match="a type or a"):
        Grammar.json_schema(schema)


@pytest.mark.parametrize(
    "grammar", [Grammar.json_schema(Point), Grammar.json(), Grammar.regex(".*")]
)
def test_a_grammar_survives_pickling(grammar):
    copy = pickle.loads(pickle.dumps(grammar))
    assert copy == grammar and hash(copy) == hash(grammar)
    assert copy.value('{"x":1}') == grammar.value('{"x":1}')


def test_grammars_pickled_by_the_first_release_still_load():
    # Made at commit ac7225a, from `list[int]`, `{"type": "integer"}` and the regex below.
    typed, plain, regex = pickle.loads(Path(__file__).with_name("version-1.pickle").read_bytes())
    assert (typed.value("[1,2]"), plain.value("3"), regex.value("ab")) == ([1, 2], 3, "ab")
    assert matches(typed, "[1,2]") and not matches(typed, '["a"]')
    assert regex == Grammar.regex("[a-z]+")
