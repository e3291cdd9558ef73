"""From a JSON Schema to the `%json {...}` that enforces it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal

from llamaloom.errors import GrammarError
from llamaloom.grammar.faults import expression_fault, json_expression
from llamaloom.grammar.limits import MAX_SCHEMA_DEPTH, MAX_SOURCE, check_text
from llamaloom.grammar.schema.document import Document, Schema, refuse
from llamaloom.grammar.schema.one_of import refuse_overlap
from llamaloom.grammar.schema.rewrite import Rewriter

Layout = Literal["compact", "spaced", "flexible"]
DEFAULT_LAYOUT: Layout = "compact"

LAYOUTS: dict[str, dict[str, Any]] = {
    "compact": {"whitespace_flexible": False},
    "spaced": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    # Bounded, because a model that may write whitespace for ever sometimes does.
    "flexible": {"whitespace_pattern": r" |\n[ \t]{0,40}"},
}

_TOO_DEEP = (
    f"The schema is nested more than {MAX_SCHEMA_DEPTH} levels deep. "
    "Move its inner parts to $defs and refer to them with $ref."
)


def serialize(schema: Any) -> str:
    """The schema as JSON text, which is also its key in the cache."""
    _check_size(schema)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=_plain)
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The schema is not plain JSON data: {error}.") from None
    return check_text(text, "schema", MAX_SOURCE)


def embed(text: str, layout: Layout) -> str:
    """The Lark expression for the schema in `text`. Raises `GrammarError` if there is none."""
    return json_expression(rewritten(text, layout))


def rewritten(text: str, layout: Layout) -> Schema:
    """The schema in `text` as llguidance enforces it. Its references all point into `$defs`."""
    rewriter = Rewriter(Document(json.loads(text)))
    schema = rewriter.run()
    options = dict(LAYOUTS[layout])
    if rewriter.mixes_names:
        # "\u0061" would pass as a further property, and then overwrite the declared "a".
        options["json_allowed_escapes"] = 'nrbtf"\\'
    else:
        options["json_allow_general_unicode_escapes"] = True
    shared = {"$defs": schema.get("$defs", {})}
    for path, index, branch in rewriter.narrowed:
        # llguidance would drop such a branch in silence.
        if _fault_of(branch | shared):
            refuse_overlap(path, index)
    schema = {**schema, "x-guidance": options}
    if fault := _fault_of(schema):
        _refuse_by_keyword(rewriter.parts, fault)
        raise GrammarError(f"The schema at # cannot be enforced: {fault}")
    return schema


def _fault_of(schema: Schema) -> str | None:
    return expression_fault(json_expression(schema))


def _plain(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _check_size(root: Any) -> None:
    """Dictionaries that share their parts, as YAML's anchors do, can stand for a vast text."""
    level, size = [root], 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | tuple):
                size += len(value)
                inner += value
            elif isinstance(value, Mapping):
                size += len(value)
                inner += [*value, *value.values()]
            if size > MAX_SOURCE:
                raise GrammarError(
                    f"The schema is longer than the limit of {MAX_SOURCE:,} characters. "
                    "Move its repeated parts to $defs and refer to them with $ref."
                )
        if not inner:
            return
        level = inner
    raise GrammarError(_TOO_DEEP)


def _refuse_by_keyword(parts: list[tuple[str, Schema]], fault: str) -> None:
    """llguidance names no place, so find the part and the keyword that fail in the same way."""
    failing = ((path, part, cause) for path, part in parts if (cause := _fault_of(part)))
    for path, part, cause in failing:
        # An unsatisfiable part is to blame only if the whole is unsatisfiable.
        if ("Unsatisfiable" in cause) != ("Unsatisfiable" in fault):
            continue
        for keyword in sorted(part, key=lambda name: name == "type"):
            if not _fault_of({name: value for name, value in part.items() if name != keyword}):
                refuse("pattern" if keyword == "allOf" else keyword, path, cause)
        raise GrammarError(f"The schema at {path} cannot be enforced: {cause}")
