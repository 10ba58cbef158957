"""The order of a product's tiles, and the part of each operand that a tile takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels import arrays, replays
from gluon.kernels.gemm.problem import Problem

ENTRY = gl.constexpr(4)  # words in the table for a row of tiles: its group, its first row and its group's end


class Groups(NamedTuple):
    grouping: gl.constexpr  # as in `Problem`
    count: int
    table: Any  # for "k", the ends; for "m", the number of rows of tiles and then an entry for each


@gluon.aggregate
class Work:
    """One tile of the result."""

    group: gl.tensor
    row: gl.tensor
    column: gl.tensor
    row_end: gl.tensor  # the rows from here on are another tile's or group's, or do not exist
    column_end: gl.tensor
    k_start: gl.tensor
    k_end: gl.tensor


@gluon.jit
def swept(tile, rows, columns, SWEEP: gl.constexpr):
    """A tile's row and column. SWEEP rows walk along N together, so that their operands meet in L2."""
    band, within = tile // (SWEEP * columns), tile % (SWEEP * columns)
    height = min(rows - band * SWEEP, SWEEP)
    row, column = band * SWEEP + within % height, within // height
    if band % 2:  # turning back finds the last columns of B still in L2
        column = columns - 1 - column
    return row, column


@gluon.constexpr_function
def is_grouped_by(groups: Groups | None, *groupings: str) -> bool:
    return groups is not None and groups.grouping in groupings


@gluon.aggregate
class Schedule:
    """The tiles of the result, each of M by N."""

    sizes: tuple
    groups: tuple
    rows: gl.tensor
    columns: gl.tensor
    M: gl.constexpr
    N: gl.constexpr
    SWEEP: gl.constexpr

    @staticmethod
    @gluon.jit
    def over(sizes, groups, M: gl.constexpr, N: gl.constexpr, SWEEP: gl.constexpr = 16):
        rows = gl.load(groups.table) if is_grouped_by(groups, "m") else gl.cdiv(sizes[0], M)
        return Schedule(sizes, groups, rows, gl.cdiv(sizes[1], N), M, N, SWEEP)

    @gluon.jit
    def count(self):
        return self.rows * self.columns * (self.groups.count if is_grouped_by(self.groups, "stack", "k") else 1)

    @gluon.jit
    def work(self, tile):
        group = 0
        if is_grouped_by(self.groups, "stack", "k"):
            group, tile = tile // (self.rows * self.columns), tile % (self.rows * self.columns)
        return self.work_at(group, *swept(tile, self.rows, self.columns, self.SWEEP))

    @gluon.jit
    def work_at(self, group, row, column):
        """`row` and `column` count tiles."""
        row_end, k_start, k_end = self.sizes[0], 0, self.sizes[2]
        if is_grouped_by(self.groups, "m"):
            group, row, row_end = [gl.load(self.groups.table + ENTRY * (row + 1) + i) for i in gl.static_range(3)]
        else:
            row *= self.M
        if is_grouped_by(self.groups, "k"):
            k_start = min(max(gl.load(self.groups.table + group - 1, group > 0, 0), 0), k_end)
            k_end = min(max(gl.load(self.groups.table + group), k_start), k_end)
        return Work(group, row, column * self.N, row_end, self.sizes[1], k_start, k_end)


@gluon.jit
def addresses(matrix, group, rows, columns):
    """Of a `Strided` matrix, which may be larger than 32 bits can count."""
    base = matrix.base if matrix.group_stride is None else matrix.base + group.to(gl.int64) * matrix.group_stride
    return base + rows.to(gl.int64) * matrix.strides[0] + columns.to(gl.int64) * matrix.strides[1]


@gluon.jit
def _larger(x, y):
    return gl.maximum(x, y)


@gluon.jit
def _bounded_ends(ends, groups, count, m):
    """The host never sees the ends, so those that fall or lie outside the rows are made harmless here."""
    inside = gl.load(ends + groups, (groups >= 0) & (groups < count), 0)
    return gl.associative_scan(gl.minimum(gl.maximum(inside, 0), m), 0, _larger)


@gluon.jit(choose_layouts=True, do_not_specialize=["ends", "count", "m"])
def list_rows(ends, count, table, c, m, n, M: gl.constexpr, GROUPS: gl.constexpr):
    """Each program fills in the entry for one row of tiles. It also clears M rows of C if no group has them."""
    turn, groups = gl.program_id(0), gl.arange(0, GROUPS)
    starts, stops = _bounded_ends(ends, groups - 1, count, m), _bounded_ends(ends, groups, count, m)
    tiles = gl.cdiv(stops - starts, M)
    before = gl.cumsum(tiles, 0) - tiles
    is_mine = (before <= turn) & (turn < before + tiles)
    for i, field in enumerate((groups, starts + (turn - before) * M, stops)):
        gl.store(table + ENTRY * (turn + 1) + i, gl.sum(gl.where(is_mine, field, 0), 0))
    gl.store(table, gl.sum(tiles, 0), turn == 0)
    rows, last_end = turn * M + gl.arange(0, M)[:, None], gl.max(stops, 0)
    if max(last_end, turn * M) < min(m, (turn + 1) * M):
        for column in range(0, n, 64):
            columns = column + gl.arange(0, 64)[None, :]
            gl.store(addresses(c, 0, rows, columns), 0, (rows >= last_end) & (rows < m) & (columns < n))


def most_rows(problem: Problem, height: int) -> int:
    """A bound for the rows of tiles, over all groups."""
    rows = gluon.cdiv(problem.sizes[0], height)
    return rows + problem.groups - 1 if problem.grouping == "m" else rows * problem.groups


def groups_of(problem: Problem, height: int) -> Groups | None:
    """What a `Schedule` with tiles of this height needs. For groups of rows, a small kernel first lists them."""
    table = problem.ends
    if problem.grouping == "m":
        rows, capacity = most_rows(problem, height), max(gluon.next_power_of_2(problem.groups), 128)
        table = arrays.workspace(problem.c.array, (rows + 1, ENTRY.value), "i32")
        replays.launch(
            list_rows,
            (rows,),
            problem.ends,
            problem.groups,
            table,
            problem.c.strided,
            *problem.sizes[:2],
            height,
            capacity,
        )
    return Groups(gl.constexpr(problem.grouping), problem.groups, table) if problem.grouping else None
