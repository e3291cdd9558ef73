"""The kinds of work that the engine runs, and how their results reach a reader."""
