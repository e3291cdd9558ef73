"""Log-probabilities straight from the native layer, so that only the file is under test."""

from contextlib import closing

import numpy as np

from llamaloom.native.batch import Span
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.native.model import NativeModel


def log_probabilities(path, tokens):
    """The distribution of the next token, after each of `tokens`."""
    params = ContextParams(pool_size=256, cells=256, slots=1, batch_size=128, outputs=128)
    span = Span(slot=0, start=0, tokens=tokens, outputs=range(len(tokens)))
    with closing(NativeModel(path)) as model, closing(NativeContext(model, params)) as context:
        context.set_threads(1)
        logits = context.decode([span]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
