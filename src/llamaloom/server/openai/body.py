"""The fields that chat and text completions share."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from llamaloom.server.generation.sampling_fields import SamplingBody
from llamaloom.server.http.bodies import Fields, check_count, check_schema
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.limits import Limits

_LOGPROB_BYTES = 64
# Cutting choices shorter than this would be no answer, so the request is refused instead.
_LEAST_SHARE = 256


class _StreamOptions(Fields):
    include_usage: bool | None = None


class _JsonSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    # llama-server's clients put a schema here.
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ChoicesBody(SamplingBody):
    """A request for `n` choices, which a schema, a grammar or a regex may hold."""

    n: int = Field(1, ge=1)
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None

    grammar: str | None = None
    regex: str | None = None

    def check(self, limits: Limits) -> None:
        super().check(limits)
        check_count("n", self.n, limits.max_n, "choices")
        constraints = {"response_format": self._schema(), "grammar": self.grammar or None}
        constraints["regex"] = self.regex
        given = {name: value for name, value in constraints.items() if value is not None}
        if len(given) > 1:
            raise Refusal(f"{' and '.join(given)} were given together. Give one.", [*given][1])
        for name, value in given.items():
            check_schema(name, value, limits)

    def keywords(self, choice: int) -> dict[str, Any]:
        held = {"schema": self._schema(), "grammar": self.grammar or None, "regex": self.regex}
        return {**super().keywords(choice), **held}

    def _schema(self) -> dict[str, Any] | None:
        shape = self.response_format
        if shape is None or shape.type == "text":
            return None
        if shape.json_schema:
            return shape.json_schema.definition
        if shape.definition is None and shape.type == "json_schema":
            name = "response_format.json_schema"
            raise Refusal(f"{name} is required.", name, code="missing_required_parameter")
        return {"type": "object"} if shape.definition is None else shape.definition


def tokens_within(
    limits: Limits,
    max_tokens: int | None,
    choices: int,
    top: int | None,
    *,
    echoed_tokens: int = 0,
    echoed_bytes: int = 0,
) -> int | None:
    """`max_tokens`, lowered so that the answer stays in its limit, with `top` log-probabilities.

    What is echoed counts for all the choices together. A lone choice is bounded by the context.
    """
    each = 0 if top is None else _LOGPROB_BYTES * max(top, 1)
    room = limits.max_answer_bytes - echoed_bytes - each * echoed_tokens
    wanted = 0 if choices == 1 else _LEAST_SHARE if max_tokens is None else max_tokens
    if (excess := each * choices * min(wanted, _LEAST_SHARE) - room) > 0:
        raise Refusal(
            f"The answer could take {limits.max_answer_bytes + excess:,} bytes or more; the limit "
            f"is {limits.max_answer_bytes:,}. Ask for fewer choices, tokens or log-probabilities.",
            "n" if choices > 1 else "logprobs",
            code="limit_exceeded",
        )
    if not each or choices == 1:
        return max_tokens
    share = room // (each * choices)
    return share if max_tokens is None else min(share, max_tokens)
