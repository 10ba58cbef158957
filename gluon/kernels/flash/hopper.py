"""Hopper's forward pass on the host: the grid, the descriptors and the launch."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import gluon
from gluon.kernels import replays
from gluon.kernels.flash import hopper_fp8, splits
from gluon.kernels.flash.descriptors import dense, describer
from gluon.kernels.flash.divisors import divisor
from gluon.kernels.flash.hopper_forward import Outputs, forward_kernel
from gluon.kernels.flash.hopper_tiles import Deck, Grid, Route, new_counter, plan_route
from gluon.kernels.flash.hopper_tiling import Tiling, choose, count_tiles, rounded
from gluon.kernels.flash.listing import with_listing
from gluon.kernels.flash.problem import Arrays, Problem
from gluon.kernels.flash.rows import rows_of
from gluon.kernels.flash.rules import Rules, settings_of

SMALLEST_BOX = 16  # rows; with fewer, one warp cannot start copies as fast as they are used
L2_SHARE = 24 << 20  # bytes of keys and values that may be in use at once
MOST_PASSING = 160 << 20  # bytes


def passes_through(problem: Problem, itemsize: int) -> bool:
    """Whether keys that are read once should be the first to leave L2.

    That spares its other contents, and the wait while dirty ones are written back. But a long stream then runs 3%
    slower, and a line that two heads share is read twice.
    """
    sizes = problem.head_size * itemsize, problem.value_size * itemsize
    total = problem.batches * problem.k.shape[1] * problem.keys * sum(sizes)
    return total <= MOST_PASSING and not any(size % 128 for size in sizes)


@lru_cache
def largest_factor(number: int, bound: int) -> int:
    return max(factor for factor in range(1, bound + 1) if number % factor == 0)


def choose_grid(problem: Problem, tiling: Tiling, parts: int, programs: int) -> tuple[Grid, int]:
    """Also gives the programs to launch."""
    heads, tiles = problem.heads // tiling.group, count_tiles(problem, tiling) * parts
    sharing, per_head = problem.group // tiling.group, gluon.cdiv(problem.queries * tiling.group, tiling.rows)
    order: Deck | Route
    if problem.packed or problem.cached or problem.mask_mod is not None:  # the host cannot know what each tile costs
        fitting = L2_SHARE // (rounded(problem.keys, 512) * (problem.head_size + problem.value_size) * tiling.itemsize)
        order = Deck(divisor(largest_factor(heads, min(max(fitting, 1) * sharing, heads))), int(tiles > programs))
    else:
        is_uneven = (problem.left, problem.right) != (None, None) and per_head > 1
        order = plan_route(problem.batches * heads, per_head, parts, programs, is_uneven)
    counts = divisor(heads), divisor(sharing), divisor(parts) if parts > 1 else None
    return Grid(problem.batches, *counts, order, int(passes_through(problem, tiling.itemsize))), min(tiles, programs)


def takes(problem: Problem) -> bool:
    return problem.aligned and not (problem.paged and (problem.padded or problem.k.shape[2] % SMALLEST_BOX))


def forward(problem: Problem, device: Any) -> Callable | None:
    if not takes(problem):
        return None
    tiling, parts = choose(problem, device.multiprocessors)
    grid, programs = choose_grid(problem, tiling, parts, device.multiprocessors)
    settings, inputs, outputs = settings_of(problem), inputs_for(problem, tiling), outputs_for(problem, tiling, parts)

    def launch(arrays: Arrays) -> Any:
        rules = with_listing(Rules(settings, arrays.extras), problem, arrays.q, tiling.rows, tiling.keys)
        counter = new_counter(arrays.q, grid.order) if isinstance(grid.order, Deck) else None
        results = splits.partials(problem, arrays, parts) if parts > 1 else (arrays.o, arrays.lse)
        arguments = *inputs(arrays, rules), outputs(*results), rules, grid, counter, tiling
        compiled = replays.launch(forward_kernel, (programs,), *arguments, launch_pdl=True)
        if parts > 1:
            splits.merge(problem, arrays, rules, *results, overlaps=True)
        return compiled

    return launch


def inputs_for(problem: Problem, tiling: Tiling) -> Callable:
    """The function that gives the kernel's q, k and v."""
    dtype, fenced = problem.dtype, tiling.pulls_back and not problem.paged
    if tiling.group == 1:
        q = describer(problem.q, dtype, 64, tiling.width)
    else:
        q = partial(rows_of, operand=problem.q, aligned=True, width=tiling.width)
    k = describer(problem.k, dtype, tiling.box, tiling.width, fenced)
    if tiling.p_itemsize == 2:
        v = describer(problem.v, dtype, tiling.box, tiling.value_width, fenced)
        return lambda arrays, rules: (q(arrays.q), k(arrays.k), v(arrays.v))
    transposed = hopper_fp8.transposer(problem, tiling.value_width, tiling.keys)
    return lambda arrays, rules: (q(arrays.q), k(arrays.k), transposed(arrays.v, rules))


def outputs_for(problem: Problem, tiling: Tiling, parts: int) -> Callable:
    """The function that gives the kernel's `Outputs`."""
    operand = problem.o
    if parts > 1:
        outer, heads, rows, size = operand.shape
        operand = dense(outer, heads, rows * parts, size)
    rows = partial(rows_of, operand=operand, aligned=True, width=tiling.columns)
    if not tiling.piece:
        return lambda o, lse: Outputs(None, rows(o), lse)
    blocks = describer(operand, problem.out_dtype, 64, tiling.piece)
    return lambda o, lse: Outputs(blocks(o), rows(o) if problem.packed else None, lse)
