"""Builds the kernels into the wheel. Where they cannot be built, the wheel goes without."""

from __future__ import annotations

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    """Runs the kernels' own build script."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(Path(self.root, "src/llamaloom/kernels/build.py")))
        library = script["LIBRARY"]
        try:
            script["build"]()
        except script["BuildError"] as error:
            library.unlink(missing_ok=True)
            self.app.display_warning(f"llamaloom's kernels were not built: {error}")
            return
        build_data["artifacts"].append(library.relative_to(self.root).as_posix())
        build_data["pure_python"] = False
        # The library is loaded with ctypes, so it suits any version of Python.
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{system}"
