"""The model's raw log-probabilities for given text. docs/scoring.md states the rules."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from llamaloom.api.drivers.flow import Blocking, Flow, StreamFlow
from llamaloom.api.llm.pipeline import Task, in_order
from llamaloom.api.options import ScoreOptions, check_keywords
from llamaloom.api.requests import Requests
from llamaloom.engine.jobs.branches import Branch, Text, branches, windows
from llamaloom.engine.jobs.evaluation import Evaluation
from llamaloom.engine.kv.trie import common_length
from llamaloom.errors import ContextOverflowError, InputError
from llamaloom.host import checks
from llamaloom.vocabulary import Logits

Prompt: TypeAlias = str | Sequence[int]
_Top: TypeAlias = tuple[tuple[int, float], ...]
# A token's log-probability, whether it was the likeliest, and those that were.
_Reading: TypeAlias = tuple[float, bool, _Top]


@dataclass(frozen=True)
class Score:
    """A continuation's tokens, each with its raw log-probability, and their `total`.

    `greedy` says whether every token was the likeliest. `top` lists the likeliest (id,
    log-probability) pairs at each position, if `logprobs=` asked for them.
    """

    tokens: list[int]
    logprobs: list[float]
    total: float
    greedy: bool
    top: list[_Top] | None = field(default=None, repr=False)


def score_many(requests: Requests, items: Any, options: Any) -> StreamFlow[None, list[list[Score]]]:
    """The scores for each (context, continuations) pair."""
    scorer: _Scorer = yield Blocking(lambda: _Scorer(requests, options))
    _check_list(items, "(context, continuations) pairs")
    return (yield from scorer.run(map(scorer.texts, items)))


def choose(requests: Requests, prompt: Any, labels: Any, options: Any) -> StreamFlow[None, str]:
    """The label with the highest total."""
    listed = [] if isinstance(labels, str) or not isinstance(labels, Iterable) else list(labels)
    if not listed or not all(isinstance(label, str) and label for label in listed):
        raise InputError(f"labels must be a list of non-empty strings, not {labels!r:.80}.")
    (scores,) = yield from score_many(requests, [(prompt, listed)], options)
    totals = [score.total for score in scores]
    best: str = listed[totals.index(max(totals))]
    return best


def perplexity(
    requests: Requests, text: Any, window: Any, stride: Any, options: Any
) -> StreamFlow[None, float]:
    """The exponential of the mean negative log-probability of the text's tokens."""
    scorer: _Scorer = yield Blocking(lambda: _Scorer(requests, options))
    limit, vocabulary = requests.runtime.context_size, requests.runtime.vocabulary
    size = limit if window is None else checks.integer("window", window, 2, limit)
    step = size // 2 if stride is None else checks.integer("stride", stride, 1, size)
    tokens: list[int] = yield Blocking(lambda: scorer.tokens(text, first=True))
    if len(tokens) < 2:
        raise InputError("Perplexity needs two tokens or more, since the first is not scored.")
    bos = tokens[0] if vocabulary.adds_bos and tokens[0] == vocabulary.bos else None
    scores = yield from scorer.run([part] for part in windows(tokens, size, step, bos))
    return math.exp(min(700, -math.fsum(part.total for (part,) in scores) / (len(tokens) - 1)))


class _Scorer:
    """One call's scoring."""

    def __init__(self, requests: Requests, options: Mapping[str, Any]) -> None:
        config = requests.read(check_keywords(options, ScoreOptions))
        self._runtime = requests.runtime
        self._vocabulary = requests.runtime.vocabulary
        self._job = replace(config.job, overflow=None)
        self._special = config.parse_special
        self._top = config.generation.logprobs or 0

    def run(self, groups: Iterable[list[Text]]) -> StreamFlow[None, list[list[Score]]]:
        read: list[tuple[list[Text], list[dict[int, _Reading]]]] = []

        def tasks() -> Iterator[Task[Any]]:
            for texts in groups:
                read.append((texts, [{} for _ in texts]))
                yield from (self._task(branch, *read[-1]) for branch in branches(texts))

        def take() -> Flow[Task[Any] | None]:
            task: Task[Any] | None = yield Blocking(lambda: next(pending, None))
            return task

        pending = tasks()
        yield from in_order(self._runtime, take)
        return [list(map(self._score, *group)) for group in read]

    def _task(
        self, branch: Branch, texts: list[Text], readings: list[dict[int, _Reading]]
    ) -> Task[Any]:
        def read(position: int, row: Logits, *_: object) -> None:
            (shift, top), peak = workspace.sampler.likeliest(row, self._top), row.max()
            for index in branch.readers[position]:
                logit = row[texts[index].tokens[position + 1]]
                readings[index][position] = (float(logit) - shift, bool(logit == peak), top)

        workspace = self._runtime.workspace
        job = Evaluation(workspace, branch.tokens, self._job, indexes=branch.readers, read=read)
        return Task(job.mailbox.outcome.result, job)

    def _score(self, text: Text, readings: dict[int, _Reading]) -> Score:
        ordered = [readings[position] for position in sorted(readings)]
        logprobs = [logprob for logprob, _, _ in ordered]
        return Score(
            text.tokens[text.start :],
            logprobs,
            math.fsum(logprobs),
            all(greedy for _, greedy, _ in ordered),
            [top for _, _, top in ordered] if self._top else None,
        )

    def texts(self, item: Any) -> list[Text]:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"Expected a (context, continuations) pair, not {item!r:.80}.")
        context, continuations = item
        _check_list(continuations, "continuations")
        head = self.tokens(context, first=True)
        texts = []
        for continuation in continuations:
            if isinstance(context, str) and isinstance(continuation, str):
                tokens = self.tokens(context + continuation, first=True)
            else:
                tokens = head + self.tokens(continuation, first=False)
            texts.append(self._checked(Text(tokens, common_length(head, tokens))))
        return texts

    def _checked(self, text: Text) -> Text:
        if not text.start and text.tokens:
            vocabulary = self._vocabulary
            start = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
            if start is None:
                raise InputError("The context is empty, and the model has no BOS to stand for it.")
            text = Text([start, *text.tokens], 1)
        # The last token is only looked up, so it needs no cell.
        if len(text.tokens) - 1 > (size := self._runtime.context_size):
            raise ContextOverflowError(
                f"The context and a continuation have {len(text.tokens):,} tokens but the context "
                f"holds {size:,}.",
                remedy="Raise context_size, or use perplexity for a long text.",
            )
        return text

    def tokens(self, text: Any, *, first: bool) -> list[int]:
        if not isinstance(text, str):
            return self._vocabulary.checked(text)
        add_bos = first and self._vocabulary.adds_bos
        return self._vocabulary.tokenize(text, add_bos=add_bos, parse_special=self._special)


def _check_list(value: Any, what: str) -> None:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise InputError(f"Expected a list of {what}, not {value!r:.80}.")
