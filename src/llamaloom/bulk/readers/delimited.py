"""CSV and TSV: finding the delimiter and the header, then reading the rows under it."""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from llamaloom.bulk.readers.text_lines import MAX_LINE, Line
from llamaloom.bulk.rows import Row, describe_columns, find_column, loose_name
from llamaloom.errors import InputError

DELIMITERS = ",;\t|"
SAMPLE_LINES = 30
"""How many lines are looked at to find the format and the header."""


@dataclass(frozen=True)
class Header:
    """A table's header, which spans the lines `first` to `last`."""

    delimiter: str
    cells: tuple[str, ...]
    first: int
    last: int

    @property
    def names(self) -> list[str]:
        """The column names; an unnamed column has an empty one."""
        return [" ".join(cell.split()) for cell in self.cells]

    @property
    def width(self) -> int:
        """The number of named columns."""
        return sum(map(bool, self.names))

    def has(self, columns: Iterable[str]) -> bool:
        """Whether every one of `columns` is named here."""
        return set(map(loose_name, columns)) <= set(map(loose_name, self.names))


@dataclass(frozen=True, slots=True)
class _Record:
    lines: list[Line]
    cells: list[str]
    fault: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.lines)


def find_header(sample: Sequence[Line], columns: Sequence[str], delimiters: str) -> Header | None:
    """The row of `sample` that names `columns`, under the delimiter that gives it most cells."""
    found = [header for header in _candidates(sample, delimiters) if header.has(columns)]
    return max(found, key=lambda header: header.width, default=None)


def fits(header: Header, sample: Sequence[Line]) -> bool:
    """Whether most rows under `header` are as wide as it is, as in a table and not in prose."""
    records = _records((line for line in sample if line.number > header.last), header.delimiter)
    widths = [len(record.cells) for record in records if any(record.cells)]
    return 2 * widths.count(len(header.cells)) >= len(widths)


def missing_header(
    sample: Sequence[Line], columns: Sequence[str], delimiters: str, name: str
) -> InputError:
    """The error for a table in which `find_header` found nothing."""
    likely = max(_candidates(sample, delimiters), key=lambda header: header.width, default=None)
    faults = [
        line.fault for line in sample if line.fault and (not likely or line.number <= likely.last)
    ]
    if faults or likely is None:
        cause = faults[0] if faults else "Check its first line for a stray quote."
        return InputError(f"The header of {name} cannot be read. {cause}")
    missing = [column for column in columns if not likely.has([column])]
    return InputError(
        f"{name} has no column {describe_columns(missing)}. Its header, on line {likely.first}, "
        f"has {describe_columns(filter(None, likely.names))}. Use one of those, or add a header."
    )


def read_table(
    lines: Iterable[Line], header: Header, columns: Sequence[str], note: Callable[[str], None]
) -> Iterator[Row]:
    """The rows among `lines` that lie under `header`."""
    names = distinct_names(header, columns)
    needed = max(names.index(find_column(column, names) or "") for column in columns) + 1
    # Only a file that pads its header pads its cells; elsewhere spaces are the user's text.
    padded = len(header.cells) > 1 and all(cell[:1] == " " for cell in header.cells[1:] if cell)
    aligned = sum(cell.endswith(" ") for cell in header.cells) > len(header.cells) // 2
    given = header.names
    index = 0
    body = (line for line in lines if line.number > header.last)
    for record in _records(body, header.delimiter, padded=padded, width=len(names)):
        cells, fault, number = record.cells, record.fault, record.lines[0].number
        if not fault and not "".join(cells).strip():
            continue
        if header.width > 1 and tuple(cells) == header.cells:
            note(f"Line {number} repeats the header and is skipped.")
            continue
        if len(names) == 1 and len(cells) > 1:
            cells = [record.text]
        if not fault and (len(cells) < needed or "".join(cells[len(names) :]).strip()):
            fault = (
                f"Line {number} has {len(cells)} cells but the header has {len(names)}. "
                f"Add what is missing, and put quotes around cells that hold {header.delimiter!r}."
            )
        if fault:
            yield Row(index, record.text, fault)
        else:
            cells = [cell.strip() for cell in cells] if padded or aligned else cells
            cells += [""] * (len(names) - len(cells))
            pairs = zip(names, cells, given, strict=False)
            yield Row(index, {name: cell for name, cell, named in pairs if named or cell})
        index += 1


def distinct_names(header: Header, columns: Sequence[str]) -> list[str]:
    """A name of its own for each column. Those in `columns` must have one already."""
    for column in columns:
        if find_column(column, header.names) is None or header.names.count(column) > 1:
            raise InputError(
                f"The header on line {header.first} has more than one column {column!r}. "
                "Rename all but one."
            )
    taken = set(header.names)
    names: dict[str, None] = {}
    for place, name in enumerate(header.names, start=1):
        if not name or name in names:
            name = f"{name or 'column'}_{place}"
            while name in taken:
                name += "_"
            taken.add(name)
        names[name] = None
    return list(names)


def _candidates(sample: Sequence[Line], delimiters: str) -> Iterator[Header]:
    """Rows that could be the header: what lies above them looks like a title, not like data."""
    declared = sample and re.fullmatch(r'"?sep=([^"\s]|\t)"?', sample[0].text, re.IGNORECASE)
    for delimiter in declared[1] if declared else delimiters:
        above: Counter[int] = Counter()
        for record in _records(sample[1:] if declared else sample, delimiter, lenient=True):
            header = Header(
                delimiter, tuple(record.cells), record.lines[0].number, record.lines[-1].number
            )
            if not header.width:
                continue
            wider = sum(count for width, count in above.items() if width >= header.width)
            # One such row may be a title with commas in it, or a title over a single column.
            if not record.fault and wider <= (1 if header.width > 1 else 3):
                yield header
            above[header.width] += not record.text.startswith("#")


def _records(
    lines: Iterable[Line],
    delimiter: str,
    *,
    padded: bool = False,
    lenient: bool = False,
    width: int = 0,
) -> Iterator[_Record]:
    """Split into records. A stray quote costs its own line; the lines it took are read again."""
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    source = iter(lines)
    again: deque[Line] = deque()
    taken: list[Line] = []
    lost_until = 0

    def take() -> str | None:
        # A quote left open here meets the same end as the last, so looking again is quadratic.
        if taken and taken[-1].number < lost_until:
            return None
        line = again.popleft() if again else next(source, None)
        if line is None:
            return None
        taken.append(line)
        return line.text + "\n"

    while True:
        taken = []
        try:
            reader = csv.reader(
                iter(take, None), delimiter=delimiter, skipinitialspace=padded, strict=True
            )
            cells = next(reader, None)
            if cells is None:
                return
        except csv.Error:
            cells = None
        # Many TSV files use no quoting, so a quote that opens a cell there is just text.
        bare = delimiter == "\t" and (
            cells is None
            or (len(taken) > 1 < width and all(x.text.count("\t") == width - 1 for x in taken))
        )
        if cells is None or bare:
            lost_until = max(lost_until, taken[-1].number)
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        if bare:
            cells = taken[0].text.split("\t")
        fault = next((line.fault for line in taken if line.fault), None)
        if cells is None:
            fault = fault or (
                f"Line {taken[0].number} has a quote that does not close at the end of its cell. "
                'Write a quote inside a quoted cell as "".'
            )
        elif lenient:
            cells = [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]
        yield _Record(taken, cells or [], fault)
