"""`python -m llamaloom`."""

from llamaloom.cli.main import main

main()
