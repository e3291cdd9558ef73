from __future__ import annotations

import ipaddress
import json
import uuid
from datetime import date, datetime, time

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from llamaloom.errors import GrammarError, InputError
from llamaloom.grammar import Grammar
from llamaloom.grammar.limits import MAX_OPTIONAL
from llamaloom.grammar.schema.formats import BUILT_IN, PATTERNS
from llamaloom.grammar.schema.keyword_checks import REFUSED
from tests.grammar.walks import matches, walks

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(*optional, **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


PETS = {
    "cat": record("kind", kind={"const": "cat"}, lives=INTEGER),
    "dog": record("kind", kind={"const": "dog"}, lives=INTEGER),
}

# A schema, texts that it must allow, and texts that it must not.
ENFORCED = {
    "optional": (record("a", "c", a=INTEGER, b=STRING, c=INTEGER), ['{"b":""}'], ['{"a":1}']),
    "order": (record(b=INTEGER, a=INTEGER), ['{"b":1,"a":2}'], ['{"a":2,"b":1}']),
    "closed": (record(a=INTEGER), ['{"a":1}'], ['{"a":1,"b":2}']),
    "open": (
        record(a=INTEGER) | {"additionalProperties": STRING},
        ['{"a":1,"b":"c"}'],
        ['{"a":1,"b":2}', '{"a":1,"a":"c"}', r'{"a":1,"\u0061":"c"}'],
    ),
    "empty object": (record(), ["{}"], ['{"a":1}']),
    "any object": ({"type": "object"}, ["{}", '{"a":[1,{"b":null}]}'], ["[]"]),
    "anything": (True, ["1.5e3", '"a"', "[]"], ["", "01", "NaN"]),
    "implied type": ({"properties": {"a": INTEGER}}, ['{"a":1}'], ["1"]),
    "undeclared": (record(a=INTEGER) | {"required": ["b"]}, ['{"b":1}'], ["{}"]),
    "anyOf": ({"anyOf": [INTEGER, {"type": "null"}]}, ["1", "null"], ["1.5"]),
    "anyOf beside properties": (
        record("a", "b", a=INTEGER, b=INTEGER)
        | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a":1}', '{"b":1}'],
        ["{}", '{"a":1,"c":1}'],
    ),
    "allOf": (
        {"allOf": [ref("base"), record(b=INTEGER)], "$defs": {"base": record(a=INTEGER)}},
        ['{"a":1,"b":2}'],
        ['{"a":1}', '{"a":1,"b":2,"c":3}'],
    ),
    "oneOf types": ({"oneOf": [INTEGER, STRING]}, ["1", '""'], ["null"]),
    "oneOf constants": ({"oneOf": [{"const": n} for n in range(300)]}, ["299"], ["300"]),
    "oneOf names": ({"oneOf": [record(a=INTEGER), record(b=INTEGER)]}, ['{"b":1}'], ["{}"]),
    "oneOf tagged": (
        {"oneOf": [ref("cat"), ref("dog")], "discriminator": {"propertyName": "kind"}}
        | {"$defs": PETS},
        ['{"kind":"dog","lives":1}'],
        ['{"lives":1}'],
    ),
    "oneOf with optional tags": (
        {"oneOf": list(PETS.values())},
        ['{"kind":"dog","lives":1}', '{"kind":"cat","lives":1}'],
        ['{"lives":1}'],
    ),
    "oneOf required": (
        record("a", "b", "c", a=INTEGER, b=INTEGER, c=INTEGER)
        | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
        ['{"a":1}', '{"a":1,"b":2}', '{"a":1,"c":3}', '{"b":2,"c":3}'],
        ["{}", '{"b":2}', '{"a":1,"b":2,"c":3}'],
    ),
    "oneOf closed": (
        {"oneOf": [record(n, **{n: INTEGER}) | {"additionalProperties": False} for n in "ab"]},
        ['{"a":1}', '{"b":1}'],
        ["{}"],
    ),
    "oneOf property types": (
        {"oneOf": [record(a=INTEGER), record(a=STRING), record(a=record(b=INTEGER))]},
        ['{"a":1}', '{"a":""}', '{"a":{"b":1}}'],
        ['{"a":null}'],
    ),
    "oneOf patterns": (
        STRING | {"oneOf": [{"pattern": "^[a-z]+$"}, {"pattern": r"^\d+$"}, {"enum": ["-"]}]},
        ['"ab"', '"12"', '"-"'],
        ['"a1"'],
    ),
    "oneOf ranges": (
        {"oneOf": [INTEGER | {"maximum": 0}, INTEGER | {"minimum": 10}]},
        ["0", "10"],
        ["5"],
    ),
    "oneOf enums": ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, ["1", "3"], ["2"]),
    "oneOf items": (
        {"oneOf": [{"type": "array", "items": kind} for kind in (INTEGER, STRING)]},
        ["[1,2]", '["a"]'],
        ["[]", '[1,"a"]'],
    ),
    "oneOf with many tags": (
        {"oneOf": [record(kind={"const": n}, **{f"p{n}": INTEGER}) for n in range(60)]},
        ['{"kind":59,"p59":1}'],
        ['{"kind":59,"p0":1}'],
    ),
    "oneOf of recursive references": (
        ref("filter")
        | {
            "$defs": {
                "filter": {"oneOf": [ref("all"), ref("any"), record(field=INTEGER)]},
                "all": record(all={"type": "array", "items": ref("filter")}),
                "any": record(any={"type": "array", "items": ref("filter")}),
            }
        },
        ['{"all":[{"any":[]},{"field":1}]}'],
        ['{"all":[],"any":[]}'],
    ),
    "dependentRequired": (
        record("card", "address", card=INTEGER, address=record(zip=INTEGER))
        | {"dependentRequired": {"card": ["address"]}},
        ["{}", '{"address":{"zip":1}}', '{"card":1,"address":{"zip":1}}'],
        ['{"card":1}', '{"x":1}', '{"address":{"zip":1,"x":1}}'],
    ),
    "dependencies on an undeclared name": (
        record("a", a=INTEGER) | {"dependencies": {"a": ["b"]}},
        ["{}", '{"a":1,"b":2}'],
        ['{"a":1}'],
    ),
    "dependentSchemas": (
        record("a", a=INTEGER) | {"dependentSchemas": {"a": record(b=STRING)}},
        ["{}", '{"a":1,"b":""}'],
        ['{"a":1}', '{"a":1,"b":2}', '{"c":1}'],
    ),
    "dependencies that branch on a value": (
        record(pet={"enum": ["no", "yes"]})
        | {
            "dependencies": {
                "pet": {
                    "oneOf": [
                        {"properties": {"pet": {"const": "no"}}},
                        record("pet", pet={"const": "yes"}, age=INTEGER),
                    ]
                }
            }
        },
        ['{"pet":"no"}', '{"pet":"yes","age":1}'],
        ['{"pet":"yes"}'],
    ),
    "not anything": ({"anyOf": [{"not": {}}, INTEGER]}, ["1"], ['""']),
    "recursive": (
        record("next", n=INTEGER, next={"$ref": "#"}),
        ['{"n":1,"next":{"n":2,"next":{"n":3}}}'],
        ['{"n":1,"next":{}}'],
    ),
    "recursive with type": (
        record("next", next={"type": "object", "$ref": "#"}),
        ['{"next":{"next":{}}}'],
        ['{"next":1}'],
    ),
    "anchor and id": (
        {"$id": "urn:example:a", "prefixItems": [{"$ref": "#n"}, {"$ref": "urn:example:a#n"}]}
        | {"items": False, "$defs": {"x": {"$anchor": "n", **INTEGER}}},
        ["[1,2]"],
        ['[1,""]', "[1,2,3]"],
    ),
    "escaped pointer": (
        {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER}},
        ["1"],
        ['""'],
    ),
    "pattern": (STRING | {"pattern": r"^[A-Z]{2}-\d+$"}, ['"AB-12"'], ['"AB-"', '"AB-٣"']),
    "unanchored": (STRING | {"pattern": "[a-z]/"}, ['"xa/by"'], ['"ab"']),
    "negated classes": (STRING | {"pattern": r"^\D\W$"}, ['"a-"'], ['"٣-"', '"aé"']),
    "maxLength": (
        STRING | {"maxLength": 2001},
        [json.dumps("é" * 2001), json.dumps("é" * 2001, ensure_ascii=False)],
        [json.dumps("a" * 2002)],
    ),
    "minLength": (STRING | {"minLength": 2}, ['"ab"'], ['"a"', json.dumps("🦩")]),
    "huge maximums": (
        {"maxItems": 10**20, "items": {"maxLength": 10**20, "maximum": 1e300}},
        ['["a",12]'],
        ["1"],
    ),
    "escapes": (STRING, [r'"\n\"\u00e9\ud83e\udda9"'], [r'"\ud83e"', r'"\x"', '"\n"']),
    "integer range": (INTEGER | {"minimum": -5, "exclusiveMaximum": 120}, ["-5", "119"], ["120"]),
    "number range": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
        ["0.01", "1.5", "1"],
        ["0", "0.0", "1.51", "-1"],
    ),
    "multipleOf": (INTEGER | {"multipleOf": 7}, ["-14", "0"], ["15"]),
    "int32": (INTEGER | {"format": "int32"}, ["2147483647"], ["2147483648"]),
    "enum": ({"enum": ["a", 1, None, [1], {"b": 2}]}, ["[1]", '{"b":2}', "null"], ['"b"']),
    "const": ({"const": 'a"\x01é'}, [r'"a\"\u0001é"'], ['"a"']),
    "items": ({"items": INTEGER, "minItems": 1, "maxItems": 2}, ["[1,2]"], ["[]", "[1,2,3]"]),
    "repeats allowed": ({"items": INTEGER, "uniqueItems": False}, ["[1,1]"], ['[""]']),
    "patternProperties": (
        {"patternProperties": {"^x-": INTEGER}},
        ['{"x-a":1}'],
        ['{"x-a":""}', '{"y":1}'],
    ),
    "propertyNames": (
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        ['{"b":1}'],
        ['{"c":1}'],
    ),
    "property count": (
        {"type": "object", "minProperties": 1, "maxProperties": 2},
        ['{"a":1}'],
        ["{}", '{"a":1,"b":2,"c":3}'],
    ),
    "keywords as names": (record(**{"not": INTEGER, "$ref": STRING}), ['{"not":1,"$ref":""}'], []),
    "annotations": (INTEGER | {"deprecated": True, "x-note": {"not": 1}}, ["1"], ['""']),
    "x-guidance is ignored": (
        {"type": "array", "x-guidance": {"item_separator": ";"}},
        [],
        ["[1;2]"],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED.values(), ids=ENFORCED)
