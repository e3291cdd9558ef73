"""Puts llama.cpp into an unpacked wheel, in place of its dependency on llama-cpp-python.

python .ci/bundle.py UNPACKED_WHEEL BUILT_LIBRARIES
"""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path

from tests.support.engine_source import PROJECT, bindings_source, engine_source

_MODULES = ("llama_cpp.py", "mtmd_cpp.py", "_ctypes_extensions.py")
_RELATIVE_IMPORTS = {
    "from llama_cpp._ctypes_extensions import": "from ._ctypes_extensions import",
    "import llama_cpp.llama_cpp as llama_cpp": "from . import llama_cpp",
}
_LOADER = "\nfrom llamaloom.kernels.bindings import bundled_library as load_shared_library\n"


def add_bindings(bundle: Path) -> None:
    (bundle / "__init__.py").touch()
    for name in _MODULES:
        text = (bindings_source() / "llama_cpp" / name).read_text("utf-8")
        for absolute, relative in _RELATIVE_IMPORTS.items():
            text = text.replace(absolute, relative)
        if left := re.search(r"^ *(from|import) llama_cpp\b.*", text, re.MULTILINE):
            sys.exit(f"{name} would import the user's {PROJECT}: {left[0]}")
        (bundle / name).write_text(text + _LOADER * name.startswith("_ctypes"), "utf-8")


def add_licences(folder: Path) -> None:
    engine = engine_source()
    found = [engine / "LICENSE", *engine.glob("licenses/*"), *engine.glob("vendor/**/LICENSE*")]
    copies = {path: folder / "llama.cpp" / path.relative_to(engine) for path in found}
    copies[bindings_source() / "LICENSE.md"] = folder / PROJECT / "LICENSE.md"
    for path, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def main(wheel: Path, built: Path) -> None:
    kernels = wheel / "llamaloom" / "kernels"
    if not any(kernels.glob("libloom.*")):
        sys.exit("The kernels were not built.")
    libraries = kernels / "bundle" / "lib"
    libraries.mkdir(parents=True)
    for library in built.glob("*-loom.*"):
        shutil.copy(library, libraries)
    add_bindings(libraries.parent)

    (info,) = wheel.glob("*.dist-info")
    add_licences(info / "licenses")
    metadata = info / "METADATA"
    dependency = f"^Requires-Dist: {PROJECT}==.*\n".encode()
    metadata.write_bytes(re.sub(dependency, b"", metadata.read_bytes(), flags=re.MULTILINE))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
