"""Tests marked `ray` run in a second pytest, inside a network namespace, which reports back."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest

from tests.integrations import isolation

_REPORTS = "LLAMALOOM_TEST_REPORTS"
_INNER = pytest.StashKey()


class _InnerRun:
    def __init__(self, session):
        self._config = config = session.config
        tests = [item.nodeid for item in session.items if item.get_closest_marker("ray")]
        options = ["-n", "0", "-p", "no:cacheprovider"]
        reading, writing = os.pipe()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            isolation.isolated(sys.executable, "-m", "pytest", *options, *tests),
            cwd=config.rootpath,
            env={**os.environ, _REPORTS: str(writing), "PYTEST_ADDOPTS": ""},
            pass_fds=[writing],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        os.close(writing)
        self._lines = os.fdopen(reading)
        config.add_cleanup(self._close)

    def reports(self, item):
        for line in self._lines:
            hook = self._config.hook.pytest_report_from_serializable
            report = hook(config=self._config, data=json.loads(line))
            if isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)
            if report.nodeid == item.nodeid:
                yield report
                if report.when == "teardown":
                    return
        self._log.seek(0)
        text = f"The isolated pytest ended early:\n{self._log.read()[-4000:]}"
        yield pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")

    def _close(self):
        self._process.kill()
        self._process.wait()
        self._lines.close()
        self._log.close()


class _Reporter:
    def __init__(self, config):
        self._config = config
        self._pipe = os.fdopen(int(os.environ.pop(_REPORTS)), "w", buffering=1)

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._pipe.write(json.dumps(data) + "\n")


def pytest_configure(config):
    if _REPORTS in os.environ:
        config.pluginmanager.register(_Reporter(config))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not item.get_closest_marker("ray") or isolation.is_isolated():
        return None
    if not find_spec("ray"):
        item.add_marker(pytest.mark.skip('needs pip install ".[ray]"'))
        return None
    if obstacle := isolation.obstacle():
        reason = f"Ray needs a network namespace with only loopback, and there is none: {obstacle}"
        item.add_marker(pytest.mark.skip(reason))
        return None
    if _INNER not in item.session.stash:
        item.session.stash[_INNER] = _InnerRun(item.session)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in item.session.stash[_INNER].reports(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    # The test before this one left its fixtures up for it.
    item.session._setupstate.teardown_exact(nextitem)
    return True


@pytest.fixture(scope="session")
def cluster():
    """The address of a Ray with two CPUs, to which this process is connected."""
    assert isolation.is_isolated(), "Mark the test `ray`."
    import ray

    # Its sockets live here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        # With a token of its own, Ray neither reads nor writes one in the user's home.
        os.environ.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex(32))
        # On a busy machine, Serve would kill its proxy for starting slowly.
        os.environ["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            object_store_memory=200 << 20,
            include_dashboard=False,
        )
        yield ray.get_runtime_context().gcs_address
        ray.shutdown()
