"""The harness's own command line, which has no other way to learn of a backend."""

import sys

from lm_eval.__main__ import cli_evaluate

from llamaloom.errors import Error

if __name__ == "__main__":
    try:
        cli_evaluate()
    except Error as error:
        sys.exit(f"Error: {error}")
