"""Seeded text for the jobs."""
