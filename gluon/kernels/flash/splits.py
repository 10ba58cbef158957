"""Split keys: with too few queries to fill the GPU, several programs share a sequence and their results are merged."""

from __future__ import annotations

import math
from typing import Any

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import WORKSPACE_LIMIT, workspace
from gluon.kernels.flash.problem import Arrays, Problem
from gluon.kernels.flash.rows import row_pointers, rows_of
from gluon.kernels.flash.rules import Rules
from gluon.kernels.flash.sequence import Sequence
from gluon.kernels.flash.softmax import FLOOR
from gluon.language.nvidia import hopper

MOST_PARTS = 128
AT_ONCE = gl.constexpr(16)


def choose_parts(problem: Problem, wanted: int) -> int:
    """The caller's number of parts or else `wanted`, as far as the workspace allows."""
    fitting = WORKSPACE_LIMIT // (4 * math.prod(problem.o.shape))
    return max(min(problem.splits or wanted, fitting, MOST_PARTS), 1)


def partials(problem: Problem, arrays: Arrays, parts: int) -> tuple[Any, Any]:
    """Float32 [rows, parts, value size] for the normalized outputs, and [rows, parts] for their LSEs.

    Rows are as `Sequence.statistic_at` counts them. A part without keys writes zeros and -inf.
    """
    rows = math.prod(problem.q.shape[:3])
    return workspace(arrays.q, (rows, parts, problem.value_size)), workspace(arrays.q, (rows, parts))


@gluon.jit(choose_layouts=True, do_not_specialize=["o", "rules", "parts"])
def merge_kernel(sums, lses, o, lse, rules, parts, OVERLAPS: gl.constexpr):
    heads, queries, number = rules.settings.heads, rules.settings.queries, gl.program_id(0)
    head, row = number % heads, number // heads % queries
    sequence = Sequence.find(rules, number // heads // queries, 0)
    if row >= sequence.queries:
        return
    at, columns = sequence.statistic_at(head, row), gl.arange(0, o.form.width)
    if OVERLAPS:
        hopper.grid_dependency_wait()
        hopper.launch_dependents()
    peak, total, out = FLOOR, 0.0, gl.zeros([o.form.width], gl.float32)
    for first in range(0, parts, AT_ONCE):  # no load waits for another, as their latency is most of the time
        part = (first + gl.arange(0, AT_ONCE))[:, None]
        logs = gl.load(lses + at * parts + part, part < parts, -math.inf)
        inside = (part < parts) & (columns < o.form.size)
        values = gl.load(sums + (at * parts + part) * o.form.size + columns, inside, 0.0)
        higher = gl.maximum(peak, gl.max(logs))
        weights, decay = gl.exp(logs - higher), gl.exp(peak - higher)
        peak, total, out = higher, total * decay + gl.sum(weights), out * decay + gl.sum(weights * values, 0)
    result = out * gl.where(total == 0, 0, 1 / total)
    gl.store(row_pointers(o, sequence.q_outer, head, sequence.q_start + row) + columns, result, columns < o.form.size)
    if lse is not None:
        gl.store(lse + at, peak + gl.log(total))


def merge(problem: Problem, arrays: Arrays, rules: Rules, sums: Any, lses: Any, overlaps: bool = False) -> None:
    """Writes o and the LSE from the `partials`. If it `overlaps`, it starts during the kernel that writes them."""
    grid = (problem.batches * problem.queries * problem.heads,)
    arguments = sums, lses, rows_of(arrays.o, problem.o, True), arrays.lse, rules, lses.shape[1], overlaps
    replays.launch(merge_kernel, grid, *arguments, num_warps=1, launch_pdl=overlaps)
