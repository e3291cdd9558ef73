"""OpenAI's client over an LLM in this process, with no port. It needs the `openai` extra."""

from llamaloom.host.extras import require

require("openai", "openai", "httpx2", "fastapi", "prometheus_client", "uvicorn")

from llamaloom.integrations.openai.clients import async_client, client  # noqa: E402

__all__ = ["async_client", "client"]
