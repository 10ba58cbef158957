"""The tiles of Hopper's backward pass, and the warp that deals and loads them.

A tile is a block of keys, past which all queries stream that see them. The last block of a packed sequence is pulled
back as in hopper_keys.py.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels.flash.divisors import divide
from gluon.kernels.flash.hopper_ledger import (
    FINISHED,
    NEXT_TILE,
    OPENED,
    PIECE,
    QUERIES,
    anew,
    await_count,
    draw,
    execute,
    pulled_back,
)
from gluon.kernels.flash.hopper_tiles import everywhere
from gluon.kernels.flash.padding import first_block, owner_of
from gluon.kernels.flash.sequence import Sequence
from gluon.language.nvidia.hopper import tma
from gluon.pipeline import Channel

ROWS = gl.constexpr(64)  # the keys of one warpgroup
NOWHERE = gl.constexpr(1 << 30)  # a record that TMA reads as zeros and does not write


@dataclass(frozen=True)
class Tiling:
    keys: int
    width: int  # the head size, padded
    value_width: int
    depth: int  # the columns of Q and K that the scores need
    has_spares: bool = False  # whether two spare warps open and close records
    has_helper: bool = False  # whether a third warpgroup finds dQ
    held: int = 0  # how many of K and V stay in registers

    @property
    def is_wide(self) -> bool:
        """Whether two warpgroups share 64 keys, and take half the columns each."""
        return self.keys == 64

    @property
    def lags(self) -> bool:
        """Whether a step finds the dQ of the one before. The first then counts as masked: see `Warpgroup.step`."""
        return not (self.is_wide or self.has_helper)

    @property
    def adders(self) -> int:
        """How many partitions add to the sums of dQ."""
        return 1 if self.is_wide else self.width // PIECE.value

    @property
    def workers(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The warps and the registers of all partitions but the first, which gets as many as the second."""
        spare = 40 if self.has_spares or self.is_wide else 24
        if self.is_wide:
            registers: tuple[int, ...] = ()
        elif self.has_helper:
            registers = (440 - spare) // 2, 72
        else:
            registers = ((504 - spare) // 2,)
        warps = (4,) * len(registers) + (1,) * (1 + 2 * self.has_spares)
        return warps, registers + (spare,) * (len(warps) - len(registers))


class Sources(NamedTuple):
    """The descriptors that the loading warp reads."""

    q: Any
    k: Any
    v: Any
    do: Any
    statistics: Any


@gluon.aggregate
class Keys:
    """A tile. If the grid has parts, it meets only that `part` of its queries."""

    sequence: Sequence
    grid: tuple
    head: gl.tensor
    column: gl.tensor
    part: gl.tensor
    tiling: gl.constexpr

    @gluon.jit
    def family(self):
        return self.sequence.k_outer * (self.sequence.rules.settings.heads // self.grid.group) + self.head

    @gluon.jit
    def walks(self):
        """The first head of each walk. All heads of a group share one, unless each has its list of blocks."""
        first = self.head * self.grid.group
        return first, first + (1 if self.sequence.rules.listing is None else self.grid.group)

    @gluon.jit
    def steps(self, first_head, is_masked):
        """A walk's blocks of queries, and the range of this part's steps that take the mask, or of the others."""
        blocks = self.sequence.query_blocks(first_head, self.column, QUERIES, self.tiling.keys)
        masked, end = blocks.masked * self.grid.sharing.value, blocks.count * self.grid.sharing.value
        if self.grid.parts is not None:
            masked, end = [gl.cdiv(count - self.part, self.grid.parts) for count in (masked, end)]
        masked = gl.where(self.is_whole(), min(max(masked, int(self.tiling.lags)), end), end)
        return blocks, (gl.where(is_masked, 0, masked), gl.where(is_masked, masked, end))

    @gluon.jit
    def visit(self, first_head, blocks, step):
        """The head and the block.

        Heads and parts take turns at a block. Causal tiles that go up from their diagonals lie a group's worth of
        steps apart, which is too much for L2. So with groups they all go down from the last block, together.
        """
        i, head = divide(step if self.grid.parts is None else step * self.grid.parts + self.part, self.grid.sharing)
        return first_head + head, gl.where(self.grid.group == 1, blocks.rising(i), blocks.at(i))

    @gluon.jit
    def record(self, head, block):
        sequence, rules = self.sequence, self.sequence.rules
        first = first_block(rules.extras.q_starts, sequence.q_start, sequence.batch, QUERIES)
        number = (sequence.q_outer * rules.settings.heads + head) * self.grid.query_blocks + first + block
        return number if rules.listing is None else gl.where(block * QUERIES < sequence.queries, number, NOWHERE)

    @gluon.jit
    def first_loaded(self):
        return pulled_back(self.sequence, self.column, self.sequence.keys, self.tiling.keys)

    @gluon.jit
    def columns(self, INDEX: gl.constexpr, layout: gl.constexpr):
        """The key in each row of a warpgroup, or one past the last where there is none."""
        columns = self.first_loaded() + INDEX * ROWS + anew(gl.arange(0, ROWS, gl.SliceLayout(1, layout)), self.column)
        if self.sequence.rules.extras.k_starts is not None:
            columns = gl.where(columns < self.column, self.sequence.keys, columns)
        return columns

    @gluon.jit
    def is_whole(self):
        return self.column + self.tiling.keys <= self.sequence.keys


@gluon.jit
def allocate_notes(stages: gl.constexpr):
    """A note is four numbers from the loading warp."""
    return gl.allocate_shared_memory(gl.int32, [stages, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write(note, a, b, c, d):
    i = gl.arange(0, 4, everywhere(1))
    note.store(gl.where(i < 2, gl.where(i == 0, a, b), gl.where(i == 2, c, d)))


@gluon.jit
def read(note):
    numbers = note.load(everywhere(gl.num_warps()))
    return numbers[0], numbers[1], numbers[2], numbers[3]


@gluon.aggregate
class Tiles:
    """The loading warp draws them from a counter, and tells the others through a ring."""

    rules: tuple
    grid: tuple
    counters: gl.tensor
    tiling: gl.constexpr

    @gluon.jit
    def at(self, place):
        batch, head, column, part = place
        return Keys(Sequence.find(self.rules, batch, head), self.grid, head, column, part, self.tiling)

    @gluon.jit
    def deal(self, ring):
        """Tiles go by family, so that queries stay in L2. Those of the last families go from the first keys on.

        Under a causal mask that is from the longest to the shortest, so all programs end together.
        """
        grid, settings, number = self.grid, self.rules.settings, draw(self.counters + NEXT_TILE)
        late = max(number - (grid.families - grid.mixed) * grid.tiles, 0)
        family = (number - late) // grid.tiles + late % grid.mixed
        tile, heads = (number - late) % grid.tiles + late // grid.mixed, settings.heads // grid.group
        block, part = (tile, 0) if grid.parts is None else (tile // grid.parts, tile % grid.parts)
        starts, rows = self.rules.extras.k_starts, settings.k_shape[1]
        batch, column = owner_of(block, family // heads, starts, grid.batches, rows, self.tiling.keys)
        batch, head = gl.where(tile < grid.tiles, batch, -1), family % heads

        slot, ring = ring.acquire()
        write(slot.buffer, batch, head, column, part)
        slot.commit()
        return (batch, head, column, part), ring

    @gluon.jit
    def take(self, ring):
        """The batch is negative after the last tile."""
        slot, ring = ring.wait()
        place = read(slot.buffer)
        slot.release()
        return place, ring

    @gluon.jit
    def report(self, family):
        """Says that this partition has added its last share of a tile's dQ. A negative family is none."""
        tma.store_wait(0, read_only=not self.tiling.has_spares)
        if self.tiling.has_spares:
            gl.atomic_add(self.counters + FINISHED + family * 2, 1, family >= 0, "release")


@gluon.jit
def corner(source, outer, head, start, row):
    """The descriptors of packed inputs are fenced."""
    return [outer, head, start, row, 0] if len(source.shape) == 5 else [outer, head, start + row, 0]


@gluon.jit
def load_keys(own, ring, sources):
    """While the last tile still has the buffers, K and V come as far as L2."""
    at = corner(sources.k, own.sequence.k_outer, own.head, own.sequence.k_start, own.first_loaded())
    if ring.stages == 1:
        tma.prefetch(sources.k, at)
        tma.prefetch(sources.v, at)
    slot, ring = ring.acquire()
    slot.commit()
    for source, buffer in zip((sources.k, sources.v), slot.buffers):
        tma.async_load(source, at, slot.full, buffer)
    return ring


@gluon.jit
def load_queries(own, ring, sources, head, block):
    sequence = own.sequence
    first = pulled_back(sequence, block * QUERIES, sequence.queries, QUERIES)
    if sequence.rules.listing is not None:  # a list may name blocks past the end
        first = gl.where(block * QUERIES < sequence.queries, first, -QUERIES)
    slot, ring = ring.acquire()
    write(slot.buffers[3], head, block, own.record(head, block), 0)
    slot.commit()
    for source, buffer in zip((sources.q, sources.do), slot.buffers):
        tma.async_load(source, corner(source, sequence.q_outer, head, sequence.q_start, first), slot.full, buffer)
    tma.async_load(sources.statistics, [own.record(head, block), 0, 0], slot.full, slot.buffers[2])
    return ring


@gluon.jit
def load(tiles, rings, sources):
    (places, kv_ring, ring), grid = rings, tiles.grid
    place, places = tiles.deal(places)
    while place[0] >= 0:
        own = tiles.at(place)
        if tiles.tiling.has_spares and own.family() >= grid.early:
            await_count(tiles.counters + OPENED + own.family() * 2, grid.records)
            execute("fence.proxy.async.global")  # threads have written what TMA reads and adds to
        kv_ring = load_keys(own, kv_ring, sources)
        for turn in range(2):
            for first in range(*own.walks()):
                blocks, steps = own.steps(first, turn == 0)
                for i in range(*steps):
                    ring = load_queries(own, ring, sources, *own.visit(first, blocks, i))
        place, places = tiles.deal(places)


@gluon.jit
def allocate_rings(sources, T: gl.constexpr):
    """For the places; for K and V; and for Q, dO, the statistics and a note of the head, the block and the record."""
    READERS: gl.constexpr = 12 if T.has_helper else 8
    STAGES: gl.constexpr = 3 if T.width == 64 else 2
    kv_ring = Channel.allocate(2 if T.has_helper else 1, [sources.k, sources.v], READERS)
    q, do, statistics = streamed = sources.q, sources.do, sources.statistics
    buffers = [gl.allocate_shared_memory(x.dtype, [STAGES, *x.block_shape[-2:]], x.layout) for x in streamed]
    BYTES: gl.constexpr = q.block_type.nbytes + do.block_type.nbytes + statistics.block_type.nbytes
    ring = Channel.over([*buffers, allocate_notes(STAGES)], 8, BYTES)
    return Channel.over([allocate_notes(2)], READERS), kv_ring, ring
