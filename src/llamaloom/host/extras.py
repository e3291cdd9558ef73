"""What to say when an optional dependency is not installed."""

from __future__ import annotations

from importlib.util import find_spec

from llamaloom.errors import Error


class MissingExtraError(Error, ImportError):
    """A feature needs packages that are not installed."""


def require(extra: str, *modules: str) -> None:
    """Raise with the install command unless all of the extra's `modules` are there."""
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtraError(
                f"This needs {module}, which is not installed.",
                remedy=f'Run: pip install "llamaloom[{extra}]"',
            )
