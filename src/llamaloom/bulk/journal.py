"""A job's output, in which each row lands exactly once however often the job is stopped.

The output lines are the record of what is done, so there is no checkpoint that could disagree
with them. A small file beside the output says which job they belong to. Rows may be written in
any order.
"""

from __future__ import annotations

import hashlib
import heapq
import itertools
import json
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal

from llamaloom.bulk.output_file import OutputFile
from llamaloom.bulk.rows import Row
from llamaloom.errors import InputError, StateError
from llamaloom.host.files import mode_within, narrow, written_atomically
from llamaloom.host.json_lines import unbroken

JOB_FORMAT = "llamaloom-batch"
JOB_VERSION = 2
"""In version 1, no line said whether its error was worth another try."""

Mode = Literal["new", "resume", "overwrite"]

_START_OVER = "Pass --overwrite to start again, or choose another output."


def encode_record(record: Mapping[str, Any]) -> bytes:
    """One output line."""
    text = json.dumps(record, ensure_ascii=False)
    return unbroken(text.encode("utf-8", "backslashreplace")) + b"\n"


class Journal:
    """Holds the output at `path`. Call `start`, then `write` once for each row it returns."""

    def __init__(
        self, path: Path, mode: Mode = "new", *, sources: Sequence[os.stat_result | None] = ()
    ) -> None:
        """The files that it makes are no more open than `sources`, whose text they hold."""
        self._sources = sources
        self._file = OutputFile(path, mode_within(path, *sources))
        self._job_path = path.with_name(path.name + ".job")
        self._resuming = mode == "resume" and self._file.size > 0
        self._done = _IndexSet()
        self._gaps: IO[bytes] | None = None
        self._notes: dict[str, Any] = {}
        """What `start` adds to the job's file."""
        self.finished = 0
        """Rows in the output, from this run and earlier ones."""
        self.failed = 0
        """How many of those have an error."""
        if mode == "new" and self._file.size:
            self.close()
            raise InputError(
                f"{path} already exists. Pass --resume to go on with it, or --overwrite."
            )

    @property
    def size(self) -> int:
        """The output's bytes."""
        return self._file.size

    @property
    def digest(self) -> Any:
        """That of the input with which the job began, if it is being resumed and has one."""
        return self.recalled("input") if self._resuming else None

    def start(
        self, settings: Mapping[str, Any], rows: Iterable[Row], *, digest: str | None
    ) -> Iterator[Row]:
        """Return the rows still to do. A job that cannot be resumed is left as it was.

        `settings` is whatever decides the answers. `digest` is of the whole input, if known.
        """
        rows = iter(rows)
        job = {"format": JOB_FORMAT, "version": JOB_VERSION, "input": digest, "settings": settings}
        if not self._resuming:
            # An input that cannot be read at all must not cost the user an older output.
            first = list(itertools.islice(rows, 1))
            # Emptied first, so that old rows are never found under the new job's name.
            self._file.keep(0)
            self._save_job({**job, **self._notes})
            return itertools.chain(first, rows)

        saved = self._checked_job(json.loads(json.dumps(job)))
        size, last, checksum, again = self._scan(retry_all=saved["version"] == 1)
        # Every row may be one to do again, so they wait on the disk.
        self._gaps = gaps = tempfile.TemporaryFile(dir=self._job_path.parent)  # noqa: SIM115
        reached, count = -1, 0
        for row in itertools.islice(rows, min(last + 1, 2**62)):
            reached = row.index
            if row.index in self._done or row.index in again:
                checksum ^= _row_hash(row.index, row.data)
            if row.index not in self._done:
                pickle.dump(row, gaps)
                count += 1
        if checksum or reached != last:
            raise self._refusal("the input has changed: its rows are not those in the output")
        self._file.keep(size)
        if again:
            self._file.replace(self._lines_without(again))
        self.remember(version=JOB_VERSION, input=digest or saved.get("input"), **self._notes)
        gaps.seek(0)
        return itertools.chain((pickle.load(gaps) for _ in range(count)), rows)

    def write(self, record: Mapping[str, Any]) -> bool:
        """Append `record`, unless its row is already there, as after a worker's retry."""
        if record["index"] in self._done:
            return False
        try:
            self._file.append(encode_record(record))
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write {self._file.path}: {error.strerror}. Its {self.finished:,} rows "
                "are safe. Make room, then run again with --resume",
            ) from error
        self._count(record)
        return True

    def records(self) -> Iterator[dict[str, Any]]:
        """What has been written, in the input's order."""
        with self._file.reader() as file:
            # The file is a few runs of rising indexes: a new one starts where a row was redone.
            starts, last = [0], -1
            for offset, record in _records_at(file, 0, self.size):
                if record["index"] < last:
                    starts.append(offset)
                last = record["index"]
            runs = [_records_at(file, *run) for run in itertools.pairwise([*starts, self.size])]
            for _, record in heapq.merge(*runs, key=lambda pair: pair[1]["index"]):
                yield record

    def settings_at_start(self) -> dict[str, Any]:
        """Those with which the job began, if it is being resumed."""
        settings = self.recalled("settings") if self._resuming else None
        return settings if isinstance(settings, dict) else {}

    def recalled(self, key: str) -> Any:
        """What the job's file has under `key`, or None."""
        return (self._saved_job() or {}).get(key)

    def remember(self, **values: Any) -> None:
        """Add to the job's file."""
        self._save_job({**(self._saved_job() or {}), **values})

    def close(self) -> None:
        """Flush the output and let another run have it."""
        if self._gaps:
            self._gaps.close()
        self._file.close()

    def _count(self, record: Mapping[str, Any]) -> None:
        self._done.add(record["index"])
        self.finished += 1
        self.failed += "error" in record

    def _scan(self, *, retry_all: bool) -> tuple[int, int, int, _IndexSet]:
        """Read the output, and count the rows that are done.

        Returns its intact size, its highest index, its rows' checksum and the rows to try again.
        """
        size, last, checksum, again = 0, -1, 0, _IndexSet()
        with self._file.reader() as lines:
            for number, line in enumerate(lines, start=1):
                record = _decode_record(line)
                if record is None and line.strip():
                    at_end = size + len(line) == self._file.size
                    if at_end and (not line.endswith(b"\n") or line.startswith((b"{", b"\0"))):
                        break
                    raise self._refusal(f"line {number} is damaged (delete it to redo its row)")
                if record is not None:
                    if record["index"] in self._done or record["index"] in again:
                        raise self._refusal(f"line {number} repeats row {record['index']}")
                    if "error" in record and (retry_all or record.get("retry")):
                        again.add(record["index"])
                    else:
                        self._count(record)
                    last = max(last, record["index"])
                    checksum ^= _row_hash(record["index"], record["input"])
                size += len(line)
        return size, last, checksum, again

    def _lines_without(self, indexes: _IndexSet) -> Iterator[bytes]:
        with self._file.reader() as lines:
            yield from (x for x in lines if x.strip() and json.loads(x)["index"] not in indexes)

    def _save_job(self, job: Mapping[str, Any]) -> None:
        permissions = mode_within(self._job_path, self._file.path.stat(), *self._sources)
        narrow(self._job_path, permissions)
        with written_atomically(self._job_path, mode=permissions) as temporary:
            temporary.write_text(json.dumps(job, indent=2) + "\n", encoding="ascii")

    def _saved_job(self) -> dict[str, Any] | None:
        try:
            saved = json.loads(self._job_path.read_bytes())
        except (FileNotFoundError, ValueError, RecursionError):
            return None
        return saved if isinstance(saved, dict) and saved.get("format") == JOB_FORMAT else None

    def _checked_job(self, job: Mapping[str, Any]) -> dict[str, Any]:
        if not self._job_path.exists():
            raise self._refusal(f"{self._job_path}, which names its job, is missing")
        if (saved := self._saved_job()) is None:
            raise self._refusal(f"{self._job_path} is damaged")
        if saved.get("version") not in (1, JOB_VERSION):
            raise self._refusal(
                f"{self._job_path} has format version {saved.get('version')}, and this "
                f"llamaloom reads versions 1 and {JOB_VERSION}"
            )
        before, now = saved.get("settings"), job["settings"]
        if not isinstance(before, dict):
            raise self._refusal(f"{self._job_path} is damaged")
        # Compared as text, because the order of a schema's properties shapes the answer.
        changed = [
            name for name in {**before, **now} if repr(before.get(name)) != repr(now.get(name))
        ]
        if saved.get("input") and job["input"] and saved["input"] != job["input"]:
            changed.insert(0, "input")
        if changed:
            verb = "has" if len(changed) == 1 else "have"
            raise self._refusal(
                f"the {' and '.join(changed)} {verb} changed since it was started "
                f"(see {self._job_path})"
            )
        return saved

    def _refusal(self, cause: str) -> StateError:
        return StateError(f"Cannot resume {self._file.path}: {cause}. {_START_OVER}")


