"""How a cluster's CPUs and GPUs become engines."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llamaloom.errors import Error, InputError
from llamaloom.host.cpus import usable_cpus
from llamaloom.models.names import find_source, spelled
from llamaloom.models.sources import parse_hub, source_text, split_type
from llamaloom.native.devices import gpus


@dataclass(frozen=True)
class Pool:
    """A number of workers, and what each one reserves."""

    workers: int
    cpus: int
    gpus: int

    def __str__(self) -> str:
        def some(count: int, noun: str) -> str:
            return f"{count:,} {noun}{'' if count == 1 else 's'}"

        more = f" and {some(self.gpus, 'GPU')}" if self.gpus else ""
        return f"On Ray: {some(self.workers, 'worker')} of {some(self.cpus, 'CPU')}{more}."


def portable(source: str | os.PathLike[str]) -> str:
    """`source` in full, since an actor has another working folder and perhaps another cache."""
    text = source_text(source)
    here = os.path.exists(text) or os.path.isdir(split_type(text)[0])
    if not here and parse_hub(text) is None:
        # What is no part of a cached name may be a path on the other nodes.
        with suppress(Error):
            return spelled(find_source(text))
    return os.path.abspath(text) if here else text


def with_threads(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with as many threads as this actor has CPUs unless they say otherwise."""
    ray = sys.modules.get("ray")
    if options.get("threads") is not None or ray is None or not ray.is_initialized():
        return dict(options)
    context = ray.get_runtime_context()
    if context.get_actor_id() is None and context.get_task_id() is None:
        return dict(options)
    # Ray counts hyperthreads, and enforces nothing: an engine would otherwise take every core.
    cpus = int(context.get_assigned_resources().get("CPU", 0))
    return {**options, "threads": max(1, min(cpus, usable_cpus()))}


def cluster_nodes() -> list[Mapping[str, float]]:
    """The resources of each live node, or of this machine while Ray is not connected."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return [{"CPU": usable_cpus(), "GPU": len(gpus())}]
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def plan_pool(
    nodes: Sequence[Mapping[str, float]], *, workers: int | None, cpus: int | None, use_gpus: bool
) -> Pool:
    """Fill in what the user left open, from each node's resources.

    By default each GPU gets a worker, or each node where there are none, with all the CPUs that
    every one of them can have.
    """
    gpu = int(use_gpus and any(node.get("GPU", 0) >= 1 for node in nodes))
    usable = [node for node in nodes if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpu]

    def room(each: int) -> int:
        return sum(int(min(n["CPU"] // each, n["GPU"] if gpu else n["CPU"])) for n in usable)

    if workers and (cpus or not usable):
        return Pool(workers, cpus or 1, gpu)
    largest = int(max((node["CPU"] for node in usable), default=0))
    if not room(cpus or 1):
        raise InputError(
            f"No worker fits: the largest node has {largest:,} CPUs, and one needs {cpus or 1:,}. "
            "Lower --threads, or pass --workers as well to wait for the cluster to grow."
        )
    workers = workers or (room(cpus or 1) if cpus or gpu else len(usable))
    fitting = (each for each in range(largest, 0, -1) if room(each) >= workers)
    return Pool(workers, cpus or next(fitting, 1), gpu)
