"""Keeps each element of an array with one thread, where a kernel comes back to what it has written.

No barrier orders a program's accesses to global memory. A kernel may still store a tile and load it again, or update it
in a loop, because Triton gives such accesses one layout, and a thread's own accesses are in order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from gluon.ir import ops
from gluon.ir.nodes import Function, Op
from gluon.layouts.base import DistributedLayout
from gluon.passes.analysis.arrays import Arrays
from gluon.passes.layout.costs import Access
from gluon.passes.layout.webs import Webs


def unify(function: Function, webs: Webs) -> None:
    """Coalesces alike the accesses of one shape and direction to an array that one of them writes."""
    layouts = webs.accesses
    suspects = [
        op for group in _unordered(layouts, ((op.operands[0].type.shape, op) for op in layouts)) for op in group
    ]
    if not suspects:
        return
    arrays = Arrays(function)
    found = {op: Access(op, webs.sites[op.operands[0]], webs.axes) for op in suspects}
    keyed = [((array, x.shape, x.dim), op) for op, x in found.items() for array in arrays.of(op) or op.operands[:1]]
    for group in _unordered(layouts, keyed):
        widest = max((found[op] for op in group), key=lambda access: access.vector)
        layouts.update(dict.fromkeys(group, widest.coalesced))


def _unordered(layouts: dict[Op, DistributedLayout], keyed: Iterable[tuple[Hashable, Op]]) -> list[list[Op]]:
    """Of the groups with equal keys, those with a write, in which an element may pass between warps."""
    groups = defaultdict(list)
    for key, op in keyed:
        groups[key].append(op)

    def changes_hands(group: list[Op]) -> bool:
        first, *others = (layouts[op].linear(op.operands[0].type.shape) for op in group)
        return any(other != first for other in others) or (bool(others) and not all(first["warp"]))

    return [group for group in groups.values() if any(op.kind is not ops.load for op in group) and changes_hands(group)]
