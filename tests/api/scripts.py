"""Ways to fix what a tiny model says, and to make prompts for it."""

import random
import time

import numpy as np

EOS = 257


def noise(count, seed=0):
    """Printable ASCII, so that the tokens are also a text."""
    return random.Random(seed).choices(range(32, 127), k=count)


def says(text):
    """A logits_processor that makes the model write `text` and end. It serves one request."""
    tokens = iter([*(text.encode() if isinstance(text, str) else text), EOS])

    def processor(_, logits):
        logits[:] = -np.inf
        logits[next(tokens)] = 0

    return processor


class Knows:
    """A predictor that drafts `length` tokens of a known text, each plus `error`."""

    def __init__(self, text, length, error=0):
        self.text, self.length, self.error = text, length, error

    def predict(self, tokens, limit):
        draft = self.text[len(tokens) : len(tokens) + self.length]
        return [(token + self.error) % 256 if self.error else token for token in draft]


def until(condition):
    """Wait for something that another thread is about to do."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.001)
