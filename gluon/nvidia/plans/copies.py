"""Finds the workers of a `warp_specialize` that do exactly what its default partition does.

They can run one copy of the machine code. An SM caches only about 2,000 instructions, which is too few for the loops
of several warpgroups.
"""

from __future__ import annotations

from collections.abc import Mapping

from gluon.ir.nodes import Block, Op, Value
from gluon.ir.queries import is_pure


def _form(op: Op) -> tuple[object, ...]:
    """The text of the attributes tells 0.0 from -0.0."""
    attributes = op.attrs, repr(op.attrs.get("value")), op.tags or None
    return op.kind, op.segments, attributes, [result.type for result in op.results], len(op.operands), len(op.regions)


def _effects(block: Block) -> list[Op]:
    return [op for op in block.ops[:-1] if op.regions or not is_pure(op)]


class _Comparison:
    """Effects must match in order. Pure operations match as expressions, since passes hoist them out of one region."""

    def __init__(self, captured: Mapping[Value, Value]) -> None:
        self.captured = captured
        self.equal: set[tuple[Value, Value]] = set()

    def values(self, ours: list[Value], theirs: list[Value]) -> bool:
        pending = [*zip(ours, theirs)]
        while pending:
            first, second = pending.pop()
            second = self.captured.get(second, second)
            if first is second or (first, second) in self.equal:
                continue
            a, b = first.op, second.op
            if a is None or b is None or a.regions or not is_pure(a) or _form(a) != _form(b):
                return False
            if a.results.index(first) != b.results.index(second):
                return False
            self.equal.add((first, second))
            pending += zip(a.operands, b.operands)
        return len(ours) == len(theirs)

    def blocks(self, ours: Block, theirs: Block) -> bool:
        first, second = _effects(ours), _effects(theirs)
        if len(first) != len(second) or not all(map(self.ops, first, second)):
            return False
        return self.values(ours.terminator.operands, theirs.terminator.operands)

    def ops(self, ours: Op, theirs: Op) -> bool:
        if _form(ours) != _form(theirs) or not self.values(ours.operands, theirs.operands):
            return False
        for first, second in zip(ours.regions, theirs.regions):
            self.equal.update(zip(first.args, second.args))
            if not self.blocks(first, second):
                return False
        self.equal.update(zip(ours.results, theirs.results))
        return True


def copies_of_default(op: Op) -> list[int]:
    """The numbers of those workers."""
    default, *workers = op.regions
    return [
        number
        for number, region in enumerate(workers)
        if _Comparison(dict(zip(region.args, op.operands))).blocks(default, region)
    ]
