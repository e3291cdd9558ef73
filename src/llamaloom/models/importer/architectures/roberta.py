"""RoBERTa and XLM-RoBERTa: a BERT whose positions are counted from after its padding token."""

from __future__ import annotations

from llamaloom.models.importer.architectures import bert
from llamaloom.models.importer.blueprint import Blueprint, Config


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a RoBERTa, with its classifier if it is a cross-encoder."""
    padding = config.get("pad_token_id", 1)
    first = 1 if padding == 0 else config.count("pad_token_id", 1) + 1
    head = ("classifier.dense", "classifier.out_proj")
    return bert.blueprint(config, embeds=embeds, first_position=first, head=head)
