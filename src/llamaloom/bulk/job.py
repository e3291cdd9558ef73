"""The work that `batch` does for each row. It knows neither where rows come from nor go to."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamaloom.bulk.images import image_part
from llamaloom.bulk.layout import Answers
from llamaloom.bulk.rows import Row
from llamaloom.bulk.template import Template
from llamaloom.errors import (
    ClosedError,
    GrammarError,
    IncompleteError,
    InputError,
    InsufficientMemoryError,
    ModelError,
)

if TYPE_CHECKING:
    from llamaloom.api.llm.llm import LLM

Record = dict[str, Any]


def row_record(row: Row, **outcome: Any) -> Record:
    """The output line for `row`."""
    return {"index": row.index, "input": row.data, **outcome}


def row_seed(seed: int, index: int) -> int:
    """A row's seed, which is the same whenever and wherever the row is run."""
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def _is_the_rows_own(error: Exception, files: Sequence[Path]) -> bool:
    """Whether the row and the job's settings caused `error`, so that another try would repeat it.

    An image's file, the context's size and the device may all be put right before `--resume`.
    """
    if isinstance(error, InputError):
        return not files
    return isinstance(error, IncompleteError | GrammarError)


@dataclass(frozen=True, kw_only=True)
class Task:
    """What to ask about each row. It is plain data, so it can be sent to another process."""

    prompt: str
    system: str | None = None
    schema: Mapping[str, Any] | None = None
    choices: Sequence[str] | None = None
    regex: str | None = None
    raw: bool = False
    # The columns that hold images, and the folder that their paths start from.
    images: Sequence[str] = ()
    folder: str = ""
    seed: int = 0
    sampling: Mapping[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the prompt names, and those of the images."""
        return tuple(dict.fromkeys([*self._template.columns, *self.images]))

    @property
    def _template(self) -> Template:
        return Template.parse(self.prompt, may_be_fixed=bool(self.images))

    @property
    def constraint(self) -> dict[str, Any]:
        """The keyword that makes each answer a `value`, if there is one."""
        given = {"schema": self.schema, "choices": self.choices, "regex": self.regex}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def answers(self) -> Answers:
        """What the records hold, for a table."""
        if self.constraint:
            return Answers(keys={"value": None}, schema=self.schema or {})
        return Answers(keys={"text": "string", "finish_reason": "string"})

    def settings(self, model: str) -> dict[str, Any]:
        """Everything that decides the answers, given the model's fingerprint."""
        return {
            "model": model,
            "prompt": self.prompt,
            "system": self.system,
            "schema": self.schema,
            "raw": self.raw,
            "seed": self.seed,
            **({"images": list(self.images)} if self.images else {}),
            **self.constraint,
            **self.sampling,
        }

    def check(self, llm: LLM) -> None:
        """Raise whatever would fail every row, such as a schema that cannot be enforced."""
        for _ in self.answer(llm, ()):
            pass
        if self.images:
            llm._requests.runtime.vision.require()
        if not self.raw:
            try:
                llm.chat("?", system=self.system, max_tokens=0)
            except ModelError as error:
                raise ModelError(f"{error} With --raw, the prompt needs no template.") from error

    def answer(self, llm: LLM, rows: Iterable[Row]) -> Iterator[Record]:
        """One record for each row, in order. Rows are read only a bounded way ahead."""
        from llamaloom.api.llm.mapping import Request

        template = self._template
        waiting: deque[tuple[Row, InputError | None, list[Path]]] = deque()

        def requests() -> Iterator[Any]:
            for row in rows:
                try:
                    text = template.render(row)
                    shown = [image_part(row, column, self.folder) for column in self.images]
                except InputError as error:
                    # `map` refuses this item, which keeps the row's place and the read-ahead bound.
                    waiting.append((row, error, []))
                    yield None
                else:
                    files = [part["image"] for part in shown if isinstance(part["image"], Path)]
                    waiting.append((row, None, files))
                    prompt = [*shown, text] if shown else text
                    yield Request(prompt, seed=row_seed(self.seed, row.index))

        keywords = self.constraint
        if self.system is not None:
            keywords["system"] = self.system
        for result in llm.map(requests(), template=not self.raw, **keywords, **self.sampling):
            row, unreadable, files = waiting.popleft()
            if isinstance(result.error, ClosedError | InsufficientMemoryError):
                # The row is not at fault, so a resumed job must still find it to do.
                raise result.error
            if error := unreadable or result.error:
                again = {} if _is_the_rows_own(error, files) else {"retry": True}
                yield row_record(row, error=str(error), **again)
            elif self.constraint:
                yield row_record(row, value=result.value)
            else:
                yield row_record(row, text=result.text, finish_reason=result.finish_reason)
