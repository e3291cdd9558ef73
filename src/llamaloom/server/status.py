"""`/v1/models`, `/health` and `/metrics`."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from starlette.datastructures import QueryParams

import llamaloom as ll
from llamaloom.server.context import Service
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.exchange import Exchange
from llamaloom.server.metrics import CONTENT_TYPE
from llamaloom.server.models.model import Served


async def models(service: Service, exchange: Exchange) -> None:
    """List the models, the defaults first. None is loaded for it."""
    registry = service.registry
    listed = [one for one in registry.models if one in registry.defaults or not one.base.dead]
    cards = [_card(service, served) for served in listed]
    await exchange.reply({"object": "list", "data": cards, "has_more": False})


async def model(service: Service, exchange: Exchange) -> None:
    """Describe one model."""
    served = service.registry.named(exchange.scope["path_params"]["name"])
    await exchange.reply(_card(service, served))


async def health(service: Service, exchange: Exchange) -> None:
    """200 while the default models, or the one that is named, can answer, and 503 otherwise."""
    name = QueryParams(exchange.scope.get("query_string", b"")).get("model")
    for served in service.registry.defaults if name is None else [service.registry.named(name)]:
        served.check_ready()
        if served.base.dead or (served.suspect and not await _computes(service, served)):
            message = f"The {served.kind.value} has failed. The server's log has the cause."
            raise Refusal(message, status=503, code="model_failed")
    await exchange.reply({"status": "ok"})


async def metrics(service: Service, exchange: Exchange) -> None:
    """Prometheus's text format."""
    await exchange.reply(service.metrics.render(), headers={"content-type": CONTENT_TYPE})


async def _computes(service: Service, served: Served[Any]) -> bool:
    """One input may be all that failed, and an unhealthy server gets no request to show that."""
    if not served.loaded:
        return False
    try:
        async with service.registry.lease(served):
            engine = served.engine
            if isinstance(engine, ll.AsyncLLM):
                await engine.complete("a", max_tokens=1, priority=1)
            elif isinstance(engine, ll.AsyncEmbedder):
                await engine.embed("a")
            else:
                await engine.rerank("a", ["a"])
    except ll.Error:
        return False
    served.suspect = False
    return True


def _card(service: Service, served: Served[Any]) -> dict[str, Any]:
    served.check_ready()
    return {
        "id": served.name,
        "object": "model",
        "created": service.created,
        "owned_by": "llamaloom",
        "max_model_len": served.max_length,
        "kind": served.kind.name.lower(),
        "loaded": served.loaded,
        # The same under Anthropic's names.
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(service.created, timezone.utc),
        "lifecycle": "active",
        "max_input_tokens": served.max_length,
    }