def test_a_keyword_is_enforced(schema, good, bad):
    grammar = Grammar.json_schema(schema)
    assert [text for text in good + bad if matches(grammar, text)] == good
    texts = walks(grammar, 12)
    assert texts
    for text in texts:
        jsonschema.Draft202012Validator(schema).validate(grammar.value(text))


def test_the_most_optional_properties_can_be_skipped_or_written():
    names = [f"p{number}" for number in range(MAX_OPTIONAL)]
    grammar = Grammar.json_schema({"properties": dict.fromkeys(names, INTEGER)})
    assert matches(grammar, '{"p499":1}') and matches(grammar, '{"p0":1,"p1":2,"p300":3}')
    with pytest.raises(GrammarError, match=r"'properties' at # .* 501 are optional"):
        Grammar.json_schema({"properties": dict.fromkeys([*names, "more"], INTEGER)})


def test_the_keywords_of_older_drafts_are_enforced():
    bounded = INTEGER | {"minimum": 1, "exclusiveMinimum": True}
    schema = {"items": [{"$ref": "#/definitions/n"}], "additionalItems": STRING}
    grammar = Grammar.json_schema(schema | {"definitions": {"n": bounded}})
    assert [text for text in ('[2,""]', "[1]", "[2,2]") if matches(grammar, text)] == ['[2,""]']


