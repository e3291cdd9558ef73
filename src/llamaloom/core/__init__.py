"""Decisions over plain data: no threads, clock or foreign calls."""
