"""`/v1/models`, `/health` and `/metrics`."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

import llamaloom as ll
from llamaloom.server.errors import Refusal
from llamaloom.server.exchange import Exchange
from llamaloom.server.metrics import CONTENT_TYPE
from llamaloom.server.service import Served, Service


async def models(service: Service, exchange: Exchange) -> None:
    """List the models: the generator, the embedder, the reranker."""
    cards = [_card(service, served) for served in service.served]
    await exchange.reply({"object": "list", "data": cards, "has_more": False})


async def model(service: Service, exchange: Exchange) -> None:
    """Describe one model."""
    name = exchange.scope["path_params"]["name"]
    for served in service.served:
        if served.name == name:
            return await exchange.reply(_card(service, served))
    names = ", ".join(served.name for served in service.served)
    message = f"There is no model {name!r:.80}. This server has {names}."
    raise Refusal(message, "model", status=404, code="model_not_found")


async def health(service: Service, exchange: Exchange) -> None:
    """200 while every engine is open, and 503 otherwise."""
    for served in service.served:
        served.engine  # noqa: B018
    await exchange.reply({"status": "ok"})


async def metrics(service: Service, exchange: Exchange) -> None:
    """Prometheus's text format."""
    await exchange.reply(service.metrics.render(), headers={"content-type": CONTENT_TYPE})


def _card(service: Service, served: Served[Any]) -> dict[str, Any]:
    engine = served.engine
    length = engine.context_size if isinstance(engine, ll.AsyncLLM) else engine.max_length
    return {
        "id": served.name,
        "object": "model",
        "created": service.created,
        "owned_by": "llamaloom",
        "max_model_len": length,
        # The same under Anthropic's names.
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(service.created, timezone.utc),
        "lifecycle": "active",
        "max_input_tokens": length,
    }
