"""The backward pass for every target. It recomputes the weights from the LSE.

One kernel sums the gradient of each query over its keys, and another those of each key and value over their queries.
Neither needs atomics, so the results are the same on every run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import empty
from gluon.kernels.flash.listing import with_listing
from gluon.kernels.flash.portable_tiles import launch_options, tiles_for, widest
from gluon.kernels.flash.problem import Arrays, Gradients, Problem
from gluon.kernels.flash.rows import load_rows, rows_of, store_rows
from gluon.kernels.flash.rules import Rules, settings_of
from gluon.kernels.flash.sequence import Sequence
from gluon.kernels.flash.softmax import exponent_of


@gluon.jit
def differentiate(sequence, products, d_weights, exponents, deltas, where, is_masked):
    """The weights of a block, and the gradient of its scaled products. The block may be either way round."""
    scores, slopes = sequence.scores_and_slopes(products, *where)
    # With a huge score, such as a user's -1e9, rounding could make the exponent large and positive.
    weights = gl.exp2(gl.minimum(scores * sequence.factor - exponents, 0, gl.PropagateNan.ALL))
    d_products = weights * (d_weights - deltas) * slopes
    if is_masked:
        seen = sequence.visible(*where) & (where[1] < sequence.queries)
        weights, d_products = gl.where(seen, weights, 0), gl.where(seen, d_products, 0)
    return weights, d_products


@gluon.jit(choose_layouts=True, do_not_specialize=["inputs", "o", "dq", "rules"])
def queries_kernel(inputs, o, lse, dlse, delta, dq, rules, GROUP: gl.constexpr, M: gl.constexpr, N: gl.constexpr):
    """Also leaves in `delta` each row's mean of the weights' gradients, which the other kernel needs too."""
    q, k, v, do = inputs
    number, tiles, heads = gl.program_id(0), gl.cdiv(rules.settings.queries, M), rules.settings.heads
    row, head = (tiles - 1 - number % tiles) * M, number // tiles % heads
    sequence = Sequence.find(rules, number // tiles // heads, head // GROUP)
    rows = row + gl.arange(0, M)
    valid, statistics = rows < sequence.queries, sequence.statistic_at(head, rows)
    at = sequence.q_outer, head, sequence.q_start + rows, valid
    queries, d_out = load_rows(q, *at), load_rows(do, *at)
    deltas = gl.sum(d_out.to(gl.float32) * load_rows(o, *at).to(gl.float32), 1)
    if dlse is not None:
        deltas -= gl.load(dlse + statistics, valid, 0.0)
    gl.store(delta + statistics, deltas, valid)
    exponents, deltas = exponent_of(gl.load(lse + statistics, valid, -math.inf))[:, None], deltas[:, None]

    blocks, d_queries = sequence.key_blocks(head, row, M, N), gl.zeros([M, q.form.width], gl.float32)
    for i in range(blocks.count):
        columns = blocks.at(i) * N + gl.arange(0, N)
        outer, key_rows = sequence.key_at(columns)
        keys, values = [load_rows(x, outer, head // GROUP, key_rows, columns < sequence.keys) for x in (k, v)]
        products, d_weights = gl.dot(queries, gl.trans(keys)), gl.dot(d_out, gl.trans(values))
        where = head, rows[:, None], columns[None, :]
        _, d_products = differentiate(sequence, products, d_weights, exponents, deltas, where, i < blocks.masked)
        d_queries = gl.dot(d_products.to(keys.dtype), keys, d_queries)
    store_rows(dq, *at, d_queries * sequence.true_scale())


@gluon.jit(choose_layouts=True, do_not_specialize=["inputs", "dk", "dv", "rules"])
def keys_kernel(inputs, lse, delta, dk, dv, rules, GROUP: gl.constexpr, M: gl.constexpr, N: gl.constexpr):
    """Its blocks are [keys, queries], so that the weights go into the next products without a transposition.

    If `dk` or `dv` is None, the compiler drops the work for it.
    """
    q, k, v, do = inputs
    number, tiles, kv_heads = gl.program_id(0), gl.cdiv(rules.settings.keys, N), rules.settings.heads // GROUP
    column, kv_head = number % tiles * N, number // tiles % kv_heads
    sequence = Sequence.find(rules, number // tiles // kv_heads, kv_head)
    columns = column + gl.arange(0, N)
    at = sequence.k_outer, kv_head, sequence.k_start + columns, columns < sequence.keys
    keys, values = load_rows(k, *at), load_rows(v, *at)

    d_keys, d_values = gl.zeros([N, k.form.width], gl.float32), gl.zeros([N, v.form.width], gl.float32)
    for head in range(kv_head * GROUP, (kv_head + 1) * GROUP):
        blocks = sequence.query_blocks(head, column, M, N)
        for i in range(blocks.count):
            rows = blocks.at(i) * M + gl.arange(0, M)
            valid, statistics = rows < sequence.queries, sequence.statistic_at(head, rows)
            queries, d_out = [load_rows(x, sequence.q_outer, head, sequence.q_start + rows, valid) for x in (q, do)]
            exponents = exponent_of(gl.load(lse + statistics, valid, -math.inf))[None, :]
            deltas = gl.load(delta + statistics, valid, 0.0)[None, :]
            products, d_weights = gl.dot(keys, gl.trans(queries)), gl.dot(values, gl.trans(d_out))
            where, is_masked = (head, rows[None, :], columns[:, None]), i < blocks.masked
            weights, d_products = differentiate(sequence, products, d_weights, exponents, deltas, where, is_masked)
            d_values = gl.dot(weights.to(d_out.dtype), d_out, d_values)
            d_keys = gl.dot(d_products.to(queries.dtype), queries, d_keys)
    if dk is not None:
        store_rows(dk, *at, d_keys * sequence.true_scale())
    if dv is not None:
        store_rows(dv, *at, d_values)


def backward(problem: Problem, device: Any) -> Callable[[Arrays, Gradients], Any]:
    owned, step, warps = tiles_for(problem, device.target).backward
    settings, group, options = settings_of(problem), problem.group, launch_options(warps, device.target)
    together = widest(problem) <= 64  # for wider heads, the registers do not hold both dk and dv
    heads = problem.batches * problem.heads
    by_queries = partial(replays.launch, queries_kernel, (heads * gluon.cdiv(problem.queries, owned),))
    by_keys = partial(replays.launch, keys_kernel, (heads // group * gluon.cdiv(problem.keys, owned),))

    def launch(arrays: Arrays, gradients: Gradients) -> Any:
        every = *arrays[:4], gradients.do, gradients.dq, gradients.dk, gradients.dv
        operands = problem.q, problem.k, problem.v, problem.o, gradients.of_do, *gradients.operands
        q, k, v, o, do, dq, dk, dv = (rows_of(*pair, problem.aligned) for pair in zip(every, operands))
        inputs, lse, delta = (q, k, v, do), arrays.lse, empty(arrays.q, problem.q.shape[:3], "fp32")
        rules = Rules(settings, arrays.extras)
        listed = with_listing(rules, problem, arrays.q, owned, step)
        by_queries(inputs, o, lse, gradients.dlse, delta, dq, listed, group, owned, step, **options)
        listed = with_listing(rules, problem, arrays.q, step, owned, by_keys=True)
        for outputs in [(dk, dv)] if together else [(dk, None), (None, dv)]:
            by_keys(inputs, lse, delta, *outputs, listed, group, step, owned, **options)

    return launch
