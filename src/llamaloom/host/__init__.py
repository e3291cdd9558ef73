"""This machine: its CPUs, its memory and their limits, and safe writes to its disk."""
