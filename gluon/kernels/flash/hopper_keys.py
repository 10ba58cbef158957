"""Loading keys and values by TMA from packed sequences, caches and pages.

The rows past such a sequence's end may hold NaN, which even a weight of zero lets into the output. So they are never
read. A block comes in boxes of `tiling.box` rows, and the box with the sequence's end is pulled back to end there too.
Its first rows then repeat earlier keys, or are zeros, and the mask hides them.
"""

from __future__ import annotations

import math

import gluon
import gluon.language as gl
from gluon.kernels.flash import hopper_fp8
from gluon.kernels.flash.sequence import Sequence
from gluon.language.nvidia.hopper import tma

EVICT_FIRST = gl.constexpr(gl.CachePolicy(eviction_policy="evict_first"))


@gluon.jit
def accumulator_columns(start, x):
    """Two tiles that add up to the numbers of the columns of x, counted on from `start`.

    The first is one register, and the second the same constants in every thread. A mask that compares those with a
    bound takes them as immediates, where the plain numbers would hold a register each.
    """
    columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    return start + (columns & 6), columns & ~6


@gluon.jit
def masked_scores(sequence, products, head, rows, start, T: gl.constexpr):
    """For the block of keys from `start`."""
    first, columns = accumulator_columns(start, products)
    if not T.pulls_back:
        keys, seen = first + columns, sequence.visible(head, rows, columns, first)
    elif T.box == T.keys:
        first -= max(start + T.keys - sequence.keys, 0)
        keys, seen = first + columns, (columns >= start - first) & sequence.visible(head, rows, columns, first)
    else:
        cut = sequence.keys // T.box * T.box
        pulled, earlier = first - (cut + T.box - sequence.keys), columns < cut - start
        keys = gl.where(earlier, first, pulled) + columns
        seen = (columns >= cut - pulled) & sequence.visible(head, rows, columns, pulled)
        seen |= earlier & sequence.visible(head, rows, columns, first)
    return gl.where(seen, sequence.scores(products, head, rows, keys), -math.inf)


@gluon.aggregate
class KeyBlock:
    sequence: Sequence
    head: gl.tensor
    column: gl.tensor
    passing: gl.tensor
    tiling: gl.constexpr

    @staticmethod
    @gluon.jit
    def first_of(tile, work):
        return KeyBlock(tile.sequence, tile.kv_head, tile.first_column(), work.grid.passing != 0, work.tiling)

    @gluon.jit
    def at(self, column):
        return KeyBlock(self.sequence, self.head, column, self.passing, self.tiling)

    @gluon.jit
    def corner(self, column, FENCED: gl.constexpr):
        """The coordinates of the box for the keys from `column`. A negative row loads zeros."""
        BOX: gl.constexpr = self.tiling.box
        sequence = self.sequence
        outer, row = (sequence.k_outer, column) if FENCED else sequence.key_at(column)
        if self.tiling.pulls_back:
            row = gl.where(column < sequence.keys, row + min(sequence.keys - column - BOX, 0), -BOX)
        return [outer, self.head, sequence.k_start, row, 0] if FENCED else [outer, self.head, row, 0]

    @gluon.jit
    def load(self, ring, source):
        BOX: gl.constexpr = self.tiling.box
        starts: gl.constexpr = gl.static_range(0, self.tiling.keys, BOX)
        # The pages are all looked up first, so that those loads overlap one another and the wait.
        corners = [self.corner(self.column + start, len(source.shape) == 5) for start in starts]
        slot, ring = ring.acquire()
        slot.commit()
        boxes = [slot.buffer.slice(start, BOX) for start in starts]
        if self.tiling.reads_once and self.passing:
            for corner, box in zip(corners, boxes):
                tma.async_load(source, corner, slot.full, box, cache_policy=EVICT_FIRST)
        else:
            for corner, box in zip(corners, boxes):
                tma.async_load(source, corner, slot.full, box)
        return ring

    @gluon.jit
    def load_values(self, ring, v):
        if self.tiling.p_itemsize == 1:
            return ring.load(v, hopper_fp8.corner(self.sequence, self.head, self.column, self.tiling.keys))
        else:
            return self.load(ring, v)
