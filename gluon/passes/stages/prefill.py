"""Starts the copies that first fill a loop's rings earlier, so that something else covers their latency."""

from __future__ import annotations

from collections.abc import Sequence

from gluon.ir import ops
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.queries import is_opaque, is_pure, walk_op
from gluon.ir.rewrite import erase
from gluon.ir.types import TensorType
from gluon.passes.stages.ahead import Ahead, carry, find_addressing
from gluon.passes.stages.rings import Rings


def _uses(operations: Sequence[Op]) -> set[Value]:
    return {operand for op in operations for inner in walk_op(op) for operand in inner.operands}


def _may_be_passed(op: Op) -> bool:
    """A conversion may not be, since its scratch memory could no longer share its place with the rings."""
    return (
        not is_opaque(op)
        if op.kind in (ops.load, ops.local_alloc)
        else is_pure(op) and op.kind is not ops.convert_layout
    )


def fill_while_loading(block: Block, start: int) -> None:
    """`block.ops[start:]` fill the rings. They pass the first uses of tiles loaded just before, such as queries."""
    first = start
    while first and _may_be_passed(block.ops[first - 1]):
        first -= 1
    before, needed = block.ops[first:start], _uses(block.ops[start:])
    for op in reversed(before):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
    loaded, waiting = set[Value](), []
    for op in (op for op in before if needed.isdisjoint(op.results)):
        if not loaded.isdisjoint(op.operands):
            waiting.append(op)
        if op in waiting or (op.kind is ops.load and isinstance(op.result.type, TensorType)):
            loaded.update(op.results)
    erase(block, set(waiting))
    block.ops += waiting


def fill_for_next_tile(b: Builder, outer: Op, rings: Rings, movable: set[Op]) -> None:
    """Fills the rings for the next iteration of `outer` as soon as their loop has ended. `b` builds before `outer`."""
    body, buffers = outer.regions[0], [op for op in rings.prefill if op.kind is ops.local_alloc]
    fill = [op for op in rings.prefill if op.kind in (ops.async_copy_global_to_shared, ops.commit_group)]
    others = [op for op in rings.prefill if not is_pure(op) and op.kind is not ops.load]
    addressing = find_addressing(body, fill, movable | set(rings.prefill))
    if addressing is None or len(others) > len(buffers + fill) or len(buffers) > len(rings.rings):
        return
    erase(body, {*buffers, *fill})
    b.block.ops += buffers
    ahead = Ahead(b, outer, addressing._replace(ops=[op for op in addressing.ops if op not in buffers]), masked=False)

    def issue() -> list[Value]:
        for op in fill:
            ahead.repeat(op)
        return []

    state, _ = ahead.step(ahead.start(), issue)
    args = [Value(value.type) for value in state]
    with b.inside(Block()) as following:
        ends, _ = ahead.step(args, issue)
    carry(outer, args, state, ends)
    at = body.ops.index(rings.drain[-1]) + 1
    body.ops[at:at] = following.ops
