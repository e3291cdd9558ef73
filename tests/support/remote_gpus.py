"""Stand-ins for GPUs that compute asynchronously: llama.cpp's RPC backend, on loopback.

Each is the CPU of a child process, so they show nothing about speed.
"""

import ctypes
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_size_t, c_void_p
from pathlib import Path

from llamaloom.native.library import library
from tests.api.scripts import until
from tests.support.engine_source import engine_source
from tests.support.stand_in_gpu import compiled

HOST = "127.0.0.1"


def _backend():
    sources = sorted((engine_source() / "ggml/src/ggml-rpc").glob("*.cpp"))
    wanted = [path for path in sources if path.stem in ("ggml-rpc", "log", "transport")]
    return ctypes.CDLL(compiled("rpc", "c++", "-std=c++17", *wanted))


def _listens(port):
    with suppress(OSError), socket.create_connection((HOST, port)):
        return True
    return False


@contextmanager
def servers(count):
    """Start so many. Gives their registries, for `plugged`."""
    add_server, registries = _backend().ggml_backend_rpc_add_server, []
    add_server.restype = c_void_p
    with ExitStack() as stack:
        for _ in range(count):
            with socket.create_server((HOST, 0)) as probe:
                port = probe.getsockname()[1]
            command = [sys.executable, "-m", __name__, str(port)]
            root, quiet = Path(__file__).parents[2], subprocess.DEVNULL
            child = stack.enter_context(subprocess.Popen(command, cwd=root, stdout=quiet))
            stack.callback(child.kill)
            until(lambda port=port: _listens(port))
            registries.append(c_void_p(add_server(f"{HOST}:{port}".encode())))
        yield registries


@contextmanager
def plugged(registries):
    """This process has these GPUs meanwhile."""
    # Devices are removed with the registry that they name, which is the backend's own.
    own = _backend().ggml_backend_rpc_reg
    own.restype = c_void_p
    with ExitStack() as stack:
        for registry in [c_void_p(own()), *registries]:
            library()._lib.ggml_backend_register(registry)
            stack.callback(library()._lib.ggml_backend_unload, registry)
        yield


def _serve(port):
    by_type = ctypes.CFUNCTYPE(c_void_p, ctypes.c_int)(("ggml_backend_dev_by_type", library()._lib))
    cpu, one = (c_void_p * 1)(by_type(0)), c_size_t(1)
    _backend().ggml_backend_rpc_start_server(f"{HOST}:{port}".encode(), None, one, one, cpu)


if __name__ == "__main__":
    _serve(sys.argv[1])
