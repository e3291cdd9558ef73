"""Prometheus metrics. The engines' counts are read at a scrape, so a token costs nothing here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import llamaloom as ll

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


class Metrics(Collector):
    """One app's metrics, in a registry of its own."""

    def __init__(
        self,
        llm: ll.AsyncLLM | None,
        embedder: ll.AsyncEmbedder | None,
        reranker: ll.AsyncReranker | None,
    ) -> None:
        self._llm = llm
        self._encoders = {"embedding": embedder, "rerank": reranker}
        self._registry = registry = CollectorRegistry()
        self.answers = Counter(
            "llamaloom_http_requests",
            "Requests that have ended. Status 499 means that the client left.",
            ["route", "status"],
            registry=registry,
        )
        self.open_requests = Gauge(
            "llamaloom_http_requests_open", "POST requests being answered.", registry=registry
        )
        self._first_token = Histogram(
            "llamaloom_time_to_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._rate = Histogram(
            "llamaloom_tokens_per_second",
            "The speed of one generation, after its first token.",
            buckets=_RATES,
            registry=registry,
        )
        registry.register(self)

    def observe(self, result: ll.Result) -> None:
        """Note a generation that has ended."""
        self._first_token.observe(result.first_token_seconds)
        count, seconds = len(result.tokens) - 1, result.seconds - result.first_token_seconds
        if count > 0 and seconds > 0:
            self._rate.observe(count / seconds)

    def render(self) -> bytes:
        """The text that Prometheus scrapes."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        # An engine that is still loading has no counts.
        with suppress(ll.StateError):
            if self._llm is not None:
                yield from _generator_metrics(self._llm.stats())
        for kind, encoder in self._encoders.items():
            with suppress(ll.StateError):
                if encoder is not None:
                    stats, name = encoder.stats(), f"llamaloom_{kind}"
                    yield CounterMetricFamily(f"{name}_inputs", "Inputs finished.", stats.inputs)
                    yield CounterMetricFamily(
                        f"{name}_tokens", "Tokens computed.", stats.computed_tokens
                    )


def _generator_metrics(stats: ll.Stats) -> Iterator[Metric]:
    gauges = {
        "requests_queued": (stats.queued, "Generations that wait for a sequence."),
        "requests_running": (stats.running, "Generations that hold a sequence."),
        "cells_used": (stats.used_cells, "Cells in use, with those of cached prefixes."),
        "cache_bytes": (stats.cache_bytes, "Cached prefixes in host memory."),
    }
    counters = {
        "prompt_tokens": (stats.prompt_tokens, "Tokens in prompts."),
        "cached_tokens": (stats.cached_tokens, "Prompt tokens found in the prefix cache."),
        "generated_tokens": (stats.generated_tokens, "Tokens generated."),
        "computed_tokens": (stats.computed_tokens, "Rows in the model's batches."),
        "draft_proposed_tokens": (stats.drafts.proposed, "Tokens drafted."),
        "draft_accepted_tokens": (stats.drafts.accepted, "Drafted tokens that were right."),
        "steps": (stats.steps, "Batches run."),
        "pauses": (stats.pauses, "Generations put aside for lack of room."),
        "busy_seconds": (stats.busy_seconds, "Time that the engine has worked."),
        "decode_seconds": (stats.decode_seconds, "The part of that time inside llama.cpp."),
    }
    for name, (level, text) in gauges.items():
        yield GaugeMetricFamily(f"llamaloom_{name}", text, level)
    for name, (total, text) in counters.items():
        yield CounterMetricFamily(f"llamaloom_{name}", text, total)
