"""Runs llamaloom on Ray Data and Ray Serve, with one engine in each actor. See docs/ray.md."""

from llamaloom.host.extras import require

require("ray", "ray", "pyarrow", "pandas")

from llamaloom.integrations.ray.application import build_app  # noqa: E402
from llamaloom.integrations.ray.data import Embed, Generate  # noqa: E402

__all__ = ["Embed", "Generate", "build_app"]
