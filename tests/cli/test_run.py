import subprocess
import sys

import pytest

from llamaloom.cli.main import cli
from llamaloom.cli.options import engine_keywords
from llamaloom.cli.rowjobs import encoder_keywords
from tests.conftest import SMOL


def run(*args, stdin=b""):
    command = [sys.executable, "-m", "llamaloom", "run", "--threads", "1", *map(str, args)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=200)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_the_answer_goes_to_stdout_and_speeds_to_stderr(smol_model):
    code, out, err = run(
        "-m", SMOL, "What is the capital of France?", "--max-tokens", 12, "--stats"
    )
    assert (code, "Paris" in out, "tokens/s" in out, "tokens/s" in err) == (0, True, False, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_stdin_gives_what_an_argument_gives(tiny_paths, encoding):
    options = ("-m", tiny_paths["attention"], "--raw", "--max-tokens", 8)
    assert run(*options, stdin="é\r\nb".encode(encoding)) == run(*options, "é\nb")


@pytest.mark.parametrize(
    "args, stdin, cause",
    [
        ((), b"", "no prompt"),
        ((), b"caf\xe9", "UTF-8"),
        (("Hi", "-m", "absent.gguf"), b"", "absent.gguf"),
    ],
)
def test_an_error_is_one_line(args, stdin, cause):
    code, out, err = run(*args, stdin=stdin)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize("name", ["run", "chat", "batch", "serve", "embed", "rerank"])
def test_every_command_that_loads_a_model_can_turn_the_kernels_off(name):
    command = cli.get_command(None, name)
    collect = encoder_keywords if name in ("embed", "rerank") else engine_keywords
    for flags, keywords in (([], {}), (["--no-kernels"], {"kernels": False})):
        assert collect(command.make_context(name, flags, resilient_parsing=True).params) == keywords
