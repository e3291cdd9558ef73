"""Run language models in-process on llama.cpp."""

import importlib.util as _imports
import typing as _typing

if _typing.TYPE_CHECKING:
    from llamaloom.exports import *  # noqa: F403
    from llamaloom.exports import __all__ as __all__
else:
    # The library is imported at the first use of a name, so that commands start quickly.
    def __getattr__(name: str) -> object:
        # `from llamaloom import errors` asks here before it looks for the module.
        if name == "__all__" or (
            name.isidentifier() and name[0] != "_" and not _imports.find_spec(f"{__name__}.{name}")
        ):
            _export()
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _export()
        return list(globals())

    def _export() -> None:
        from llamaloom import exports

        for name in (*exports.__all__, "__all__"):
            globals().setdefault(name, getattr(exports, name))