REFUSALS = [
    *((keyword, {keyword: {"a": STRING}}) for keyword in REFUSED),
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("format", STRING | {"format": "credit-card"}),
    ("pattern", STRING | {"pattern": "^(?=a)b"}),
    ("pattern", STRING | {"pattern": r"(a)\1"}),
    ("pattern", STRING | {"pattern": r"\bword"}),
    ("pattern", STRING | {"pattern": "[a"}),
    ("pattern", STRING | {"pattern": "a\\"}),
    ("pattern", STRING | {"pattern": "a" * 10_001}),
    ("patternProperties", {"patternProperties": {"a": INTEGER, "b": STRING}}),
    ("propertyNames", {"propertyNames": {"format": "email"}}),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
    ("oneOf", {"oneOf": [{"const": 1}, {"const": 1.0}]}),
    ("oneOf", {"oneOf": [STRING | {"pattern": "a"}, STRING | {"pattern": "b"}, INTEGER]}),
    ("oneOf", {"oneOf": [record("a", a=INTEGER), record(a=INTEGER, b=INTEGER)]}),
    ("dependencies", {"dependencies": {name: ["z"] for name in "abcdefghi"}}),
    ("dependentRequired", {"dependentRequired": {"a": "b"}}),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("maxProperties", record("a", "b", "c", a=True, b=True, c=True) | {"maxProperties": 2}),
    ("minimum", INTEGER | {"minimum": 5, "maximum": 4}),
    ("minimum", INTEGER | {"minimum": 2**60}),
    ("minimum", INTEGER | {"minimum": "5"}),
    ("minLength", STRING | {"minLength": 10**9}),
    ("maxLength", STRING | {"maxLength": -1}),
    ("multipleOf", INTEGER | {"multipleOf": 0}),
    ("const", {"const": 2**53 + 1}),
    ("enum", {"enum": []}),
    ("type", {"type": "str"}),
    ("required", {"type": "object", "required": True}),
    ("$ref", {"$ref": "other.json#/a"}),
    ("$ref", {"$ref": "urn:example:elsewhere"}),
    ("$ref", ref("missing")),
]


