"""What a command imports before it gets to work."""

import subprocess
import sys

import pytest

SCRIPT = """
import atexit, sys
atexit.register(lambda: print("\\nimported:", *sys.modules))
from llamaloom.cli.main import main
main()
"""


def imported(*arguments):
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    printed = subprocess.run(command, input=b"", capture_output=True, check=True).stdout
    return set(printed.rpartition(b"imported:")[2].decode().split())


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_the_version_and_the_help_import_none_of_the_library(flag):
    assert imported(flag).isdisjoint({"llamaloom.api", "llamaloom.native", "numpy"})


def test_a_plain_answer_imports_nothing_that_only_other_features_need(tiny_paths):
    modules = imported("run", "Hi", "-m", tiny_paths["attention"], "--max-tokens", 1)
    assert "llama_cpp" in modules
    slow = {
        "asyncio",
        "gguf",
        "huggingface_hub",
        "llguidance",
        "PIL",
        "pyarrow",
        "pydantic",
        "rich",
    }
    assert modules & slow == set()


def test_the_package_lists_and_gives_its_names_before_any_was_used():
    for code in (
        "import llamaloom; assert 'LLM' in dir(llamaloom)",
        "from llamaloom import *; LLM",
        "import sys; from llamaloom import errors; assert 'numpy' not in sys.modules",
    ):
        subprocess.run([sys.executable, "-c", code], check=True)
