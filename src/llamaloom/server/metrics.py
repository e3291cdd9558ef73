"""Prometheus metrics. The engines' counts are read at a scrape, so a token costs nothing here."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import llamaloom as ll
from llamaloom.server.models.catalog import Catalog
from llamaloom.server.models.kinds import Kind
from llamaloom.server.models.model import ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
# By metric: the field of the engine's stats, and its meaning.
_GAUGES = {
    "requests_queued": ("queued", "Generations that wait for a sequence."),
    "requests_running": ("running", "Generations that hold a sequence."),
    "cells_used": ("used_cells", "Cells in use, with those of cached prefixes."),
    "cache_bytes": ("cache_bytes", "Cached prefixes in host memory."),
}
_COUNTERS = {
    Kind.GENERATOR: {
        "prompt_tokens": ("prompt_tokens", "Tokens in prompts."),
        "cached_tokens": ("cached_tokens", "Prompt tokens found in the prefix cache."),
        "generated_tokens": ("generated_tokens", "Tokens generated."),
        "computed_tokens": ("computed_tokens", "Rows in the model's batches."),
        "draft_proposed_tokens": ("draft_proposed", "Tokens drafted."),
        "draft_accepted_tokens": ("draft_accepted", "Drafted tokens that were right."),
        "encoded_images": ("encoded_images", "Images encoded."),
        "steps": ("steps", "Batches run."),
        "pauses": ("pauses", "Generations put aside for lack of room."),
        "busy_seconds": ("busy_seconds", "Time that the engine has worked."),
        "decode_seconds": ("decode_seconds", "The part of that time inside llama.cpp."),
    },
    **{
        kind: {
            f"{name}_inputs": ("inputs", "Inputs finished."),
            f"{name}_tokens": ("computed_tokens", "Tokens computed."),
        }
        for kind, name in ((Kind.EMBEDDER, "embedding"), (Kind.RERANKER, "rerank"))
    },
}


class Metrics(Collector):
    """One app's metrics, in a registry of its own. With several models, they have its label."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._labels = labels = ["model"] if catalog.several else []
        self._registry = registry = CollectorRegistry()
        self._answers = Counter(
            "llamaloom_http_requests",
            "Requests that have ended. Status 499 means that the client left.",
            ["route", "status", *labels],
            registry=registry,
        )
        self.open_requests = Gauge(
            "llamaloom_http_requests_open", "POST requests being answered.", registry=registry
        )
        self._first_token = Histogram(
            "llamaloom_time_to_first_token_seconds",
            "From joining the queue to the first token.",
            labels,
            buckets=_SECONDS,
            registry=registry,
        )
        self._rate = Histogram(
            "llamaloom_tokens_per_second",
            "The speed of one generation, after its first token.",
            labels,
            buckets=_RATES,
            registry=registry,
        )
        registry.register(self)

    def count(self, route: str, status: int, model: str) -> None:
        """Note a request that has ended."""
        self._answers.labels(route, status, *self._values(model)).inc()

    def observe(self, served: ServedModel, result: ll.Result) -> None:
        """Note a generation that has ended."""
        first_token, rate = (
            histogram.labels(served.name) if self._labels else histogram
            for histogram in (self._first_token, self._rate)
        )
        first_token.observe(result.first_token_seconds)
        count, seconds = len(result.tokens) - 1, result.seconds - result.first_token_seconds
        if count > 0 and seconds > 0:
            rate.observe(count / seconds)

    def render(self) -> bytes:
        """The text that Prometheus scrapes."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        # An adapter's work counts under its base, whose batches it shares.
        models = [one for one in self._catalog.models if one.base is one and one.name]
        yield from self._memory(models)
        for kind, counters in _COUNTERS.items():
            counts = {one: one.counts() for one in models if one.kind is kind}
            for name, (field, text) in counters.items() if counts else ():
                totals = CounterMetricFamily(f"llamaloom_{name}", text, labels=self._labels)
                for served, known in counts.items():
                    totals.add_metric(self._values(served.name), known[field])
                yield totals
        generators = [one for one in models if one.kind is Kind.GENERATOR]
        for name, (field, text) in _GAUGES.items() if generators else ():
            levels = GaugeMetricFamily(f"llamaloom_{name}", text, labels=self._labels)
            for served in generators:
                level = getattr(served.engine.stats(), field) if served.loaded else 0
                held_back = served.queue.held_back if field == "queued" else 0
                levels.add_metric(self._values(served.name), level + held_back)
            yield levels

    def _values(self, model: str) -> list[str]:
        return [model] if self._labels else []

    def _memory(self, models: list[ServedModel]) -> Iterator[Metric]:
        loaded = GaugeMetricFamily("llamaloom_model_loaded", "1 while in memory.", labels=["model"])
        loads = CounterMetricFamily("llamaloom_model_loads", "Times loaded.", labels=["model"])
        need = GaugeMetricFamily("llamaloom_model_bytes", "Its estimated need.", labels=["model"])
        for name, served in {one.name: one for one in reversed(models)}.items():
            loaded.add_metric([name], served.loaded)
            if served.source:
                loads.add_metric([name], served.loads)
                need.add_metric([name], served.need)
        yield from (loaded, loads, need)
