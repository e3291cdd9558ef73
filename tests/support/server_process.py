"""`llamaloom serve` in a child process, on a free loopback port."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families


class ServerProcess:
    """Starts the server and waits until it is ready. `http` is a client for it."""

    def __init__(self, *arguments: object, key: str | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        environment = {k: v for k, v in os.environ.items() if k != "LLAMALOOM_MODEL"}
        environment["LLAMALOOM_API_KEY"] = key or ""
        command = [sys.executable, "-m", "llamaloom", "serve", "--port", "0", "--threads", "1"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], stdout=log, stderr=log, env=environment
            )
        deadline = time.monotonic() + 240
        while not (found := re.search(r"Serving at (http://\S+:(\d+))/v1\n", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"The server did not start:\n{self.log}")
            time.sleep(0.05)
        self.url, self.port = found[1], int(found[2])
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    @property
    def log(self) -> str:
        """All that it has written."""
        return self._log.read_text(errors="replace")

    def metrics(self) -> dict[str, float]:
        """Its metrics without their prefix. Labels follow a name, each after a space."""
        return {
            " ".join(
                [sample.name.removeprefix("llamaloom_"), *sample.labels.values()]
            ): sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
        }

    def wait_for(self, **wanted: float) -> dict[str, float]:
        """The metrics, once they have the values given."""
        deadline = time.monotonic() + 60
        while not wanted.items() <= (now := self.metrics()).items():
            if time.monotonic() > deadline:
                raise TimeoutError(f"Wanted {wanted}, got { ({k: now[k] for k in wanted}) }.")
            time.sleep(0.02)
        return now

    def idle(self) -> dict[str, float]:
        """The metrics, once no request is left."""
        return self.wait_for(http_requests_open=0, requests_running=0, requests_queued=0)

    def __enter__(self) -> ServerProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()
