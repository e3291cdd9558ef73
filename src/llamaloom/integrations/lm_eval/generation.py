"""A task's `generation_kwargs` as llamaloom's keywords."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from llamaloom.api.options import CompleteOptions
from llamaloom.errors import InputError

_MAX_TOKENS = 256


def generation_keywords(given: Mapping[str, Any], context_size: int) -> dict[str, Any]:
    """The keywords for one request. One that cannot be honoured is refused, not dropped."""
    keywords = dict(normalize_gen_kwargs(dict(given), _MAX_TOKENS))
    keywords["max_tokens"] = limit = keywords.pop("max_gen_toks")
    if limit >= context_size:
        raise InputError(
            f"The task generates up to {limit:,} tokens, which leaves no room for a prompt in a "
            f"context of {context_size:,}. Raise context_size or lower max_gen_toks."
        )
    keywords["stop"] = [stop for stop in keywords.pop("until") if stop]
    if keywords.pop("do_sample"):
        # The harness seeds `random`, so a run repeats while a task's repeats differ.
        plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "seed": random.getrandbits(53)}
        keywords = {**plain, **keywords}
    if keywords.get("top_k") == -1:
        keywords["top_k"] = 0
    if "repetition_penalty" in keywords:
        keywords["repeat_penalty"] = keywords.pop("repetition_penalty")
        keywords.setdefault("penalty_window", context_size)
    if keywords.get("num_beams") == 1:
        del keywords["num_beams"]
    if unknown := sorted(keywords.keys() - CompleteOptions.__optional_keys__):
        raise InputError(
            f"The task's generation_kwargs have {', '.join(unknown)}, which llamaloom does not "
            "support. Take that out of a copy of the task."
        )
    return keywords
