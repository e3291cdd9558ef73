"""Finds the Ray workers that this process started, and waits for things to happen."""

import contextlib
import time

import psutil


def workers_with(model):
    """This process's descendants that have the file `model` mapped."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("ray::") and any(
                part.path == str(model) for part in child.memory_maps()
            ):
                found.append(child)
    return found


def eventually(find, seconds=180):
    """The first true value that `find` gives."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return found
