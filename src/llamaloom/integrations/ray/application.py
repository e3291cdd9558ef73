"""The Ray Serve application: a gateway in front of replicas that each run the whole server.

Ray's proxy routes a request before its body has come, so a router there cannot see the prompt.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from llamaloom.host.extras import require
from llamaloom.integrations.ray.resources import cluster_nodes, plan_pool

if TYPE_CHECKING:
    from ray.serve import Application


def build_app(args: Mapping[str, Any]) -> Application:
    """The routes of `llamaloom serve` on many replicas, for `serve.run` or a Serve config file.

    It takes one dict, as Ray asks of a builder: `{"model": SOURCE, "replicas": 4}`.
    docs/ray.md lists the keys.
    """
    require("ray", "fastapi", "prometheus_client", "uvicorn", "aiohttp")
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from llamaloom.integrations.ray.gateway import Gateway
    from llamaloom.integrations.ray.replica import Replica
    from llamaloom.integrations.ray.settings import read_settings

    settings = read_settings(args)
    most, sequences = settings.max_replicas or settings.replicas, settings.sequences
    pool = plan_pool(
        cluster_nodes(),
        workers=most,
        cpus=settings.cpus,
        use_gpus=settings.gpus is None and settings.options.get("gpu_layers") != 0,
    )
    scaling: dict[str, Any] = {"num_replicas": most}
    if most > settings.replicas:
        bounds = {"min_replicas": settings.replicas, "max_replicas": most}
        scaling = {"autoscaling_config": {**bounds, "target_ongoing_requests": sequences}}
    # More than the server's own queue takes, so that it is the one to answer 429.
    capacity = 2 * sequences + settings.limits.max_queue
    replicas = serve.deployment(
        Replica,
        name="Engine",
        ray_actor_options={"num_cpus": pool.cpus, "num_gpus": settings.gpus or pool.gpus},
        max_ongoing_requests=capacity,
        max_queued_requests=capacity,
        request_router_config=RequestRouterConfig(
            request_router_class="llamaloom.integrations.ray.router.PrefixRouter",
            request_router_kwargs={"imbalance": settings.imbalance or max(1, sequences // 2)},
        ),
        logging_config={"enable_access_log": False},
        **scaling,
    )
    gateway = serve.deployment(
        Gateway,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=(most + 2) * capacity,
        logging_config={"enable_access_log": False},
    )
    return gateway.bind(replicas.bind(settings), settings.limits)
