"""Checks on what a contestant produced, so that a fast wrong answer shows."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any


def grade_records(
    replies: Sequence[str], answers: Sequence[dict[str, Any]], schema: dict[str, Any]
) -> dict[str, float]:
    """The share of valid replies and of right fields. An invalid reply has no field right."""
    # Imported late, to keep it out of the peak memory of the jobs that do not need it.
    import jsonschema

    valid = right = 0
    for reply, answer in zip(replies, answers, strict=True):
        try:
            value = json.loads(reply)
            jsonschema.validate(value, schema)
        except (ValueError, jsonschema.ValidationError):
            continue
        valid += 1
        right += sum(value[name] == expected for name, expected in answer.items())
    return {"valid": valid / len(answers), "accuracy": right / sum(map(len, answers))}


def choice_accuracy(totals: Sequence[Sequence[float]], answers: Sequence[int]) -> float:
    """The share of questions whose right choice has the highest total."""
    right = sum(row[answer] == max(row) for row, answer in zip(totals, answers, strict=True))
    return right / len(answers)


def repetition(replies: Sequence[str]) -> float:
    """The share of four-word runs that occurred before, in the same reply or an earlier one.

    Loops and stock phrases raise it, and they make speculation look better than it is.
    """
    runs = [
        tuple(words[start : start + 4])
        for words in map(str.split, replies)
        for start in range(len(words) - 3)
    ]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def percentile(values: Sequence[float], share: float) -> float:
    """The smallest value that at least `share` of the values do not exceed."""
    return sorted(values)[max(math.ceil(share * len(values)) - 1, 0)]
