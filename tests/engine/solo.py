"""What a generation must give, computed with no engine, and helpers that try to disturb it."""

from dataclasses import dataclass

import numpy as np

from llamaloom.engine.jobs.stops import StopMatcher
from llamaloom.engine.kv.shift import ranges_to_drop
from llamaloom.engine.sampling.sampler import choose
from tests.engine.fake import BOS, END, SIZE, FakeVocabulary, logits_for


@dataclass
class Pattern:
    """A constraint: each place holds a fixed token, or (None) any even one."""

    places: tuple
    at: int = 0

    def _fits(self, at, token):
        if at >= len(self.places):
            return token == END
        return token == self.places[at] if self.places[at] is not None else token % 2 == 0

    def allows(self, token):
        return self._fits(self.at, token)

    def mask(self):
        return np.array([self.allows(token) for token in range(SIZE)])

    def allowed_length(self, draft):
        fits = [self._fits(self.at + i, token) for i, token in enumerate(draft)]
        return [*fits, False].index(False)

    def forced(self):
        rest = [*self.places[self.at :], None]
        return rest[: rest.index(None)]

    def joined(self, token):
        return token

    def renewal(self):
        return None

    def advance(self, token):
        assert self.allows(token)
        self.at += 1

    @property
    def finished(self):
        return self.at == len(self.places)


def solo(prompt, generation, config, size, pattern=None):
    """The tokens, the text and the reason for the end."""
    tokens, output, text = list(prompt), [], ""
    words, stops = FakeVocabulary(), StopMatcher(generation.stops)
    constraint = Pattern(pattern) if pattern else None
    while True:
        if stops.stopped_by or (constraint and constraint.finished):
            return output, text + stops.finish(), "stop"
        if len(output) == generation.max_tokens:
            return output, text + stops.finish(), "length"
        if len(tokens) >= size and not config.overflow:
            return output, text + stops.finish(), "full"
        if len(tokens) >= size:
            for start, end in reversed(ranges_to_drop(config.overflow, tokens, BOS)):
                del tokens[start:end]
        row = logits_for(tokens, config.key.adapters)
        token = choose(
            row, generation.sampling, tokens, len(output), words.piece, constraint=constraint
        )[0]
        if token == END:
            return output, text + stops.finish(), "stop"
        tokens.append(token)
        output.append(token)
        text += stops.feed(words.piece(token))
        if constraint:
            constraint.advance(token)


@dataclass
class Oracle:
    """Drafts the greedy continuation, but for a wrong token at `wrong_at`."""

    length: int
    wrong_at: int | None = None
    banned: tuple = ()

    def predict(self, tokens, limit):
        for index in range(min(limit, self.length)):
            row = logits_for(tokens)
            row[list(self.banned)] = -np.inf
            best = int(row.argmax())
            tokens.append((best + 1) % BOS if index == self.wrong_at else best)
        return tokens[len(tokens) - min(limit, self.length) :]
