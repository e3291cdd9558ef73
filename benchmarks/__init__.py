"""Benchmarks of llamaloom against its peers. Run `python -m benchmarks --help`."""
