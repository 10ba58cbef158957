"""The online softmax. Scores are [queries, keys] in any layout, and the weight of a score x is `exp2(x * factor)`."""

from __future__ import annotations

import math

import gluon
import gluon.language as gl

FLOOR = gl.constexpr(-1e30)  # keeps the maximum finite while the mask hides a whole row
LN_2 = gl.constexpr(math.log(2))


@gluon.jit
def weigh(scores, peak, factor, lift: gl.constexpr, exact: gl.constexpr):
    if exact:
        exponents = (scores - peak[:, None]) * factor
        return gl.exp2(exponents + lift if lift else exponents)
    else:
        return gl.exp2(gl.fma(scores, factor, (lift - peak * factor)[:, None]))


@gluon.aggregate
class Softmax:
    """The running maximum and sum of each row. The maximum gets the weight `2 ** lift`.

    An exponent is one FMA, whose error grows with the maximum. Scores that may be huge, like the -1e9 with which a
    user's function hides a key, would overflow. `exact` subtracts the maximum first, for one more instruction.
    """

    peak: gl.tensor
    total: gl.tensor
    lift: gl.constexpr = 0
    exact: gl.constexpr = False

    @staticmethod
    @gluon.jit
    def empty(M: gl.constexpr, layout: gl.constexpr = None, exact: gl.constexpr = False):
        return Softmax(gl.full([M], FLOOR, gl.float32, layout), gl.zeros([M], gl.float32, layout), 0, exact)

    @gluon.jit
    def add(self, scores, factor):
        """Also gives the factor by which the new maximum shrinks all earlier weights."""
        peak = gl.maximum(self.peak, gl.max(scores, 1))
        decay = gl.exp2((self.peak - peak) * factor)
        weights = weigh(scores, peak, factor, self.lift, self.exact)
        return Softmax(peak, self.total * decay + gl.sum(weights, 1), self.lift, self.exact), weights, decay

    @gluon.jit
    def finish(self, factor, sink=None):
        """What each row of the output is multiplied by, and its natural LSE: 0 and -inf if it saw nothing."""
        peak, total, share = self.peak * factor - self.lift, self.total, 1.0
        if sink is not None:
            higher = gl.maximum(peak, sink)
            share = gl.exp2(gl.minimum(peak - higher, 0))  # a fused `peak` is not rounded, and FLOOR makes that count
            peak, total = higher, total * share + gl.exp2(sink - higher)
        return gl.where(total == 0, 0, share / total), (peak + gl.log2(total)) * LN_2


@gluon.jit
def exponent_of(lse):
    """The backward pass finds its weights as `exp2(scores * factor - exponent)`. A row that saw nothing gets zeros."""
    return gl.where(lse == -math.inf, math.inf, lse * (1 / LN_2))
