"""The workspace of Hopper's backward pass, and the work on it before and after the products.

Each block of 64 queries has a record: its rows' statistics, and the float32 sums of its dQ. Records are numbered by
outer index and head, and then as padding.py numbers blocks. A record is opened before the first keys meet it, and
closed into dQ after the last. Both only move memory, so two spare warps of the main kernel do them beside the
products. The kernels here take the records that cannot wait for those warps, or for which those come too late.

The records and the tiles of keys that share one head of k are a family. Counters tell how far each family is.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels.flash.divisors import Divisor
from gluon.kernels.flash.padding import owner_of
from gluon.kernels.flash.rows import row_pointers
from gluon.kernels.flash.sequence import Sequence
from gluon.kernels.flash.softmax import exponent_of
from gluon.language.nvidia.ampere import async_copy
from gluon.language.nvidia.hopper import grid_dependency_wait, launch_dependents

QUERIES = gl.constexpr(64)  # of a record
PIECE = gl.constexpr(64)  # columns of the sums that lie together
ROW_EACH = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [1, 1], [1, 0]))

# The first counters tell the next tile, record to open and record to close. Then each family has two: its records that
# are open, and its finished shares of work on tiles.
NEXT_TILE, NEXT_OPEN, NEXT_CLOSE, OPENED, FINISHED = map(gl.constexpr, range(5))


class Grid(NamedTuple):
    batches: int
    group: int  # query heads that share a head of k
    sharing: Divisor  # how many of those share a walk over the queries
    query_blocks: int  # under one outer index and head
    families: int
    parts: int | None  # into which the queries of a block of keys are split
    records: int  # of a family
    tiles: int  # of a family
    early: int  # families whose records are opened before the main kernel
    mixed: int  # the last families, whose tiles are dealt together


class Ledger(NamedTuple):
    statistics: Any  # [records, 2, QUERIES]: each row's exponent, and its `o . do`
    sums: Any  # [records, QUERIES * width], as `in_fragments` orders them
    counters: Any
    o: Any  # as `Rows`
    do: Any
    dq: Any
    lse: Any
    dlse: Any


@gluon.jit
def in_fragments(x):
    """Orders an accumulator so that each warp writes its registers to neighbouring addresses, four at a time."""
    x = x.reshape([4, 2, 8, x.shape[1] // PIECE, 8, 4, 2])
    return x.permute([3, 0, 4, 2, 5, 1, 6]).reshape([x.numel])


@gluon.jit
def pulled_back(sequence, start, length, SIZE: gl.constexpr):
    """The first row that is loaded for the block from `start`. See hopper_keys.py."""
    return start if sequence.rules.extras.q_starts is None else min(start, length - SIZE)


@gluon.jit
def anew(x, number):
    """`x`, tied to a number from 0 to 2 ** 30.

    The compiler then neither unrolls a loop to `x` nor moves sums of `x` out of the number's loop. Both cost registers.
    """
    return x | number >> 30


@gluon.jit
def execute(instruction: gl.constexpr):
    gl.inline_asm_elementwise(instruction + "; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def await_count(counter, count):
    """It naps between looks, since a wait may last for a whole tile."""
    while gl.atomic_load(counter) < count:
        execute("nanosleep.u32 1000")


@gluon.aggregate
class Record:
    """One warp works on it. Its few registers cannot hide a load's latency, so data come through shared memory."""

    sequence: Sequence
    head: gl.tensor
    row: gl.tensor
    number: gl.tensor

    @staticmethod
    @gluon.jit
    def find(rules, grid, number):
        settings, head = rules.settings, number // grid.query_blocks
        block, outer = number % grid.query_blocks, head // settings.heads
        batch, row = owner_of(block, outer, rules.extras.q_starts, grid.batches, settings.q_shape[1], QUERIES)
        return Record(Sequence.find(rules, batch, 0), head % settings.heads, row, number)

    @gluon.jit
    def queries(self, offset, COUNT: gl.constexpr, layout: gl.constexpr):
        """The query in each row from `offset`, and whether there is one."""
        first = pulled_back(self.sequence, self.row, self.sequence.queries, QUERIES) + offset
        rows = first + gl.arange(0, COUNT, layout)
        return rows, (rows >= self.row) & (rows < self.sequence.queries)

    @gluon.jit
    def starts(self, x, offset, COUNT: gl.constexpr, layout: gl.constexpr):
        """As columns: where each row from `offset` starts in `x`, and whether it exists."""
        rows, valid = self.queries(offset, COUNT, gl.SliceLayout(1, layout))
        return row_pointers(x, self.sequence.q_outer, self.head, self.sequence.q_start + rows)[:, None], valid[:, None]

    @gluon.jit
    def sums(self, ledger):
        return gl.multiple_of(ledger.sums, 16) + self.number.to(gl.int64) * (QUERIES * ledger.dq.form.width)

    @gluon.jit
    def open(self, ledger):
        """A row that repeats or pads gets an infinite exponent, and so no weight."""
        for start in range(0, count_sums(ledger.dq.form), 512):
            gl.store(self.sums(ledger) + start + gl.arange(0, 512, gl.BlockedLayout([4], [32], [1], [0])), 0.0)
        for offset in range(0, anew(QUERIES, self.number), 32):
            rows, valid = self.queries(offset, 32, gl.SliceLayout(1, ROW_EACH))
            at = self.sequence.statistic_at(self.head, rows)
            lse = gl.load(ledger.lse + at, valid, -math.inf)
            delta = gl.zeros_like(lse) if ledger.dlse is None else -gl.load(ledger.dlse + at, valid, 0.0)
            for column in range(0, ledger.o.form.size, 128):
                delta += self.dot(ledger, offset, column)
            statistics = ledger.statistics + self.number.to(gl.int64) * (2 * QUERIES)
            statistics += offset + gl.arange(0, 32, rows.type.layout)
            gl.store(statistics, exponent_of(lse))
            gl.store(statistics + QUERIES, delta)

    @gluon.jit
    def dot(self, ledger, offset, column):
        """`o . do` for 32 rows and up to 128 columns. A row for each thread saves the shuffles."""
        form, layout = ledger.o.form, gl.BlockedLayout([1, 8], [16, 2], [1, 1], [1, 0])
        SLOTS: gl.constexpr = 4 if form.size <= 64 else 8
        shape: gl.constexpr = 2 * SLOTS, 32, 16
        buffer = gl.allocate_shared_memory(
            ledger.o.array.dtype.element_ty, shape, gl.SwizzledSharedLayout(8, 4, 2, [1, 0])
        )
        for first, x in (0, ledger.o), (SLOTS, ledger.do):
            pointers, valid = self.starts(x, offset, 32, layout)
            for i in range(anew(SLOTS, self.number)):
                columns = column + i * 16 + gl.arange(0, 16, gl.SliceLayout(0, layout))[None, :]
                async_copy.async_load(buffer.index(first + i), pointers + columns, valid & (columns < form.size))
        async_copy.commit_group()
        async_copy.wait_group(0)
        total = gl.zeros([32], gl.float32, gl.SliceLayout(1, ROW_EACH))
        for i in range(anew(SLOTS, self.number)):
            total += gl.sum(buffer.index(i).load(ROW_EACH).to(gl.float32) * buffer.index(SLOTS + i).load(ROW_EACH), 1)
        return total

    @gluon.jit
    def close(self, ledger):
        """A slot has 16 rows and 16 columns. A thread reads what two neighbours have summed: 4 columns of two rows."""
        form, by_rows = ledger.dq.form, gl.BlockedLayout([1, 4], [8, 4], [1, 1], [1, 0])
        offsets = gl.arange(0, 256, gl.BlockedLayout([4], [32], [1], [0])).reshape([2, 8, 16])
        buffer = gl.allocate_shared_memory(gl.float32, [16, 2, 8, 16], gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
        for column in range(0, anew(form.size, self.number), PIECE):
            for i in gl.static_range(16):
                async_copy.async_load(buffer.index(i), self.sums(ledger) + column * QUERIES + offsets + i * 256)
            async_copy.commit_group()
            async_copy.wait_group(0)
            for strip in range(anew(4, self.number)):
                pointers, valid = self.starts(ledger.dq, strip * 16, 16, by_rows)
                columns = column + gl.arange(0, 16, gl.SliceLayout(0, by_rows))[None, :]
                for i in gl.static_range(4):
                    sums = buffer.index(strip * 4 + i).load(
                        gl.BlockedLayout([1, 1, 8], [2, 8, 2], [1, 1, 1], [2, 0, 1])
                    )
                    result = (sums * self.sequence.true_scale()).to(ledger.dq.array.dtype.element_ty)
                    result = result.reshape([2, 8, 4, 2, 2]).permute([3, 1, 0, 2, 4]).reshape([16, 16])
                    mask = valid & (columns < form.size - i * 16) if form.size % PIECE else valid
                    gl.store(pointers + columns + i * 16, gl.convert_layout(result, by_rows, assert_trivial=True), mask)


@gluon.constexpr_function
def count_sums(form):
    """Those of a record's sums that are in use."""
    return gluon.cdiv(form.size, PIECE.value) * PIECE.value * QUERIES.value


@gluon.jit
def draw(counter):
    return gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def open_records(ledger, rules, grid):
    """A spare warp. All work is drawn from counters, so nothing waits for a program that has not started."""
    number = grid.early * grid.records + draw(ledger.counters + NEXT_OPEN)
    while number < grid.families * grid.records:
        Record.find(rules, grid, number).open(ledger)
        gl.atomic_add(ledger.counters + OPENED + number // grid.records * 2, 1, sem="release")
        number = grid.early * grid.records + draw(ledger.counters + NEXT_OPEN)


@gluon.jit
def close_records(ledger, rules, grid, shares):
    """Another. A tile is finished in so many `shares`."""
    number = draw_to_close(ledger.counters, grid)
    while number < grid.families * grid.records:
        await_count(ledger.counters + FINISHED + number // grid.records * 2, grid.tiles * shares)
        Record.find(rules, grid, number).close(ledger)
        number = draw_to_close(ledger.counters, grid)


@gluon.jit
def draw_to_close(counters, grid):
    """Once the tiles have run out, the records that are left go to `closing_kernel`, which is faster."""
    goes_on = gl.atomic_load(counters + NEXT_TILE, sem="relaxed") < grid.families * grid.tiles
    return gl.where(goes_on, gl.atomic_add(counters + NEXT_CLOSE, 1, goes_on, "relaxed"), (1 << 31) - 1)


@gluon.jit(do_not_specialize=["ledger", "rules", "grid"])
def opening_kernel(ledger, rules, grid):
    launch_dependents()
    program, count = gl.program_id(0), OPENED + 2 * grid.families
    for start in range(program * 32, count, gl.num_programs(0) * 32):
        offsets = start + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        gl.store(ledger.counters + offsets, 0, offsets < count)
    Record.find(rules, grid, program).open(ledger)


@gluon.jit(do_not_specialize=["ledger", "rules", "grid"])
def closing_kernel(ledger, rules, grid):
    grid_dependency_wait()
    first, records = gl.load(ledger.counters + NEXT_CLOSE), grid.families * grid.records
    for number in range(first + gl.program_id(0), records, gl.num_programs(0)):
        Record.find(rules, grid, number).close(ledger)
