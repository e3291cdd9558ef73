"""Rows from the user's files. `reader.py` picks the format."""
