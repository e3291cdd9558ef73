"""Counts of the work done."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class DraftStats:
    """Draft tokens: each one proposed ends up accepted, refuted, or unused (never compared)."""

    proposed: int = 0
    accepted: int = 0
    refuted: int = 0
    unused: int = 0


@dataclass
class Meter:
    """One sequence's tokens.

    Of the `input_tokens` given, `cached_tokens` were found already computed. `replayed_tokens`
    were computed again because the memory could not rewind. `shifted_tokens` were dropped
    because the sequence was full.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    replayed_tokens: int = 0
    shifted_tokens: int = 0


@dataclass
class Stats:
    """A context's totals since it opened, and its load now.

    `steps` counts native batches, `computed_tokens` their rows, and `decode_seconds` the time
    inside them. `busy_seconds` adds the engine's own work. `pauses` counts requests that were
    put aside for lack of cells or sequences. `cache_bytes` is the host tier of the prefix cache.
    `encoded_images` counts the images that went through the projector.
    """

    steps: int = 0
    computed_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    forced_tokens: int = 0
    replayed_tokens: int = 0
    drafts: DraftStats = field(default_factory=DraftStats)
    requests: int = 0
    pauses: int = 0
    decode_seconds: float = 0.0
    busy_seconds: float = 0.0
    running: int = 0
    queued: int = 0
    threads: int = 0
    used_cells: int = 0
    allocated_cells: int = 0
    cache_bytes: int = 0
    encoded_images: int = 0


@dataclass(frozen=True)
class Timings:
    """llama.cpp's own times, for batches of several rows and for those of one."""

    batched_tokens: int
    batched_seconds: float
    single_tokens: int
    single_seconds: float
