"""The engine: one thread that admits jobs and steps through their shared batches."""
