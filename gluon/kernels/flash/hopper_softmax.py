"""The online softmax of Hopper's forward pass, on the registers of an accumulator.

Each thread sums its own weights, and the four threads of a row meet only at the end.

A third of the instructions of a block find the maximum and rescale the output, and in a long row that seldom matters.
So an `attempt` keeps the old peak, and only looks whether a weight stands out. One that does needs a `revision`, for
one of two reasons. It may overflow P. Or it may carry so much of the output that its rounding shows, which is no
concern in the usual softmax, where the largest weight is exactly 1. Revisions cost more than attempts save, so
only rows whose weights are flat are worth it.
"""

from __future__ import annotations

import gluon
import gluon.language as gl
from gluon.kernels.flash import hopper_fp8
from gluon.kernels.flash.softmax import FLOOR, Softmax, weigh

ROWS = gl.constexpr(64)  # of one warpgroup
# A number for each thread and each of its two rows.
THREADS = gl.DistributedLinearLayout(
    [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
)
VOTE = gl.constexpr(
    "{ .reg .pred p; setp.gt.f32 p, $1, $3; setp.gt.or.f32 p, $2, $4, p; vote.sync.any.pred p, p, -1; "
    "selp.b32 $0, 1, 0, p; }"
)
KEEP_ORDER = gl.constexpr("pmevent 0;")  # the assembler moves nothing across it


@gluon.constexpr_function
def mma_layout(columns, itemsize):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 // itemsize])


@gluon.constexpr_function
def operand_layout(columns, itemsize):
    return gl.DotOperandLayout(0, mma_layout(columns, itemsize), 4 // itemsize)


@gluon.jit
def for_rows(values, x):
    """A value for each row, laid out to broadcast over x."""
    return gl.convert_layout(values, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def thread_sums(weights):
    by_thread = weights.reshape([ROWS, weights.shape[1] // 8, 4, 2])
    return gl.convert_layout(gl.sum(gl.sum(by_thread, 3), 1), THREADS, assert_trivial=True)


@gluon.jit
def warp_exceeds(x, bounds):
    """Whether a row of this warp is above its bound. Warps may differ, so code that depends on it has no barrier."""
    return gl.inline_asm(VOTE, ("=r", "f", "f"), [x, bounds], gl.int32) != 0


@gluon.aggregate
class ThreadSoftmax:
    """As `Softmax`, but `peak` is only the score with the weight `2 ** lift`, and others may lie above it."""

    peak: gl.tensor
    totals: gl.tensor
    dtype: gl.constexpr  # of P
    exact: gl.constexpr
    tiling: gl.constexpr

    @staticmethod
    @gluon.jit
    def start(scores, factor, dtype: gl.constexpr, exact: gl.constexpr, T: gl.constexpr):
        """The softmax of a first block, and its weights."""
        peak = gl.maximum(gl.max(scores, 1), FLOOR)
        weights = weigh(scores, peak, factor, T.lift, exact)
        return ThreadSoftmax(peak, thread_sums(weights), dtype, exact, T), weights

    @gluon.jit
    def moved(self, peak, totals):
        return ThreadSoftmax(peak, totals, self.dtype, self.exact, self.tiling)

    @gluon.jit
    def weigh(self, scores, peak, factor):
        peak = gl.convert_layout(peak, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)
        return weigh(scores, peak, factor, self.tiling.lift, self.exact)

    @gluon.jit
    def row_totals(self):
        return gl.convert_layout(gl.sum(self.totals, 1), self.peak.type.layout, assert_trivial=True)

    @gluon.jit
    def as_p(self, weights):
        """An accumulator's registers are already those of the next product's A, so this moves nothing."""
        T: gl.constexpr = self.tiling
        p = hopper_fp8.as_weights(weights) if T.p_itemsize == 1 else weights.to(self.dtype)
        return gl.convert_layout(p, operand_layout(T.columns, T.p_itemsize), assert_trivial=True)

    @gluon.jit
    def add(self, scores, factor):
        """Also gives the weights, and the factor for the output so far."""
        peak = gl.maximum(self.peak, gl.max(scores, 1))
        decay, weights = gl.exp2((self.peak - peak) * factor), self.weigh(scores, peak, factor)
        totals = self.totals * for_rows(decay, self.totals) + thread_sums(weights)
        return self.moved(peak, totals), weights, decay

    @gluon.jit
    def is_flat(self, buffer, seen):
        """Whether the mean of `seen` weights is over 1/16 of the largest, as for normal scores with a deviation under
        about 1.25. All warps must agree, so each reads the totals of all rows."""
        buffer.store(self.row_totals())
        totals = buffer.load(gl.BlockedLayout([2], [32], [4], [0]))
        mean, least = gl.sum(totals) * (1 / ROWS), seen * (2**self.tiling.lift / 16)
        return warp_exceeds(gl.full_like(totals, mean), gl.full_like(totals, least))  # a vote keeps counters uniform

    @gluon.jit
    def limit(self, least, seen, keys):
        """From where a weight stands out, in rows of `keys` of which `seen` are behind.

        The random errors of all weights add up as about `sqrt(keys)` mean weights. The check sees sums of four.
        """
        share = gl.minimum(gl.fdiv(4 + 1.2 * gl.sqrt(keys.to(gl.float32)), seen.to(gl.float32)), 0.5)
        return gl.minimum(gl.maximum(least, self.row_totals() * share), self.tiling.largest_weight)

    @gluon.jit
    def attempt(self, scores, factor, limit):
        """The softmax with this block, its P, and whether they need a revision.

        The scores stay alive, so it goes 16 keys at a time, or the assembler would hold all their weights too.
        Where registers are few, it must also be kept from starting on the next half.
        """
        parts, sums, totals = [], [], self.totals
        for start in gl.static_range(0, scores.shape[1], 16):
            if self.tiling.is_crowded and start in (0, scores.shape[1] // 32 * 16):
                gl.inline_asm(KEEP_ORDER, ("f",), [totals])
            weights = self.weigh(scores.slice(start, 16, dim=1), self.peak, factor)
            parts, sums = [*parts, weights.to(self.dtype)], [*sums, thread_sums(weights)]
            totals += sums[-1]
        # The sums are not negative, so they compare as integers do, which have a maximum of three operands.
        largest = gl.max(gl.cat([x.reshape([1, ROWS, 4]) for x in sums]).to(gl.int32, bitcast=True), 0)
        stands_out = warp_exceeds(largest.to(gl.float32, bitcast=True), limit)
        return self.moved(self.peak, totals), self.as_p(gl.cat(parts, dim=1)), stands_out

    @gluon.jit
    def revision(self, attempted, p, scores, factor, limit):
        """The softmax and P in place of those `attempted`, the factor for the output so far, and the next limit.

        Unless P has overflowed, it stays. The peak then moves just so far that the largest weight needs no rounding.
        """
        top = self.weigh(gl.max(scores, 1)[:, None], self.peak, factor).reshape([ROWS])
        top = gl.convert_layout(top, self.peak.type.layout, assert_trivial=True)
        if warp_exceeds(top, gl.full_like(top, self.tiling.largest_weight)):
            revised, weights, decay = self.add(scores, factor)
            p, top = self.as_p(weights), gl.full_like(top, 2**self.tiling.lift)
        else:
            decay = gl.where(2 * top > limit, gl.fdiv(top.to(self.dtype).to(gl.float32), top), 1.0)
            peak = self.peak - gl.fdiv(gl.log2(decay), factor)
            revised = self.moved(peak, attempted.totals * for_rows(decay, attempted.totals))
        return revised, p, decay, gl.maximum(limit * decay, top)

    @gluon.jit
    def finish(self, factor, sink):
        return Softmax(self.peak, self.row_totals(), self.tiling.lift).finish(factor, sink)
