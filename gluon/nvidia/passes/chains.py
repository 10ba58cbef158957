"""Loops in which one wgmma's result becomes another's operand, as in attention and its gradients."""

from __future__ import annotations

from collections.abc import Container, Iterable

from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import Effect, Trait
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.products import registers_for
from gluon.ir.queries import effects, walk_op
from gluon.ir.rewrite import move
from gluon.ir.types import SharedType, TensorType
from gluon.nvidia import ops as nv
from gluon.nvidia.passes.overlap import can_run_on


def products_of(body: Block) -> list[Op]:
    """None if one of them is in a branch or cannot run on, or if the loop stores into a buffer that it has not made."""
    found = [op for op in body.walk() if op.kind is nv.warpgroup_mma]
    by_threads = (op for op in body.walk() if not op.kind.traits & (Trait.ALLOCATES | Trait.ELECTED))
    stores = any(effect is Effect.WRITE for op in by_threads for _, effect in effects(op))
    return found if all(can_run_on(op) and op in body.ops for op in found) and not stores else []


def descendants(body: Block, values: Iterable[Value]) -> list[Op]:
    known, found = set(values), []
    for op in body.ops:
        if any(not known.isdisjoint(inner.operands) for inner in walk_op(op)):
            known.update(op.results)
            found.append(op)
    return found


def is_chain(body: Block) -> bool:
    """Whether the threads compute the last product's A from an earlier product."""
    products = products_of(body)
    if not products or not isinstance((left := products[-1]["a"]).type, TensorType):
        return False
    return left.op in descendants(body, [op.result for op in products])


def registers_of(body: Block, site: Site) -> int:
    """Those of a thread for the accumulators, and for the operands that the threads hold."""
    products = products_of(body)
    results = {op.result for op in products}
    lefts = {op["a"] for op in products if isinstance(op["a"].type, TensorType)}
    return registers_for([*lefts, *(op.result for op in products if op["acc"] not in results)], site)


def _views(view: Value, own: Container[Op]) -> list[Op] | None:
    """The operations in the loop that make a view. None if its buffer is made there too."""
    found = []
    while (op := view.op) is not None and op in own:
        if not op.kind.traits & Trait.VIEW:
            return None
        found.append(op)
        view = op.operands[0]
    return found if op is not None else None


def start_together(body: Block) -> None:
    """The products that start from zero and need no arithmetic of the iteration follow the first one at once."""
    products, own = products_of(body), set(body.ops)
    for product in products[:0:-1]:
        chains = [_views(value, own) for value in product.operands if isinstance(value.type, SharedType)]
        if None in chains or ops.constant_of(product["acc"]) != 0:
            continue
        late = body.ops[body.ops.index(products[0]) :]
        needs = {product, product["acc"].op, *(op for chain in chains for op in chain or ())}
        moved = [op for op in late if op in needs]
        if all(value.op in needs or value.op not in late for op in moved for value in op.operands):
            move(body, moved, products[0])