@pytest.mark.parametrize(("keyword", "schema"), REFUSALS, ids=[name for name, _ in REFUSALS])
def test_what_cannot_be_enforced_is_refused_by_keyword_and_path(keyword, schema):
    with pytest.raises(GrammarError) as caught:
        Grammar.json_schema(
            record(fine=STRING, rows=ref("row")) | {"$defs": {"row": record(x=schema)}}
        )
    assert f"'{keyword}' at #/$defs/row/properties/x " in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_reference_to_a_file_is_not_read(tmp_path):
    (tmp_path / "part.json").write_text(json.dumps(INTEGER))
    with pytest.raises(GrammarError, match="nothing is fetched"):
        Grammar.json_schema({"$ref": (tmp_path / "part.json").as_uri()})


@pytest.mark.parametrize("schema", [{"$ref": "#"}, record(next={"$ref": "#"})])
def test_a_schema_whose_values_never_end_is_refused(schema):
    with pytest.raises(GrammarError, match=r"'\$ref' at # .* every value must hold another"):
        Grammar.json_schema(schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (False, "no output can fit"),
        ({"maximum": float("nan")}, "not plain JSON"),
        ({"const": {1, 2}}, "holds a set"),
        ({"const": "\ud800"}, "surrogate"),
        (record(a="string"), "#/properties/a must be an object"),
        ({"allOf": [INTEGER, STRING]}, "Unsatisfiable"),
    ],
)
def test_a_broken_schema_is_refused(schema, message):
    with pytest.raises(GrammarError, match=message):
        Grammar.json_schema(schema)


READERS = {
    "date": date,
    "time": time,
    "time-local": time,
    "date-time": datetime,
    "date-time-local": datetime,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
    "uuid4": uuid.UUID,
}


@pytest.mark.parametrize("name", sorted({*BUILT_IN, *PATTERNS}))
def test_a_format_yields_only_text_of_that_format(name):
    schema = STRING | {"format": name}
    grammar = Grammar.json_schema(schema)
    texts = walks(grammar, 25 if name in READERS else 4)
    assert texts and not matches(grammar, '"not that!"')
    for text in texts:
        TypeAdapter(READERS.get(name, str)).validate_json(text)


def test_a_date_is_a_day_of_the_calendar():
    grammar = Grammar.json_schema(STRING | {"format": "date", "pattern": "-29$|^0"})
    days = ["2024-02-29", "2000-02-29", "2023-02-29", "1900-02-29", "0000-01-01", "2024-01-01"]
    assert [day for day in days if matches(grammar, f'"{day}"')] == days[:2]


