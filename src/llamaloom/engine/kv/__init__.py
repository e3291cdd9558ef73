"""The state behind the tokens: tapes, cells, the prefix cache and state files."""
