"""Output heads that config.json ties to the embeddings. As in transformers, the weights decide."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from llamaloom.models.importer.plan import Plan, plan_import
from llamaloom.models.importer.weights import STORAGE, Weight, widen

HEAD = "lm_head.weight"
# How many are compared at once.
_ROWS = 1024


def leaves_out_head(plan: Plan, tensor_names: Collection[str]) -> bool:
    """Whether the plan puts the embeddings in the place of a head that is among the tensors."""
    stored = HEAD in map(plan.blueprint.plain_name, tensor_names)
    return stored and not has_head(plan) and has_head(_untied(plan))


def with_own_head(plan: Plan, weights: Mapping[str, Weight]) -> Plan:
    """The plan, untied if the weights hold a head that differs from the embeddings."""
    if not leaves_out_head(plan, weights):
        return plan
    found = {plan.blueprint.plain_name(name): weight for name, weight in weights.items()}
    table = found.get(plan.blueprint.embeddings or "")
    return plan if table is None or _equal(table, found[HEAD]) else _untied(plan)


def has_head(plan: Plan) -> bool:
    """Whether the plan reads the checkpoint's head."""
    return any(slot.source == HEAD for slot in plan.blueprint.slots)


def _untied(plan: Plan) -> Plan:
    return plan_import(plan.checkpoint, untied=True)


def _equal(one: Weight, other: Weight) -> bool:
    if one.shape != other.shape or not {one.dtype, other.dtype} <= STORAGE.keys():
        return False
    return all(
        np.array_equal(widen(one.read(start, _ROWS)), widen(other.read(start, _ROWS)))
        for start in range(0, one.shape[0], _ROWS)
    )
