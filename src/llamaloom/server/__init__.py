"""An OpenAI-compatible server. It needs the `server` extra; docs/server.md describes it."""

from importlib.util import find_spec

for _name in ("fastapi", "prometheus_client", "uvicorn"):
    if find_spec(_name) is None:
        raise ModuleNotFoundError(
            f'The server needs {_name}. Install it with: pip install "llamaloom[server]"',
            name=_name,
        )

from llamaloom.server.app import create_app  # noqa: E402
from llamaloom.server.limits import Limits  # noqa: E402

__all__ = ["Limits", "create_app"]
