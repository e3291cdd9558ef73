"""Which jobs run, and which of their tokens go into the next batch."""
