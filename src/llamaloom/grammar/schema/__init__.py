"""Converts a JSON Schema into one that llguidance enforces exactly."""
