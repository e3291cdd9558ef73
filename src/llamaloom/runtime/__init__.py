"""Loads weights and assembles an engine from plain records. It never sees the public classes."""
