"""Sync and async fronts over the engine."""