def _records_at(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """The records from byte `start` to `end`, with their offsets. Others may move `file`."""
    while start < end:
        file.seek(start)
        line = file.readline()
        if record := _decode_record(line):
            yield start, record
        elif line.strip() or not line:
            raise StateError(f"{file.name} changed while the job ran.")
        start += len(line)


def _decode_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line) if line.endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None
    whole = (
        isinstance(record, dict)
        and type(record.get("index")) is int
        and record["index"] >= 0
        and "input" in record
        and not record.keys().isdisjoint(("text", "value", "embedding", "error"))
    )
    return record if whole else None


def _row_hash(index: int, data: Any) -> int:
    text = json.dumps([index, data], sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "big")


class _IndexSet:
    """A set of row numbers whose size follows how far they are out of order, not their count."""

    def __init__(self) -> None:
        self._below = 0
        self._pages: dict[int, int] = {}

    def __contains__(self, index: int) -> bool:
        page, bit = divmod(index, 1024)
        return page < self._below or bool(self._pages.get(page, 0) >> bit & 1)

    def __bool__(self) -> bool:
        return bool(self._below or self._pages)

    def add(self, index: int) -> None:
        page, bit = divmod(index, 1024)
        self._pages[page] = self._pages.get(page, 0) | 1 << bit
        while self._pages.get(self._below, 0).bit_count() == 1024:
            del self._pages[self._below]
            self._below += 1
