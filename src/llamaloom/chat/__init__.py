"""Templates, history, and the parsers for reasoning and tool calls. No I/O."""
