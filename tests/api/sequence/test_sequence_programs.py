"""Random programs on real native code leave the logits of a fresh context."""

import random

import numpy as np
import pytest

import llamaloom as ll
from tests.api.scripts import noise

SIZE = 200


class HalfRight:
    """Drafts what the model will say, up to a random point."""

    def __init__(self, rng):
        self.rng, self.text = rng, []

    def predict(self, tokens, limit):
        right = self.text[len(tokens) :][: self.rng.randrange(4)]
        return right + noise(self.rng.randrange(3), self.rng.random())


class Program:
    def __init__(self, context, reference, folder, seed):
        self.rng = random.Random(seed)
        self.context, self.reference, self.folder = context, reference, folder
        self.predictor = HalfRight(self.rng)
        limits = ll.Checkpoints(interval=self.rng.choice([7, 30, None]), max_count=4)
        self.held = {context.sequence(checkpoints=limits, speculate=self.predictor): []}
        self.saved = []

    def some(self, tokens, most=40):
        return noise(min(self.rng.randint(1, most), SIZE - 20 - len(tokens)), self.rng.random())

    def feed(self, seq, tokens):
        seq.feed(new := self.some(tokens))
        tokens += new

    def evaluate(self, seq, tokens):
        if new := self.some(tokens):
            index = self.rng.randrange(len(new))
            found = seq.evaluate(new, {index: ll.Output(logits=True)})[index].logits
            self.compare(found, tokens + new[: index + 1])
            tokens += new

    def generate(self, seq, tokens):
        new = self.some(tokens, 5) if not tokens or self.rng.random() < 0.5 else []
        if len(tokens) + len(new) >= SIZE - 20:
            return
        tokens += new
        with self.reference.sequence() as other:
            self.predictor.text = tokens + [t.id for t in other.generate(tokens, max_tokens=6)]
        with seq.generate(new, max_tokens=6) as stream:
            for token in stream:
                tokens.append(token.id)
                if self.rng.random() < 0.2:
                    tokens[-1:] = other = noise(self.rng.randrange(3), self.rng.random())
                    stream.replace(other)
                assert seq.tokens == tokens
                if self.rng.random() < 0.15:
                    break

    def erase(self, seq, tokens):
        points = sorted(self.rng.choices(range(len(tokens) + 1), k=self.rng.choice([2, 4])))
        ranges = list(zip(points[::2], points[1::2], strict=True))
        seq.erase(ranges)
        for start, end in reversed(ranges):
            del tokens[start:end]

    def rewind(self, seq, tokens):
        keep = max(0, len(tokens) - self.rng.randint(1, 20))
        seq.erase([(keep, len(tokens))])
        del tokens[keep:]

    def adapt(self, seq, tokens):
        keep = self.rng.randint(0, len(tokens))
        assert seq.adapt([*tokens[:keep], 1, *tokens[keep + 1 :]]) == keep
        del tokens[keep:]

    def fork(self, seq, tokens):
        if self.context.sequences_left:
            self.held[seq.fork()] = list(tokens)
        else:
            del self.held[seq]
            seq.close()

    def checkpoint(self, seq, tokens):
        seq.checkpoint()

    def save(self, seq, tokens):
        seq.save(path := self.folder / f"{len(self.saved)}.state")
        self.saved.append((path, list(tokens)))

    def load(self, seq, tokens):
        if self.saved:
            path, tokens[:] = self.rng.choice(self.saved)
            seq.load(path)

    def check(self, seq, tokens):
        if tokens:
            self.compare(seq.logits(), tokens)

    def compare(self, logits, tokens):
        with self.reference.sequence() as fresh:
            np.testing.assert_allclose(logits, fresh.logits(tokens), atol=1e-2)

    def run(self, steps):
        names = "feed feed evaluate generate generate erase rewind adapt fork checkpoint save load"
        for _ in range(steps):
            seq, tokens = self.rng.choice(list(self.held.items()))
            getattr(self, self.rng.choice([*names.split(), "check", "check"]))(seq, tokens)
            assert seq.closed or seq.tokens == tokens
        for seq, tokens in self.held.items():
            self.check(seq, tokens)
            seq.close()


@pytest.mark.parametrize("seed", range(6))
def test_any_program_leaves_the_logits_of_a_fresh_context(new_context, kind, seed, tmp_path):
    # A pool of 256 makes sequences wait in host memory; without one, it grows as they do.
    pool = {"pool_size": 256} if seed % 2 else {}
    context = new_context(kind, context_size=SIZE, sequences=4, batch_size=32, **pool)
    Program(context, new_context(kind), tmp_path, seed).run(150)
    assert context.stats().used_cells == 0
