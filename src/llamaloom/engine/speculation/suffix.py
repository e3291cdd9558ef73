"""The default proposer: it drafts what followed the longest earlier copy of the text's end."""

from __future__ import annotations

from collections.abc import Hashable

from cachetools import LRUCache

from llamaloom.engine.speculation.proposer import Offer, Proposer, Request, Room
from llamaloom.engine.speculation.suffix_match import History, Match, SuffixMatcher
from llamaloom.engine.speculation.throttle import HitRates

# The chance that a copy goes on, by the least length of the match, until it has been observed.
_PRIORS = ((32, 0.96), (16, 0.92), (8, 0.8), (6, 0.65), (4, 0.5), (3, 0.4), (2, 0.28), (1, 0.12))
# A copy that resumes where it broke off is as likely to go on as one this much longer.
_RESUMED_BONUS = 6
_LONGEST_DRAFT = 63
_HOPELESS = 0.08
_HISTORIES = 16


class SuffixProposer(Proposer):
    """Searches a request's own tokens, and recent outputs with the same cache salt."""

    def __init__(self) -> None:
        self._rates = HitRates()
        self._histories: LRUCache[str, History] = LRUCache(_HISTORIES)
        self._searches: dict[Request, _Search] = {}

    def reset(self, request: Request) -> None:
        earlier, salt = self._searches.get(request), request.tape.key.salt
        history = earlier.history if earlier else self._histories.setdefault(salt, History())
        self._searches[request] = _Search(request.text_tokens, history, self._rates, request.style)

    def offer(self, request: Request, room: Room) -> Offer | None:
        search = self._searches[request]
        if room.crowded and search.missed:
            return None
        draft, chances = search.draft(room.most)
        draft = draft and request.usable(draft)
        return Offer(chances[: len(draft)], draft) if draft else None

    def observe(self, request: Request, token: int, forced: bool) -> None:
        self._searches[request].append(token, forced)

    def guess(self, request: Request) -> int | None:
        return _next_token(self._searches[request].match())

    def forget(self, request: Request) -> None:
        if (search := self._searches.pop(request, None)) and request.output:
            search.history.add(request.output)

    def clear(self) -> None:
        self._histories.clear()


class _Search:
    """One request's longest match.

    Each token shows whether a draft would have been right, so the rates of acceptance stay current
    even while nothing is drafted.
    """

    def __init__(
        self, prompt: list[int], history: History, rates: HitRates, style: Hashable
    ) -> None:
        self.history = history
        self._rates = rates
        self._style = style
        self._prompt = list(prompt)
        # Built on first use, so that a request in the queue costs no time or memory.
        self._matcher: SuffixMatcher | None = None
        # Tokens that the matcher has yet to see, each with whether it was forced.
        self._unseen: list[tuple[int, bool]] = []
        self._match: Match | None = None

    @property
    def missed(self) -> bool:
        """Whether the last token is not the one that it would have drafted."""
        if self._match is None or len(self._unseen) != 1:
            return False
        return _next_token(self._match) != self._unseen[0][0]

    def append(self, token: int, forced: bool) -> None:
        """Add a token. The search itself waits for `match`."""
        if forced and self._matcher is None:
            self._prompt.append(token)
        else:
            self._unseen.append((token, forced))
            self._built()

    def match(self) -> Match:
        """The longest match of all the tokens so far."""
        matcher = self._built()
        match = self._match or matcher.match()
        for token, forced in self._unseen:
            if match.length and not forced:
                self._rates.observe(self._kind(match, 0)[0], match.continuation(1) == [token])
            matcher.extend([token])
            match = matcher.match()
        self._unseen, self._match = [], match
        return match

    def draft(self, limit: int) -> tuple[list[int], list[float]]:
        """What followed the longest match, and the chance that it is right up to each token."""
        if not (match := self.match()).length:
            return [], []
        draft = match.continuation(min(limit, _LONGEST_DRAFT))
        chance, chances = 1.0, []
        for offset in range(len(draft)):
            chance *= self._rates.rate(*self._kind(match, offset))
            if chance < _HOPELESS:
                break
            chances.append(chance)
        return draft[: len(chances)], chances

    def _built(self) -> SuffixMatcher:
        if self._matcher is None:
            self._matcher = SuffixMatcher(self.history)
            self._matcher.extend(self._prompt, output=False)
            self._prompt = []
        return self._matcher

    def _kind(self, match: Match, offset: int) -> tuple[Hashable, float]:
        length = match.length + offset + _RESUMED_BONUS * match.resumed
        least, prior = next(row for row in _PRIORS if length >= row[0])
        return (self._style, match.from_history, match.resumed and length < 16, least), prior


def _next_token(match: Match) -> int | None:
    return next(iter(match.continuation(1)), None) if match.length else None
