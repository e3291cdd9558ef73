"""Opens a draft model, once its vocabulary is known to agree with the target's."""

from __future__ import annotations

from contextlib import closing, nullcontext
from dataclasses import replace

from llamaloom.engine.runner import ModelRunner
from llamaloom.engine.speculation.draft_model import DraftModel
from llamaloom.errors import ModelError
from llamaloom.host import checks
from llamaloom.native.vocabulary import NativeVocabulary
from llamaloom.runtime import sizing
from llamaloom.runtime.config import ContextConfig
from llamaloom.runtime.weights import Weights

_SIZE_TOLERANCE = 128
_FIRST_COMPARED = 5


def open_draft(
    target: Weights, config: ContextConfig, context_size: int, runner: ModelRunner
) -> DraftModel:
    """Open `config.draft`. Its native context keeps its weights alive."""
    confidence = checks.number("draft_confidence", config.draft_confidence, 0, 1)
    if config.draft_context_size is not None:
        context_size = checks.integer("draft_context_size", config.draft_context_size, 2)
    own = ContextConfig(
        context_size=(2, context_size),
        # One more slot keeps a finished request's prefix for the next.
        sequences=config.sequences + 1,
        batch_size=config.batch_size,
        flash_attention=config.flash_attention,
        check_memory=config.check_memory,
    )
    # A count of layers is the target's own, but none and all mean the same for any model.
    layers = target.config.gpu_layers if target.config.gpu_layers in (0, -1) else None
    given, loading = (
        config.draft,
        replace(
            target.config,
            gpu_layers=layers,
            on_progress=config.on_progress or target.config.on_progress,
            check_memory=config.check_memory,
            context=own,
        ),
    )
    loaded = isinstance(given, Weights)
    with nullcontext(given) if loaded else closing(Weights(given, loading)) as draft:
        if fault := disagreement(target.vocabulary, draft.vocabulary):
            raise ModelError(
                f"{draft.info.path.name} cannot draft for {target.info.path.name}: {fault}.",
                remedy="Use a smaller model of the same family.",
            )
        sized = sizing.create(draft, own)
    return DraftModel(
        sized.backend,
        runner,
        context_size=sized.context_size,
        vocabulary_size=draft.info.vocabulary_size,
        target_size=target.info.vocabulary_size,
        confidence=confidence,
        weight=draft.info.size / target.info.size,
    )


def disagreement(target: NativeVocabulary, draft: NativeVocabulary) -> str | None:
    """Why the same ids would not mean the same text to both, if they would not."""
    if target.kind != draft.kind:
        return f"its vocabulary is of type {draft.kind}, not {target.kind}"
    added = [name for name in ("bos", "eos") if getattr(target, f"adds_{name}")]
    for name in ("adds_bos", "adds_eos", *added):
        if getattr(target, name) != getattr(draft, name):
            return f"its {name} is {getattr(draft, name)}, not {getattr(target, name)}"
    if abs(target.size - draft.size) > _SIZE_TOLERANCE:
        return f"it has {draft.size:,} tokens, more than {_SIZE_TOLERANCE} off {target.size:,}"
    for token in range(_FIRST_COMPARED, min(target.size, draft.size)):
        if target.text(token) != draft.text(token):
            return f"its token {token} is {draft.text(token)!r}, not {target.text(token)!r}"
    return None
