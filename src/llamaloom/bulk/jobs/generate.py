"""The work that `batch` does for each row. It knows neither where rows come from nor go to."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamaloom.bulk.chunks import size_of
from llamaloom.bulk.jobs.images import image_part
from llamaloom.bulk.jobs.template import Template
from llamaloom.bulk.rows import Row
from llamaloom.bulk.writers.layout import Answers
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
    from llamaloom.api.results import Result

Record = dict[str, Any]

_HELD_BYTES = 128 * 2**20


@dataclass(frozen=True)
class _Waiting:
    """A row that has been read but not answered. `size` includes the files of its images."""

    row: Row
    size: int
    prompt: Any = None
    has_files: bool = False
    error: InputError | None = None


def row_record(row: Row, **outcome: Any) -> Record:
    """The output line for `row`."""
    return {"index": row.index, "input": row.data, **outcome}


def row_seed(seed: int, index: int) -> int:
    """A row's seed, which is the same whenever and wherever the row is run."""
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def _is_the_rows_own(error: Exception, has_files: bool) -> bool:
    """Whether the row and the job's settings caused `error`, so that another try would repeat it.

    An image's file, the context's size and the device may all be put right before `--resume`.
    """
    if isinstance(error, InputError):
        return not has_files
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

        keywords = {"template": not self.raw, **self.constraint, **self.sampling}
        if self.system is not None:
            keywords["system"] = self.system
        template, rows = self._template, iter(rows)
        waiting: deque[_Waiting] = deque()
        held, is_exhausted = 0, False

        def requests() -> Iterator[Request | None]:
            nonlocal held, is_exhausted
            for row in rows:
                entry = self._prepared(row, template)
                waiting.append(entry)
                held += entry.size
                # `map` refuses None, which keeps the row's place and the read-ahead bound.
                seed = row_seed(self.seed, row.index)
                yield None if entry.error else Request(entry.prompt, seed=seed)
                if held >= _HELD_BYTES:
                    return
            is_exhausted = True

        # `map` bounds its rows in number. If they grow too large, it is left to finish them first.
        while not is_exhausted:
            for result in llm.map(requests(), **keywords):
                entry = waiting.popleft()
                held -= entry.size
                yield self._record(entry, result)

    def _prepared(self, row: Row, template: Template) -> _Waiting:
        size = size_of(row.data)
        try:
            text = template.render(row)
            shown = [image_part(row, column, self.folder) for column in self.images]
        except InputError as error:
            return _Waiting(row, size, error=error)
        files = [part["image"] for part in shown if isinstance(part["image"], Path)]
        size += sum(os.path.getsize(file) for file in files if os.path.isfile(file))
        return _Waiting(row, size, prompt=[*shown, text] if shown else text, has_files=bool(files))

    def _record(self, entry: _Waiting, result: Result) -> Record:
        if isinstance(result.error, ClosedError | InsufficientMemoryError):
            # The rows after it would fail too.
            raise result.error
        if error := entry.error or result.error:
            again = {} if _is_the_rows_own(error, entry.has_files) else {"retry": True}
            return row_record(entry.row, error=str(error), **again)
        if self.constraint:
            return row_record(entry.row, value=result.value)
        return row_record(entry.row, text=result.text, finish_reason=result.finish_reason)
