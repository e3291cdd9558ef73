"""The jobs for a GPU. No two runs share a prefix, because the contestants stay loaded."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import Any

from benchmarks.jobs import ChatJob
from benchmarks.race import numbered
from benchmarks.texts import prose, records

# Random weights never close a string or end a number, so the schema has to.
_BOUNDS = {"string": {"maxLength": 16}, "integer": {"minimum": 1, "maximum": 999}}
SCHEMA: dict[str, Any] = {
    **records.SCHEMA,
    "properties": {
        name: field if "enum" in field else field | _BOUNDS.get(field["type"], {})
        for name, field in records.SCHEMA["properties"].items()
    },
}


def _streams(count: int) -> Callable[[Random], ChatJob]:
    def make(random: Random) -> ChatJob:
        prompts = [numbered(random, random.choice(prose.QUESTIONS)) for _ in range(count)]
        return ChatJob(conversations=[[text] for text in prompts], max_tokens=256, in_flight=count)

    return make


def _shared_prefix(random: Random) -> ChatJob:
    return ChatJob(
        conversations=[prose.enquiries(random, 1) for _ in range(64)],
        system=numbered(random, prose.house_rules(random, 500)),
        max_tokens=64,
        in_flight=32,
    )


def _extract(random: Random) -> ChatJob:
    orders = [records.order(random) for _ in range(64)]
    return ChatJob(
        conversations=[[text] for text, _ in orders],
        answers=[fields for _, fields in orders],
        system=numbered(random, records.instruction(random)),
        schema=SCHEMA,
        max_tokens=160,
        in_flight=32,
    )


JOBS = {
    "1-stream": _streams(1),
    "16-streams": _streams(16),
    "64-streams": _streams(64),
    "shared-prefix": _shared_prefix,
    "extract": _extract,
}


def make_job(name: str, seed: int) -> ChatJob:
    """The job of this name, with the text that `seed` selects."""
    return JOBS[name](Random(f"{name} {seed}"))
