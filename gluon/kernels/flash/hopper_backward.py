"""Hopper's backward pass on the host. The kernels are in hopper_gradients.py and hopper_ledger.py."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import empty, workspace
from gluon.kernels.flash.descriptors import dense, describer
from gluon.kernels.flash.divisors import divisor
from gluon.kernels.flash.hopper_gradients import MERGED, Output, backward_kernel, merge_kernel
from gluon.kernels.flash.hopper_key_tiles import ROWS, Sources, Tiling
from gluon.kernels.flash.hopper_ledger import OPENED, PIECE, QUERIES, Grid, Ledger, closing_kernel, opening_kernel
from gluon.kernels.flash.listing import with_listing
from gluon.kernels.flash.padding import count_blocks
from gluon.kernels.flash.problem import Arrays, Gradients, Operand, Problem
from gluon.kernels.flash.rows import rows_of
from gluon.kernels.flash.rules import Rules, settings_of
from gluon.nvidia.hopper import TensorDescriptor

BOX, FLAT = 256, gl.NVMMASharedLayout(0, 32)  # the sums go to TMA in rows of the most elements that it takes
CLOSERS = 12  # programs of `closing_kernel` that share a multiprocessor
MOST_ROUNDS = 8  # of tiles that are split, which bounds their workspace
# Costs in steps, fitted on an H100: to turn to the next tile, to write and add a part's dK and dV, to start the kernel
# that adds them, and for a spare warp to open a record.
TURN, MERGE, MERGING, OPEN = 1, 7, 4, 1.5


def choose_tiling(problem: Problem) -> Tiling:
    """dK and dV take at most 128 registers a thread, and the scores and their gradients what that leaves."""
    size, depth = max(problem.head_size, problem.value_size), gluon.cdiv(problem.head_size, 32) * 32
    is_users = problem.score_mod is not None or problem.mask_mod is not None
    has_spares = not (problem.changes_scores or is_users)
    if size > 128:
        return Tiling(64, 256, 256 if problem.value_size > 128 else 128, depth)
    if size > 64:
        # With 128 keys, the registers hold one change of the scores, and no user's mask beside packed sequences.
        # Packed sequences also need those that the spare warps would take.
        changes = sum(map(bool, (problem.softcap, problem.alibi, problem.score_mod)))
        is_crowded = changes > 1 or (problem.packed and problem.mask_mod is not None)
        return Tiling(64 if is_crowded else 128, 128, 128, depth, has_spares and not problem.packed)
    if is_users:
        return Tiling(128, 64, 64, 64)
    return Tiling(128, 64, 64, 64, has_spares, has_helper=True, held=1 if problem.changes_scores else 2)


def count_steps(problem: Problem) -> tuple[float, float]:
    """About how many steps the longest block of keys takes, and the average one."""
    longest, average = float(problem.queries), problem.q.shape[2] / (problem.batches if problem.packed else 1)
    if problem.right is not None and problem.left is not None:
        longest, average = (min(rows, problem.left + problem.right + 128) for rows in (longest, average))
    elif problem.right is not None or problem.left is not None:
        average *= 1 - min(problem.queries / problem.keys, 1) / 2
    return problem.group * longest / QUERIES.value, problem.group * average / QUERIES.value


def choose_parts(problem: Problem, blocks: int, programs: int) -> int:
    """Into how many parts the queries of each block of keys are split, so that few blocks keep all programs busy."""
    longest, average = count_steps(problem)

    def time(parts: int) -> float:
        rounds = blocks * parts / programs
        if average > 0.75 * longest:
            steps = math.ceil(rounds) * (longest / parts + TURN)
        else:
            steps = max(longest / parts, rounds * (average / parts + TURN) + average / parts / 4)
        return steps + (parts > 1) * (MERGING + rounds * MERGE)

    most = min(MOST_ROUNDS * programs // blocks, int(longest), 16)
    return min(range(1, most + 1), key=time, default=1)


def choose_grid(problem: Problem, tiling: Tiling, programs: int) -> Grid:
    (outer, _, queries, _), (_, heads, keys, _) = problem.q.shape, problem.k.shape
    query_blocks, key_blocks = count_blocks(problem, queries, QUERIES.value), count_blocks(problem, keys, tiling.keys)
    families, records = outer * heads, problem.group * query_blocks
    parts = choose_parts(problem, families * key_blocks, programs)
    tiles = key_blocks * parts
    in_round = min(gluon.cdiv(programs, tiles), families)  # more mixed families than these would not fit L2
    mixed = 1 if problem.right is None else in_round
    # The spare warps open as many families as they can before the first of the mixed ones is dealt.
    # With few rounds of tiles, one that waits for them holds up the end.
    has_time = tiling.has_spares and parts == 1 and families * key_blocks >= 3 * programs
    later = families - in_round if has_time else 0
    time = max(later - (mixed - 1), 0) * key_blocks * (count_steps(problem)[1] + TURN)
    early = families - min(later, int(time / (OPEN * records)))
    split, sharing = parts if parts > 1 else None, divisor(1 if problem.mask_mod else problem.group)
    return Grid(problem.batches, problem.group, sharing, query_blocks, families, split, records, tiles, early, mixed)


class Launch(NamedTuple):
    problem: Problem
    tiling: Tiling
    grid: Grid
    programs: int

    def ledger(self, arrays: Arrays, gradients: Gradients) -> Ledger:
        records, width = self.grid.families * self.grid.records, self.tiling.width
        return Ledger(
            empty(arrays.q, (records, 2, QUERIES.value), "fp32"),
            empty(arrays.q, (records, QUERIES.value * width // BOX, BOX), "fp32"),
            empty(arrays.q, (OPENED.value + 2 * self.grid.families,), "i32"),
            rows_of(arrays.o, self.problem.o, True),
            rows_of(gradients.do, gradients.of_do, True),
            rows_of(gradients.dq, gradients.operands[0], True, width),
            arrays.lse,
            gradients.dlse,
        )

    def sources(self, arrays: Arrays, gradients: Gradients, statistics: Any) -> Sources:
        problem, tiling = self.problem, self.tiling
        inputs = (
            (arrays.q, problem.q, QUERIES.value, tiling.width),
            (arrays.k, problem.k, tiling.keys, tiling.width),
            (arrays.v, problem.v, tiling.keys, tiling.value_width),
            (gradients.do, gradients.of_do, QUERIES.value, tiling.value_width),
        )
        q, k, v, do = (
            describer(of, problem.dtype, rows, columns, problem.packed)(x) for x, of, rows, columns in inputs
        )
        return Sources(q, k, v, do, describer(dense(*statistics.shape), "fp32", 2, QUERIES.value)(statistics))

    def output(self, array: Any, operand: Operand, width: int) -> Output:
        if self.grid.parts:
            of_parts = dense(operand.shape[0] * self.grid.parts, *operand.shape[1:])
            return Output(None, rows_of(workspace(array, of_parts.shape), of_parts, True, width))
        rows = rows_of(array, operand, True, width) if self.problem.packed else None
        return Output(describer(operand, self.problem.dtype, ROWS.value, width)(array), rows)

    def __call__(self, arrays: Arrays, gradients: Gradients) -> Any:
        problem, tiling, grid, programs = self
        rules, ledger = Rules(settings_of(problem), arrays.extras), self.ledger(arrays, gradients)
        results = [*zip((gradients.dk, gradients.dv), gradients.operands[1:], (tiling.width, tiling.value_width))]
        outputs = tuple(self.output(*result) for result in results)
        listed = with_listing(rules, problem, arrays.q, QUERIES.value, tiling.keys, by_keys=True)
        sums = TensorDescriptor(
            ledger.sums, *dense(*ledger.sums.shape), (1, QUERIES.value * PIECE.value // BOX, BOX), FLAT
        )
        args = self.sources(arrays, gradients, ledger.statistics), sums, outputs, ledger, listed, grid, tiling
        tiles, records = (grid.families * count for count in (grid.tiles, grid.records))

        replays.launch(opening_kernel, (grid.early * grid.records,), ledger, rules, grid, num_warps=1)
        warps = 8 if tiling.is_wide else 4
        compiled = replays.launch(backward_kernel, (min(programs, tiles),), *args, num_warps=warps, launch_pdl=True)
        replays.launch(
            closing_kernel, (min(CLOSERS * programs, records),), ledger, rules, grid, num_warps=1, launch_pdl=True
        )
        if grid.parts:
            pairs = tuple(
                (output.rows, rows_of(x, of, True, width)) for output, (x, of, width) in zip(outputs, results)
            )
            _, heads, keys, _ = problem.k.shape
            replays.launch(
                merge_kernel, (grid.families * gluon.cdiv(keys, MERGED.value),), pairs, grid.parts, heads, keys
            )
        return compiled


def backward(problem: Problem, device: Any) -> Callable | None:
    if not problem.aligned or problem.deterministic:
        return None
    tiling, programs = choose_tiling(problem), device.multiprocessors
    grid = choose_grid(problem, tiling, programs)
    # Storing the parts takes the spare warps' registers.
    return Launch(problem, replace(tiling, has_spares=False) if grid.parts else tiling, grid, programs)
