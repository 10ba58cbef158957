"""Hopper's backward pass on the host. The kernels are in hopper_gradients.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gluon.kernels import replays
from gluon.kernels.arrays import empty
from gluon.kernels.flash.descriptors import dense, describer
from gluon.kernels.flash.hopper_gradients import CHUNK, Grid, Output, backward_kernel, finish_kernel, prepare_kernel
from gluon.kernels.flash.listing import with_listing
from gluon.kernels.flash.padding import count_blocks
from gluon.kernels.flash.problem import Arrays, Gradients, Operand, Problem
from gluon.kernels.flash.rows import rows_of
from gluon.kernels.flash.rules import Rules, settings_of


class Tiling(NamedTuple):
    queries: int  # of a step
    keys: int  # of a program
    width: int  # the head size, padded
    value_width: int


def choose_tiling(problem: Problem) -> Tiling:
    """dK and dV take at most 128 registers a thread, and the scores and their gradients what that leaves."""
    size = max(problem.head_size, problem.value_size)
    if size > 128:
        return Tiling(64, 64, 256, 256 if problem.value_size > 128 else 128)
    if size > 64:
        # With 128 keys, the registers hold one change of the scores, and no user's mask beside packed sequences.
        changes = sum(map(bool, (problem.softcap, problem.alibi, problem.score_mod)))
        is_crowded = changes > 1 or (problem.packed and problem.mask_mod is not None)
        return Tiling(64, 64 if is_crowded else 128, 128, 128)
    return Tiling(128 if problem.is_plain else 64, 128, 64, 64)


def backward(problem: Problem, device: Any) -> Callable | None:
    if not problem.aligned or problem.deterministic:
        return None
    (m, n, width, value_width), settings, dtype = choose_tiling(problem), settings_of(problem), problem.dtype
    (outer, heads, queries, _), (_, kv_heads, keys, _) = problem.q.shape, problem.k.shape
    grid = Grid(problem.batches, problem.group, count_blocks(problem, queries, m), count_blocks(problem, keys, n))
    padded = grid.query_blocks * m
    of_statistics, of_sums = dense(outer, heads, 2, padded), dense(outer, heads, padded, width)
    inputs = (problem.q, m, width), (problem.k, n, width), (problem.v, n, value_width)
    describers = [describer(operand, dtype, *block, problem.packed) for operand, *block in inputs]
    chunks = (outer * heads * padded // CHUNK.value,)

    def output(array: Any, operand: Operand, width: int) -> Output:
        rows = rows_of(array, operand, True, width) if problem.packed else None
        return Output(describer(operand, dtype, n, width)(array), rows)

    def launch(arrays: Arrays, gradients: Gradients) -> Any:
        rules, (of_dq, of_dk, of_dv) = Rules(settings, arrays.extras), gradients.operands
        statistics, sums = empty(arrays.q, of_statistics.shape, "fp32"), empty(arrays.q, of_sums.shape, "fp32")
        o, do = rows_of(arrays.o, problem.o, True), rows_of(gradients.do, gradients.of_do, True)
        replays.launch(
            prepare_kernel, chunks, o, do, arrays.lse, gradients.dlse, statistics, sums, rules, grid, m, width
        )
        compiled = replays.launch(
            backward_kernel,
            (outer * kv_heads * grid.key_blocks,),
            *(describe(x) for describe, x in zip(describers, arrays)),
            describer(gradients.of_do, dtype, m, value_width, problem.packed)(gradients.do),
            describer(of_statistics, "fp32", 2, m)(statistics),
            describer(of_sums, "fp32", m, width)(sums) if n == 128 else rows_of(sums, of_sums, True),
            (output(gradients.dk, of_dk, width), output(gradients.dv, of_dv, value_width)),
            with_listing(rules, problem, arrays.q, m, n, by_keys=True),
            grid,
            num_warps=8,
        )
        replays.launch(finish_kernel, chunks, sums, rows_of(gradients.dq, of_dq, True, width), rules, grid, m)
        return compiled

    return launch
