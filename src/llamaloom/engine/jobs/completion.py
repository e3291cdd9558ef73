"""A request's generation, which runs ahead of its reader and turns tokens into text."""

from __future__ import annotations

from llamaloom.engine.jobs.generation import Generation
from llamaloom.engine.kv.conversations import TEMPLATE_TAIL
from llamaloom.engine.kv.media import media_end
from llamaloom.engine.sampling.sampler import Choice
from llamaloom.events import TextEvent, TokenLogprob

# The events that a stream may run ahead of its reader.
WINDOW = 64
# A checkpoint at a prompt's very end saves a repeat of it only a few tokens, and costs as much.
# So it is taken only where it adds little to the prefill.
_LONG_PREFILL = 128
# A checkpoint takes a batch of its own and megabytes of memory, which fewer tokens cannot repay.
_LEAST_SAVED = 32


class Completion(Generation):
    """If `streaming`, it posts a `TextEvent` for each piece of text."""

    _sent_logprobs = 0

    @property
    def blocked(self) -> bool:
        if self._renewal and not self._renewal.done():
            return True
        return self.streaming and len(self.mailbox.items) >= WINDOW

    @property
    def can_pipeline(self) -> bool:
        room = min(self._limit - self._count, self.workspace.context_size - len(self.tape.tokens))
        return (
            room > 1
            and len(self.mailbox.items) + 1 < WINDOW
            and self.uses_prefix_cache
            and not self.done
            # A grammar always brings an eager proposer: it may force tokens, or end the text.
            and not any(proposer.eager for proposer in self.proposers)
        )

    def begin(self) -> None:
        super().begin()
        last = len(self.tape.tokens) - 1
        if self.workspace.memory.needs_checkpoints(last):
            held = self.tape.checkpoints[-1].length if self.tape.checkpoints else 0
            if last - TEMPLATE_TAIL - held >= _LEAST_SAVED:
                self.checkpoints_at.add(last - TEMPLATE_TAIL)
            if self.tape.pending >= _LONG_PREFILL:
                self.checkpoints_at.add(last)
            if self.images:
                # The next question about an image goes on from its end.
                self.checkpoints_at.add(media_end(self.tape.tokens))
        self.advance()

    def end(self) -> None:
        if not self.error:
            self._texts.append(rest := self._stops.finish())
            self._send(rest, final=True)
        super().end()

    def _deliver(self, choice: Choice, logprob: TokenLogprob | None, forced: bool) -> None:
        if logprob:
            self._logprobs.append(logprob)
        self._send(self._settle(choice.token, forced))

    def _send(self, text: str, *, final: bool = False) -> None:
        unsent = len(self._logprobs) > self._sent_logprobs
        if self.streaming and (text or (final and unsent)):
            self.mailbox.put(TextEvent(text, tuple(self._logprobs[self._sent_logprobs :])))
            self._sent_logprobs = len(self._logprobs)
