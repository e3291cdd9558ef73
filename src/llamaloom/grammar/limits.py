"""How large a schema or grammar may be."""

from __future__ import annotations

from llamaloom.errors import GrammarError, InputError

MAX_SOURCE = 500_000
"""Characters of a schema, a grammar or a list of choices."""
MAX_REGEX = 10_000
"""Characters of one regex. The time to compile one can grow with the square of its length."""
MAX_SCHEMA_DEPTH = 100
"""Levels of JSON in a schema. An object inside an object takes two."""
MAX_REFERENCES = 2_000
"""Distinct targets of `$ref` in a schema."""
MAX_GROUP_DEPTH = 25
"""Levels of parentheses and repetitions in a GBNF rule."""
MAX_MINIMUM = 100_000
"""The largest `minLength`, `minItems` or lower bound of a GBNF repetition."""
MAX_OPTIONAL = 500
"""Optional properties of one object, or repetitions in one GBNF sequence. The cost of a
token grows with the square of their number."""
MAX_PATTERNS = 128
"""`patternProperties` of one object. The time to compile grows with their fourth power."""
MAX_DEPENDENCIES = 8
"""Optional properties of one object that others depend on. Each doubles its grammar."""
MAX_COMPARISONS = 200_000
"""Steps spent on comparing the branches of one schema."""
COMPILE_SECONDS = 10.0
MAX_COMPILES = 4
"""Grammars that compile at once, with those that ran out of time and have yet to end."""
LARGE_SOURCE = 4096
"""Characters past which a grammar may take only one of half those threads."""


def check_text(text: object, what: str, limit: int) -> str:
    """Return `text` if it is valid Unicode of at most `limit` characters."""
    if not isinstance(text, str):
        raise InputError(f"The {what} must be a string, not {type(text).__name__}.")
    if len(text) > limit:
        raise GrammarError(
            f"The {what} has {len(text):,} characters but the limit is {limit:,}. Make it smaller."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GrammarError(
            f"The {what} holds half a surrogate pair at character {error.start:,}. Remove it."
        ) from None
    return text
