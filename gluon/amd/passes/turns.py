"""Ping-pong: the two waves of a SIMD take turns at memory and at the matrix cores, in a staged matmul's loop.

    store the first tiles to LDS, and load the second
    for ...:
        read the operands | multiply their first halves | store the next tiles, and load more | multiply the rest

`stages.py` puts half of the waves one stage behind. Reads and stores are two stages apart, so one buffer is enough.
"""

from __future__ import annotations

from math import prod

from gluon.amd import ops as amd
from gluon.amd.passes.stages import FEWEST_WAVES
from gluon.ir import ops
from gluon.ir.backend import Backend, Options, Site
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Module, Op, Value, clone_op
from gluon.ir.queries import is_pure, walk_op
from gluon.ir.rewrite import Rewriter, handed, set_handed
from gluon.ir.tags import CHOICE, TAKES_TURNS
from gluon.ir.types import TensorType
from gluon.ir.verify import function_site
from gluon.layouts import AMDMFMALayout, gf2
from gluon.passes.stages.rings import noted

_LEAST_WORK = 128 * 128 * 128  # bytes of K times the result's elements. Less would not make up for two more barriers
_MOST_REGISTERS = 208  # for tiles, out of the 256 that each of two waves has


def _registers(tile: Value) -> int:
    return (tile.type.dtype.itemsize << len(gf2.independent(tile.type.linear["register"]))) // 4


def _parts(body: Block) -> tuple[list[Op], list[Op], Op] | None:
    """What brings the next tiles, what reads the operands, and the product, if the loop has nothing else."""
    *rest, dot, end = body.ops
    first = next((at for at, op in enumerate(rest) if op.kind is ops.local_load), 0)
    views = [op for op in rest if op.kind is ops.memdesc_trans]
    head, reads = [op for op in rest[:first] if op not in views], views + [op for op in rest[first:] if op not in views]
    loads = [op.result for op in reads if op.kind is ops.local_load]
    if dot.kind is not ops.dot or len(reads) != len(views) + 2 or {*loads} != {dot["a"], dot["b"]}:
        return None
    own = {*(result for op in head for result in op.results), dot.result}
    counted = {body.args[0], dot["acc"]}
    if not own.issuperset(end.operands) or any(not counted.isdisjoint(x.operands) for op in head for x in walk_op(op)):
        return None
    is_plain = all(is_pure(op) or op.kind in (ops.load, ops.local_alloc, ops.if_) for op in head)
    return (head, reads, dot) if is_plain and dot["acc"] in body.args else None


def pays(loop: Op, site: Site) -> bool:
    """For a loop whose loads run one iteration ahead, through registers."""
    if site.num_warps != FEWEST_WAVES or not (parts := _parts(loop.regions[0])):
        return False
    head, _, dot = parts
    left, layout = dot["a"].type, dot.result.type.layout
    if not isinstance(layout, AMDMFMALayout) or left.rank != 2:
        return False
    step = left.layout.k_width * site.target.warp_size // layout.instr_shape[0]  # of K, that a wave reads at once
    tiles = [*dot.operands, *(op.operands[0] for op in head if op.kind is ops.local_alloc)]
    work = prod(dot.result.type.shape) * left.shape[1] * left.dtype.itemsize
    return left.shape[1] % (2 * step) == 0 and work >= _LEAST_WORK and sum(map(_registers, tiles)) <= _MOST_REGISTERS


def take_turns(module: Module, backend: Backend, options: Options) -> None:
    if not any(map(TAKES_TURNS.get, module.entry.body.walk())):
        return
    rewriter, site = Rewriter(), function_site(module, module.entry, backend.target)
    for loop in rewriter.walk(module.entry.body):
        if TAKES_TURNS.get(loop) and (parts := _parts(loop.regions[0])):
            _restage(Builder(rewriter.block, site, loop.location), loop, *parts)


def _restage(b: Builder, loop: Op, head: list[Op], reads: list[Op], dot: Op) -> None:
    """The head has its own count of the iterations that are left, so it may run once more than the loop."""
    body, end = loop.regions[0], loop.regions[0].terminator
    first = dict(zip(body.args[1:], handed(loop)))
    b.block.ops += [clone_op(op, first) for op in head]
    set_handed(loop, [first.get(value, init) for value, init in zip(handed(end), handed(loop))])
    with b.inside(Block()) as block:
        b(amd.stage, label="read")
        block.ops += reads
        half = _multiply(b, dot, 0, dot["acc"])
        b(amd.stage, label="write")
        for op in head:
            if op.kind is ops.local_alloc:
                b(ops.local_store, op.operands[0], first[op.result])
            else:
                block.ops.append(op)
        whole = _multiply(b, dot, 1, half.result)
    buffers = {op.result: first[op.result] for op in head if op.kind is ops.local_alloc}
    for op in (*reads, end):
        op.operands = [whole.result if value is dot.result else buffers.get(value, value) for value in op.operands]
    CHOICE[whole] = noted(dot, "in turns with the other wave's accesses")
    body.ops = [*block.ops, end]


def _multiply(b: Builder, dot: Op, half: int, acc: Value) -> Op:
    b(amd.stage, label="multiply", priority=1)
    operands = []
    for tile, axis in (dot["a"], 1), (dot["b"], 0):
        shape = tuple(extent // (1 + (dim == axis)) for dim, extent in enumerate(tile.type.shape))
        type = TensorType(tile.type.dtype, shape, tile.type.layout)
        operands.append(b(ops.slice_, tile, axis=axis, start=half * shape[axis], step=1, result=type))
    product = b.create(ops.dot, *operands, acc, **dot.attrs)
    product.location = dot.location
    b(amd.set_priority, priority=0)
    return product
