"""Small kernels around the main ones, for every family: the padding of packed arrays, and the gradient of the sinks."""

from __future__ import annotations

import math
from typing import Any

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import describe, empty
from gluon.kernels.flash.problem import Arrays, Gradients, Operand, Problem
from gluon.kernels.flash.rows import load_rows, rows_of, store_rows
from gluon.kernels.flash.sequence import LOG2_E, within

ROWS, SHARES = gl.constexpr(32), gl.constexpr(64)


@gluon.jit(choose_layouts=True, do_not_specialize=["x", "lse", "starts", "batches", "tokens"])
def padding_kernel(x, lse, starts, batches, tokens):
    head = gl.program_id(0)
    first = within(gl.load(starts), 0, tokens)
    for start, end in (0, first), (within(gl.load(starts + batches), first, tokens), tokens):
        for row in range(start, end, ROWS):
            rows = row + gl.arange(0, ROWS)
            store_rows(x, 0, head, rows, rows < end, gl.zeros([ROWS, x.form.width], gl.float32))
            if lse is not None:
                gl.store(lse + head.to(gl.int64) * tokens + rows, -math.inf, rows < end)


def clear_padding(array: Any, operand: Operand, starts: Any, lse: Any = None) -> None:
    """Tokens that belong to no sequence get zeros, so that no garbage reaches the next layer or its gradients."""
    _, heads, tokens, _ = operand.shape
    replays.launch(padding_kernel, (heads,), rows_of(array, operand, True), lse, starts, starts.shape[0] - 1, tokens)


@gluon.jit(choose_layouts=True, do_not_specialize=["o", "do", "lse", "dlse", "sinks", "outer", "length"])
def sink_shares_kernel(o, do, lse, dlse, sinks, shares, outer, length):
    """A sink is a key whose value is zero, so its gradient is the sum of `-weight * delta` over the head's rows."""
    head, tiles = gl.program_id(0), gl.cdiv(length, ROWS)
    sink, total = gl.load(sinks + head).to(gl.float32) * LOG2_E, gl.zeros([ROWS], gl.float32)
    for tile in range(gl.program_id(1), outer * tiles, SHARES):
        batch, rows = tile // tiles, tile % tiles * ROWS + gl.arange(0, ROWS)
        at, statistics = (
            (batch, head, rows, rows < length),
            (batch.to(gl.int64) * gl.num_programs(0) + head) * length + rows,
        )
        deltas = gl.sum(load_rows(o, *at).to(gl.float32) * load_rows(do, *at).to(gl.float32), 1)
        if dlse is not None:
            deltas -= gl.load(dlse + statistics, rows < length, 0.0)
        logs = gl.load(lse + statistics, rows < length, -math.inf)
        total -= gl.where(logs == -math.inf, 0, gl.exp2(sink - logs * LOG2_E) * deltas)
    gl.store(shares + head * SHARES + gl.program_id(1), gl.sum(total))


@gluon.jit(choose_layouts=True)
def sink_total_kernel(shares, dsinks):
    head = gl.program_id(0)
    gl.store(dsinks + head, gl.sum(gl.load(shares + head * SHARES + gl.arange(0, SHARES))))


def sink_gradient(problem: Problem, arrays: Arrays, gradients: Gradients) -> Any:
    """It is summed in two steps and without atomics, so that it is the same on every run."""
    (outer, heads, length, _), sinks = problem.o.shape, arrays.extras.sinks
    o, do = rows_of(arrays.o, problem.o, True), rows_of(gradients.do, gradients.of_do, True)
    shares, dsinks = empty(sinks, (heads, SHARES.value), "fp32"), empty(sinks, (heads,), describe(sinks).dtype)
    replays.launch(
        sink_shares_kernel, (heads, SHARES.value), o, do, arrays.lse, gradients.dlse, sinks, shares, outer, length
    )
    replays.launch(sink_total_kernel, (heads,), shares, dsinks, num_warps=1)
    return dsinks
