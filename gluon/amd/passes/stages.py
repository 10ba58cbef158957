"""Warp pipelines: in a loop of stages, half of the waves take one more barrier first, and so run one stage behind.

One barrier then no longer parts the accesses of the two halves, but two do. So the loop's other barriers are doubled,
and so is that of a stage which may touch memory that the stage before it is using.
"""

from __future__ import annotations

from gluon.amd import ops as amd
from gluon.amd.passes.neighbours import conflicting_stages
from gluon.ir import ops
from gluon.ir.backend import Backend
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Module, Op
from gluon.ir.rewrite import Rewriter, make
from gluon.ir.tags import REASON
from gluon.passes.memory.allocation import SharedMemory, allocate_shared

FEWEST_WAVES = 8  # two for each SIMD


def stagger_stages(module: Module, backend: Backend) -> None:
    body = module.entry.body
    if module.num_warps >= FEWEST_WAVES and any(op.kind is amd.stage for op in body.walk()):
        _stagger(body, body, allocate_shared(module, backend))


def _can_stagger(loop: Op, shared: SharedMemory) -> bool:
    """The barriers inside a lowering, a function or a partition cannot be doubled."""
    (body,) = loop.regions
    return sum(op.kind is amd.stage for op in body.ops) >= 2 and not any(
        op.kind in (ops.call, ops.warp_specialize, amd.cluster_arrive, amd.cluster_wait)
        or (op in shared.of and not op.kind.traits & Trait.ALLOCATES)
        for op in body.walk()
    )


def _stagger(block: Block, function: Block, shared: SharedMemory) -> None:
    loops = [op for op in block.ops if op.kind is ops.for_ and _can_stagger(op, shared)]
    conflicts = {loop: conflicting_stages(loop, block, shared, is_first=block is function) for loop in loops}
    rewriter = Rewriter()
    for op in rewriter.over(block):
        if op in conflicts:
            _double_barriers(op.regions[0], conflicts[op])
            rewriter.insert(make(amd.half_barrier, [], None, op.location, lagging=True))
            rewriter.insert_after(make(amd.half_barrier, [], None, op.location, lagging=False))
        elif op.kind is not ops.warp_specialize:
            for region in op.regions:
                _stagger(region, function, shared)


def _double_barriers(body: Block, conflicts: dict[Op, tuple[Op, Op]]) -> None:
    rewriter, own = Rewriter(), set(body.ops)
    for op in rewriter.walk(body):
        if op in conflicts:
            first, second = (f"{each.kind.called} at line {each.location.line}" for each in conflicts[op])
            reason = f"{second} uses memory that the lagging waves may still be using, in {first}"
        elif op.kind is ops.barrier or (op.kind is amd.stage and op not in own):
            reason = "half of the waves run one barrier behind, so it takes two to order them"
        else:
            continue
        rewriter.insert(make(ops.barrier, [], None, op.location, REASON(reason)))
