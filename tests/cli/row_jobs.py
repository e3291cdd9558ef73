"""Runs the commands over rows, in this process or in a child."""

import json
import sys

from click.testing import CliRunner

from llamaloom.cli.main import cli

PROGRAM = [sys.executable, "-m", "llamaloom"]


def invoke(*arguments, stdin=None, status=0):
    """Run a command that must end with `status`, or raise its error."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def records(source):
    """The JSON Lines in a file, or in a result's standard output."""
    data = source.read_bytes() if hasattr(source, "read_bytes") else source.stdout_bytes
    return [json.loads(line) for line in data.splitlines()]
