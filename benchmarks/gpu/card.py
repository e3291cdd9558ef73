"""The first GPU's name, and the share of the time in which it computes, as NVML reports them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml


@functools.cache
def _card() -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def name() -> str:
    """Such as "NVIDIA H100 80GB HBM3"."""
    return str(pynvml.nvmlDeviceGetName(_card()))


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Afterwards the dict has `busy_share`, on a card with the counters: Hopper and later."""
    figures: dict[str, float] = {}
    first = _sample()
    yield figures
    if first and (last := _sample()):
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        query.sample1, query.sample2 = first, last
        query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL
        # The counters refuse a span of less than a tenth of a second.
        with suppress(pynvml.NVMLError):
            busy = pynvml.nvmlGpmMetricsGet(query).metrics[0]
            if busy.nvmlReturn == pynvml.NVML_SUCCESS:
                figures["busy_share"] = busy.value / 100


def _sample() -> Any:
    try:
        return pynvml.nvmlGpmSampleGet(_card(), pynvml.nvmlGpmSampleAlloc())
    except pynvml.NVMLError:
        return None
