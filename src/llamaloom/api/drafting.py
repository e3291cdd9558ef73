"""Opens a draft model, once its vocabulary is known to agree with the target's."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from llamaloom import checks
from llamaloom.api import sizing
from llamaloom.engine.speculation.draft_model import DraftModel
from llamaloom.errors import ModelError
from llamaloom.native.vocabulary import NativeVocabulary

if TYPE_CHECKING:
    from llamaloom.api.model import Model

_SIZE_TOLERANCE = 128
_FIRST_COMPARED = 5
_INHERITED = ("batch_size", "flash_attention", "check_memory")


def open_draft(
    target: Model, options: Mapping[str, Any], context_size: int, sequences: int
) -> DraftModel:
    """Open `options["draft"]`. Its native context keeps its weights alive."""
    confidence = checks.number("draft_confidence", options.get("draft_confidence", 0.6), 0, 1)
    largest = checks.integer(
        "draft_context_size", options.get("draft_context_size", context_size), 2
    )
    source, kind = options["draft"], type(target)
    source = getattr(source, "_model", source)
    with nullcontext(source) if isinstance(source, kind) else kind(source) as model:
        if fault := disagreement(target._native.vocabulary, model._native.vocabulary):
            raise ModelError(
                f"{model.info.path.name} cannot draft for {target.info.path.name}: {fault}. "
                "Use a smaller model of the same family."
            )
        inherited = {name: options[name] for name in _INHERITED if name in options}
        sized = sizing.create(
            model, {**inherited, "context_size": (2, largest)}, sequences, sequences + 1
        )
    return DraftModel(
        sized.backend,
        context_size=sized.context_size,
        vocabulary_size=model.info.vocabulary_size,
        target_size=target.info.vocabulary_size,
        confidence=confidence,
        weight=model.info.size / target.info.size,
    )


def disagreement(target: NativeVocabulary, draft: NativeVocabulary) -> str | None:
    """Why the same ids would not mean the same text to both, if they would not."""
    if target.kind != draft.kind:
        return f"its vocabulary is of type {draft.kind}, not {target.kind}"
    for name in ("bos", "eos", "adds_bos", "adds_eos"):
        if getattr(target, name) != getattr(draft, name):
            return f"its {name} is {getattr(draft, name)}, not {getattr(target, name)}"
    if abs(target.size - draft.size) > _SIZE_TOLERANCE:
        return f"it has {draft.size:,} tokens, more than {_SIZE_TOLERANCE} off {target.size:,}"
    for token in range(_FIRST_COMPARED, min(target.size, draft.size)):
        if target.text(token) != draft.text(token):
            return f"its token {token} is {draft.text(token)!r}, not {target.text(token)!r}"
    return None
