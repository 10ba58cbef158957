"""The online softmax of Hopper's forward pass, on the registers of an accumulator.

Each thread sums its own weights, and the four threads of a row meet only at the end.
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


@gluon.aggregate
class ThreadSoftmax:
    """As `Softmax`, but with a sum for each thread of a row."""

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
        decay, weights = gl.exp2((self.peak - peak) * factor), weigh(scores, peak, factor, self.tiling.lift, self.exact)
        totals = self.totals * for_rows(decay, self.totals) + thread_sums(weights)
        return ThreadSoftmax(peak, totals, self.dtype, self.exact, self.tiling), weights, decay

    @gluon.jit
    def finish(self, factor, sink):
        return Softmax(self.peak, self.row_totals(), self.tiling.lift).finish(factor, sink)
