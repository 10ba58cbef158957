"""What fp8 adds to Hopper's forward pass.

wgmma cannot transpose 8-bit operands, so a first kernel writes V with its keys contiguous. It also reorders each 16 of
them: a thread's scores are keys 2t, 2t + 1, 2t + 8 and 2t + 9, but as an operand it must supply 4t to 4t + 3. With V in
the order of the scores, P never leaves its registers.

That copy pays only if many queries read it. With few, or with a cache, each warpgroup widens its block of V to fp16.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import empty
from gluon.kernels.flash import padding
from gluon.kernels.flash.descriptors import dense, describer
from gluon.kernels.flash.problem import Problem
from gluon.kernels.flash.rows import load_rows, rows_of
from gluon.kernels.flash.rules import Rules
from gluon.kernels.flash.sequence import Sequence
from gluon.language.nvidia import hopper

WIDENED = gl.NVMMASharedLayout(128, 16)


@gluon.jit
def as_weights(weights):
    by_thread = weights.to(gl.float8e4nv).reshape([weights.shape[0], weights.shape[1] // 16, 2, 4, 2])
    return by_thread.permute([0, 1, 3, 2, 4]).reshape(weights.shape)


@gluon.jit
def widen(v, buffer):
    """fp16 holds every value of both kinds of fp8."""
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1])
    for row in gl.static_range(0, v.shape[0], 32):
        buffer.slice(row, 32).store(v.slice(row, 32).load(layout).to(gl.float16))
    hopper.fence_async_shared()
    return buffer


@gluon.jit
def first_block(sequence, N: gl.constexpr):
    return padding.first_block(sequence.rules.extras.k_starts, sequence.k_start, sequence.batch, N)


@gluon.jit
def corner(sequence, head, column, N: gl.constexpr):
    """Where the transposed block of these keys is. Past the last key, TMA is sent out of bounds for zeros."""
    block = gl.where(column < sequence.keys, first_block(sequence, N) + column // N, -1)
    return [sequence.k_outer, head, block, 0, 0]


@gluon.jit(do_not_specialize=["v", "rules", "heads", "blocks", "share"])
def transpose_kernel(v, out, rules, heads, blocks, share, WIDTH: gl.constexpr, N: gl.constexpr):
    """`out` is [outer, heads, blocks, WIDTH, N], with zeros for padding. `share` programs work on each head."""
    hopper.launch_dependents()
    number = gl.program_id(0) // share
    head = number % heads
    sequence = Sequence.find(rules, number // heads, head)
    layout: gl.constexpr = gl.BlockedLayout([4, 16], [8, 4], [N // 32, 1], [1, 0])
    places = gl.arange(0, N, gl.SliceLayout(1, layout))
    order = (places & ~14) | (places & 2) << 2 | (places & 12) >> 1  # place 4t + 2j + i gets key 8j + 2t + i
    turned: gl.constexpr = gl.BlockedLayout([1, 16], [512 // N, N // 16], [N // 32, 1], [1, 0])
    rows, columns = gl.arange(0, WIDTH, gl.SliceLayout(1, turned)), gl.arange(0, N, gl.SliceLayout(0, turned))
    offsets = rows[:, None] * N + columns[None, :]
    out += ((sequence.k_outer.to(gl.int64) * heads + head) * blocks + first_block(sequence, N)) * (WIDTH * N)
    for block in range(gl.program_id(0) % share, gl.cdiv(sequence.keys, N), share):
        keys = block * N + order
        values = load_rows(v, sequence.k_outer, head, sequence.k_start + keys, keys < sequence.keys)
        gl.store(out + block.to(gl.int64) * (WIDTH * N) + offsets, gl.convert_layout(values.permute([1, 0]), turned))


def transposer(problem: Problem, width: int, keys: int) -> Callable[[Any, Rules], Any]:
    """The function that transposes v, and gives the descriptor of the result."""
    outer, heads, rows, _ = problem.v.shape
    blocks, share = padding.count_blocks(problem, rows, keys), gluon.cdiv(problem.keys, keys)
    operand, grid = dense(outer, heads, blocks, width, keys), (problem.batches * heads * share,)

    def transposed(v: Any, rules: Rules) -> Any:
        out = empty(v, operand.shape, problem.dtype)
        arguments = rows_of(v, problem.v, True, width), out, rules, heads, blocks, share, width, keys
        replays.launch(transpose_kernel, grid, *arguments, num_warps=keys // 32)
        return describer(operand, problem.dtype, width, keys)(out)

    return transposed
