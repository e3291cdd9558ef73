"""Parses a reply into reasoning, text and tool calls, and constrains it to that form."""