def test_each_layout_allows_its_own_whitespace():
    value = {"a": [1, 2], "b": "x"}
    schema = record(a={"items": INTEGER}, b=STRING)
    texts = [
        json.dumps(value, separators=(",", ":")),
        json.dumps(value),
        json.dumps(value, indent=4),
    ]
    texts.append('{"a":' + " " * 100 + '[1,2],"b":"x"}')

    def allowed(layout):
        return [text for text in texts if matches(Grammar.json_schema(schema, layout=layout), text)]

    assert (allowed("compact"), allowed("spaced")) == ([texts[0]], [texts[1]])
    assert allowed("flexible") == texts[:3]
    with pytest.raises(InputError, match="compact, spaced, flexible"):
        Grammar.json(layout="pretty")


NAMES = st.sampled_from(["a", "b", "ab"])
COUNTS = st.integers(0, 3)
BOUNDS = st.integers(-1200, 1200) | st.integers(-1200, 1200).map(lambda number: number / 100)
VALUES = st.sampled_from([None, True, 0, 1, 1.5, "a", "b", [1], {"a": 1}])
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
SIMPLE = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True),
    "const": VALUES,
    "enum": st.lists(VALUES, min_size=1, max_size=3),
    "pattern": st.sampled_from(["^a", "b$", r"^\d+$", r"^[\w.]\S?$", r"^\D$"]),
    "multipleOf": st.sampled_from([2, 3, 0.5]),
    "required": st.lists(NAMES, max_size=2, unique=True),
    "$ref": st.just("#/$defs/shared"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), BOUNDS),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), COUNTS),
    **dict.fromkeys(("minProperties", "maxProperties"), COUNTS),
}


def with_some_of(keywords):
    pairs = [st.tuples(st.just(name), values) for name, values in keywords.items()]
    return st.lists(st.one_of(pairs), max_size=4).map(dict)


def containing(schemas):
    lists = st.lists(schemas, min_size=1, max_size=3)
    nested = {
        "properties": st.dictionaries(NAMES, schemas, max_size=3),
        "patternProperties": st.dictionaries(st.just("^a"), schemas),
        "propertyNames": st.sampled_from([{"pattern": "^b"}, {"maxLength": 1}, {"enum": ["a"]}]),
        "dependentRequired": st.dictionaries(NAMES, SIMPLE["required"], max_size=2),
        "dependentSchemas": st.dictionaries(NAMES, schemas, max_size=2),
        **dict.fromkeys(("items", "additionalProperties"), schemas | st.booleans()),
        **dict.fromkeys(("prefixItems", "allOf", "anyOf", "oneOf"), lists),
    }
    return st.builds(lambda a, b: a | b, with_some_of(nested), with_some_of(SIMPLE))


SCHEMAS = st.recursive(with_some_of(SIMPLE), containing, max_leaves=5)


def refused_or_valid(schema):
    try:
        grammar = Grammar.json_schema(schema)
    except GrammarError as error:
        assert " at #" in str(error)
        return
    for text in walks(grammar, 5, limit=150):
        jsonschema.Draft202012Validator(schema).validate(grammar.value(text))


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(SCHEMAS, st.sampled_from([INTEGER, record("a", a=ref("shared")), PETS["cat"]]))
def test_any_schema_is_refused_or_yields_only_valid_values(schema, shared):
    schema = schema | {"$defs": {"shared": shared}}
    refused_or_valid(schema)


BRANCHES = st.builds(
    lambda properties, required, others: (
        {"type": "object", "properties": properties} | {"required": required, **others}
    ),
    st.dictionaries(NAMES, SCHEMAS, max_size=2),
    SIMPLE["required"],
    st.sampled_from([{}, {"additionalProperties": False}, {"additionalProperties": INTEGER}]),
)


@given(st.lists(BRANCHES | SCHEMAS, min_size=2, max_size=3), BRANCHES | st.just({}))
def test_a_value_written_for_one_branch_fits_no_other(branches, beside):
    schema = beside | {"oneOf": branches, "$defs": {"shared": PETS["cat"]}}
    refused_or_valid(schema)
