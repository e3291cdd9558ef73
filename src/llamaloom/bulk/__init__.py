"""Resumable jobs over files: readers, jobs, their journal, and writers."""
