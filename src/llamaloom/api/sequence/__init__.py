"""`Context` and `Sequence`: full control of the tokens and their state."""
