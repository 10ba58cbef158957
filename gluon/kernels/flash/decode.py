"""Attention for one new token of each sequence, over a cache, with mma.sync and cp.async.

Decoding is bound by memory, so the aim is to keep many copies in flight. Each sequence is cut into spans, and a program
of one warp streams one span past all the query heads that share it. Each thread finds the page of its own rows, so
pages may have any size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import WORKSPACE_LIMIT
from gluon.kernels.flash import splits
from gluon.kernels.flash.problem import Arrays, Problem
from gluon.kernels.flash.rows import Rows, elements, load_rows, rows_of
from gluon.kernels.flash.rules import Rules, settings_of
from gluon.kernels.flash.sequence import Sequence
from gluon.kernels.flash.softmax import Softmax
from gluon.language.nvidia.ampere import async_copy, mma_v2

GROUP, KEYS, STAGES = gl.constexpr(16), gl.constexpr(16), gl.constexpr(4)  # an MMA is 16 query heads tall
MMA = gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8])
LEFT, RIGHT = gl.DotOperandLayout(0, MMA, 2), gl.DotOperandLayout(1, MMA, 2)


@gluon.aggregate
class Span:
    """Keys of one sequence and one head of the cache, and the rings that they stream through."""

    sequence: Sequence
    head: gl.tensor
    caches: tuple
    rings: tuple
    end: gl.tensor

    @gluon.jit
    def fetch(self, block):
        layout: gl.constexpr = gl.blocked_layout_for(self.rings[0].shape[1:], self.rings[0].dtype)
        columns = block * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, layout))
        outer, rows = self.sequence.key_at(columns)
        for cache, ring in zip(self.caches, self.rings):
            pointers, mask = elements(cache, outer, self.head, rows, columns < self.end)
            async_copy.async_load(ring.index(block % STAGES), pointers, mask)
        async_copy.commit_group()


@gluon.jit(do_not_specialize=["q", "k", "v", "rules", "group"])
def span_kernel(q, k, v, sums, lses, rules, group):
    """`v` is laid out as `k`, so that one offset serves both."""
    kv_head, part, parts = gl.program_id(0), gl.program_id(1), gl.num_programs(1)
    D: gl.constexpr = q.form.size
    sequence, dtype = Sequence.find(rules, gl.program_id(2), kv_head), q.array.dtype.element_ty
    blocks = sequence.key_blocks(0, 0, 1, KEYS)
    share = gl.cdiv(blocks.count, parts)
    first = blocks.end - blocks.count + part * share
    last = min(first + share, blocks.end)
    layout = gl.NVMMASharedLayout.get_default_for([KEYS, D], dtype)
    k_ring, v_ring = [gl.allocate_shared_memory(dtype, [STAGES, KEYS, D], layout) for _ in gl.static_range(2)]
    span = Span(sequence, kv_head, (k, Rows(v, k.strides, k.form)), (k_ring, v_ring), min(last * KEYS, sequence.keys))
    for ahead in gl.static_range(STAGES - 1):
        span.fetch(first + ahead)

    lanes = gl.arange(0, GROUP, gl.SliceLayout(1, LEFT))
    queries = load_rows(q, sequence.q_outer, kv_head * group + lanes, 0, lanes < group)
    lanes = gl.arange(0, GROUP, gl.SliceLayout(1, MMA))
    heads, softmax = (
        kv_head * group + lanes,
        Softmax.empty(GROUP, lanes.type.layout, rules.settings.score_mod is not None),
    )
    out = gl.zeros([GROUP, D], gl.float32, MMA)
    for block in range(first, last):
        span.fetch(block + STAGES - 1)
        async_copy.wait_group(STAGES - 1)
        keys = k_ring.index(block % STAGES).permute([1, 0]).load(RIGHT)
        products = mma_v2(queries, keys, gl.zeros([GROUP, KEYS], gl.float32, MMA))
        where = heads[:, None], gl.to_tensor(0), block * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, MMA))[None, :]
        scores = sequence.mask(sequence.scores(products, *where), *where)
        softmax, weights, decay = softmax.add(scores, sequence.factor)
        values = v_ring.index(block % STAGES).load(RIGHT)
        out = mma_v2(gl.convert_layout(weights.to(dtype), LEFT), values, out * decay[:, None])
    async_copy.wait_group(0)

    factors, logs = softmax.finish(sequence.factor, sequence.sink(heads, part == 0))
    rows, columns = sequence.statistic_at(heads, 0) * parts + part, gl.arange(0, D, gl.SliceLayout(0, MMA))
    gl.store(sums + rows[:, None] * D + columns[None, :], out * factors[:, None], (lanes < group)[:, None])
    gl.store(lses + rows, logs, lanes < group)


def takes(problem: Problem, target: str) -> bool:
    if target == "sm_90" and not (problem.paged and problem.k.shape[2] % 16):  # TMA serves the others
        return False
    is_decoding = problem.cached and problem.queries == 1 and not problem.packed and problem.mask_mod is None
    fits = (
        problem.group <= GROUP.value and problem.batches < 1 << 16 and 4 * math.prod(problem.o.shape) <= WORKSPACE_LIMIT
    )
    alike = problem.aligned and problem.k == problem.v and problem.dtype == problem.out_dtype
    return is_decoding and fits and alike and problem.head_size in (64, 128, 256)


def forward(problem: Problem, device: Any) -> Callable[[Arrays], Any] | None:
    if not takes(problem, device.target):
        return None
    kv_heads, settings = problem.k.shape[1], settings_of(problem)
    wanted = gluon.cdiv(16 * device.multiprocessors, problem.batches * kv_heads)
    parts = splits.choose_parts(problem, gluon.next_power_of_2(min(wanted, gluon.cdiv(problem.keys, 128), 64)))
    kernel = partial(replays.launch, span_kernel, (kv_heads, parts, problem.batches))

    def launch(arrays: Arrays) -> Any:
        rules, results = Rules(settings, arrays.extras), splits.partials(problem, arrays, parts)
        q, k = rows_of(arrays.q, problem.q, True), rows_of(arrays.k, problem.k, True)
        compiled = kernel(q, k, arrays.v, *results, rules, problem.group, num_warps=1)
        splits.merge(problem, arrays, rules, *results)
        return compiled

    return launch
