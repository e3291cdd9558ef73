"""The replicas' Prometheus metrics as one page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


class _Merged(Collector):
    def __init__(self, pages: Mapping[str, str]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for found in text_string_to_metric_families(page):
                empty = Metric(found.name, found.documentation, found.type)
                family = families.setdefault(found.name, empty)
                for name, labels, value, *_ in found.samples:
                    family.add_sample(name, {**labels, "replica": replica}, value)
        return families.values()


def merged_metrics(pages: Mapping[str, str]) -> bytes:
    """Every sample on each replica's page, with a `replica` label."""
    registry = CollectorRegistry()
    registry.register(_Merged(pages))
    return generate_latest(registry)
