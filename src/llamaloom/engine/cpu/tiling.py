"""Arranges a step's rows for the engine's two attention kernels on the CPU.

Under 64 rows, each row reads just its own cells. From 64 rows on, tiles of 64 rows are about
three times as fast for each cell, but a tile reads the cells of all its sequences. So prompts
belong in tiles, and the single rows of many long sequences do not. Costs are in units of one row
reading one cell in the first kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

TILE = 64
_TILED = 0.3
_MASKED = 0.04
# The threads' shares of the work end in the middle of tiles, which adds about this much of one.
_CUT_TILE = 0.45


class Run(NamedTuple):
    """`rows` rows of a sequence that then has `cells` cells, of which others hold `shared` too."""

    rows: int
    cells: int
    shared: int


class Pass(NamedTuple):
    """The runs of one native call, by index. `tiled` asks that equal runs be tiled together."""

    runs: list[int]
    tiled: bool = False


def passes(runs: Sequence[Run], pool: int, pass_cost: float) -> list[Pass]:
    """The cheapest split found. `pool` cells are in use, and each call costs `pass_cost` more."""
    everything = list(range(len(runs)))
    if len(runs) == 1 or sum(run.rows for run in runs) < TILE:
        return [Pass(everything)]
    order = sorted(everything, key=lambda index: -runs[index].rows)
    long = sum(run.rows >= TILE for run in runs)
    options = [[Pass(everything)], [Pass(order, True)]]
    rows = 0
    for count, index in enumerate(order):
        # Worth trying: no tiles, a tile that has just been filled, and a fall in the runs' length.
        last = runs[order[count - 1]].rows if count else 0
        if count >= long and (not count or rows - last < TILE <= rows or last > runs[index].rows):
            tiled = [Pass(order[:count], True)] if count else []
            options.append(tiled + _under_a_tile(runs, order[count:]))
        rows += runs[index].rows
    return min(options, key=lambda option: sum(pass_cost + _cost(runs, p, pool) for p in option))


def _under_a_tile(runs: Sequence[Run], indexes: list[int]) -> list[Pass]:
    found, room = [], 0
    for index in indexes:
        if runs[index].rows > room:
            found.append(Pass([]))
            room = TILE - 1
        found[-1].runs.append(index)
        room -= runs[index].rows
    return found


def _cost(runs: Sequence[Run], one: Pass, pool: int) -> float:
    mine = [runs[index] for index in one.runs]
    rows = sum(run.rows for run in mine)
    equal = len({run.rows for run in mine}) == 1
    # The engine takes runs of equal length one at a time.
    if equal and not (one.tiled and mine[0].rows < TILE <= rows):
        return sum(_tiles([run]) if run.rows >= TILE else run.rows * run.cells for run in mine)
    scan = _MASKED * rows * min(pool, sum(run.cells for run in mine))
    return scan + (_tiles(mine) if rows >= TILE else sum(run.rows * run.cells for run in mine))


def _tiles(runs: Sequence[Run]) -> float:
    tiles: list[list[Run]] = []
    row = 0
    for run in runs:
        for tile in range(row // TILE, (row + run.rows - 1) // TILE + 1):
            if tile == len(tiles):
                tiles.append([])
            tiles[tile].append(run)
        row += run.rows
    cells = sum(
        max(run.shared for run in tile) + sum(run.cells - run.shared for run in tile)
        for tile in tiles
    )
    return _TILED * TILE * cells * (1 + _CUT_TILE / len(tiles))
