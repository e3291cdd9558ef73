"""A table's columns: the input's, and beside them the answer's. Each has one type."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from llamaloom.bulk.rows import loose_name
from llamaloom.errors import InputError

MAX_COLUMNS = 16_384
"""As many as a spreadsheet has."""
_MAX_FIELDS = 256
_MAX_DEPTH = 16
_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}

Kind: TypeAlias = "str | list[Kind] | dict[str, Kind] | None"
"""A JSON Schema type, "long", "vector" or "json"; [a kind]; an object's kinds; or unknown."""


@dataclass(frozen=True, kw_only=True)
class Answers:
    """What a job's records hold. `keys` have a column each; a `value` may have several."""

    keys: Mapping[str, Kind]
    schema: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Column:
    """The cells under a record's `key`, or under `member` of the object there."""

    name: str
    kind: Kind
    key: str
    member: str | None = None

    def cell(self, record: Mapping[str, Any]) -> Any:
        """This column's value, or None."""
        value = record.get(self.key)
        if self.member is not None:
            return value.get(self.member) if isinstance(value, dict) else None
        return None if isinstance(value, dict) else value


def find_columns(
    records: Iterable[Mapping[str, Any]], answers: Answers, needed: Sequence[str]
) -> list[Column]:
    """Columns that hold every one of `records`. With none, the input has those `needed`."""
    kinds: dict[str, dict[str | None, Kind]] = {"input": {}}
    for key, kind in {**answers.keys, "error": "string"}.items():
        kinds[key] = {None: kind}
    properties = answers.schema.get("properties")
    if properties and isinstance(properties, dict):
        kinds["value"] = {name: _declared(schema) for name, schema in properties.items()}
    elif "value" in kinds:
        kinds["value"] = {None: _declared(answers.schema)} if _declared(answers.schema) else {}
    for record in records:
        for key in ("input", "value"):
            if (value := record.get(key)) is not None and key in kinds:
                found = kinds[key]
                for member, cell in value.items() if isinstance(value, dict) else [(None, value)]:
                    found[member] = _widened(found.get(member), cell)
                if len(found) > MAX_COLUMNS:
                    raise InputError(
                        f"The rows have more than {MAX_COLUMNS:,} different columns.",
                        remedy="Write JSON Lines instead.",
                    )
    kinds["input"] = kinds["input"] or dict.fromkeys(needed)
    return _named({key: found or {None: None} for key, found in kinds.items()})


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _named(kinds: Mapping[str, Mapping[str | None, Kind]]) -> list[Column]:
    """The input keeps its names, then the schema's fields do. The rest give way."""
    wanted = [(key, member) for key, found in kinds.items() for member in found]
    names, taken = {}, set()
    for key, member in sorted(wanted, key=lambda pair: pair[1] is None):
        name = ("output" if key in ("text", "value") else key) if member is None else member
        while loose_name(name) in taken and (key != "input" or member is None):
            name = f"output_{name}"
        taken.add(loose_name(name))
        names[key, member] = name
    return [Column(names[key, member], kinds[key][member], key, member) for key, member in wanted]


def _declared(schema: Any) -> Kind:
    """The type that a schema states, so that a column's type does not depend on the answers."""
    kind = schema.get("type") if isinstance(schema, Mapping) else None
    if kind == "array":
        return [_declared(schema.get("items"))]
    return str(kind) if kind in _SCALARS.values() else None


def _widened(kind: Kind, value: Any, depth: int = 0) -> Kind:
    """The narrowest kind that holds all that `kind` does, and `value`."""
    if value is None or kind == "json":
        return kind
    # A sheet's empty cell is no reason to turn its column's numbers into text.
    if value == "" and not depth:
        return kind
    if depth > _MAX_DEPTH:
        return "json"
    if isinstance(value, list) and isinstance(kind, list | None):
        item = kind[0] if kind else None
        for each in value:
            item = _widened(item, each, depth + 1)
        return [item]
    if isinstance(value, dict) and isinstance(kind, dict | None):
        fields = kind or {}
        for name, each in value.items():
            fields[name] = _widened(fields.get(name), each, depth + 1)
        return fields if len(fields) <= _MAX_FIELDS else "json"
    own = _SCALARS.get(type(value), "json")
    if own == "integer" and abs(value) > 2**53:
        # A float would round it.
        own = "long" if abs(value) < 2**63 else "json"
    if kind is None or kind == own:
        return own
    if kind == "integer" and own in ("number", "long"):
        return own
    return kind if own == "integer" and kind in ("number", "long") else "json"
