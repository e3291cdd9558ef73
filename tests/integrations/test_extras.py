"""Without its extra, each integration gives the install command."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "extra", "code"),
    [
        ("ray", "ray", "import llamaloom.integrations.ray"),
        ("openai", "openai", "import llamaloom.integrations.openai"),
        ("lm_eval", "eval", "import llamaloom.integrations.lm_eval"),
    ],
)
def test_an_import_names_the_extra(module, extra, code):
    caught = f"try: {code}\nexcept ImportError as error: print(error)"
    assert run(module, caught).stdout.endswith(f'pip install "llamaloom[{extra}]"\n')


def test_the_command_names_it_in_one_line():
    arguments = ["batch", "-p", "{text}", "--ray", "local"]
    done = run("ray", "from llamaloom.cli.main import main; main()", *arguments)
    assert done.returncode == 1
    assert done.stderr == (
        'Error: This needs ray, which is not installed. Run: pip install "llamaloom[ray]"\n'
    )


def run(hidden, code, *arguments):
    program = [sys.executable, "-c", f"import sys; sys.modules[{hidden!r}] = None\n{code}"]
    return subprocess.run([*program, *arguments], input="a\n", capture_output=True, text=True)
