"""Tells apart the stages of a ring that one iteration picks at run time, such as `i % n` and `(i + 2) % n`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from gluon.core.dtypes import DType
from gluon.ir import ops
from gluon.ir.declare import Trait
from gluon.ir.nodes import Op, Value
from gluon.ir.ops import constant_of
from gluon.ir.rewrite import handed
from gluon.ir.tags import SLOT
from gluon.ir.types import SharedType
from gluon.layouts import gf2


class Slot(NamedTuple):
    ring: Hashable  # the view, its number of stages, and the variable part of the index
    ahead: int

    def differs(self, other: Slot | None) -> bool:
        """Whether the two are sure to be different stages."""
        return other is not None and self.ring == other.ring and self.ahead != other.ahead


class Slots:
    def __init__(self) -> None:
        self._counters: dict[Value, tuple[Hashable, int]] = {}

    def enter(self, loop: Op) -> None:
        """Notes which values of a `for` loop advance in step with one another."""
        body = loop.regions[0]
        steps = [constant_of(loop.operands[2])]
        for arg, end in zip(body.args[1:], body.terminator.operands):
            base, step = self._split(end)
            steps.append(step if base is arg else None)
        for arg, first, stride in zip(body.args, [loop.operands[0], *handed(loop)], steps):
            if stride is not None:
                base, offset = self._split(first)
                self._counters[arg] = (loop, stride, base, arg.type), offset

    def _split(self, value: Value) -> tuple[Hashable, int]:
        """As a variable part and a constant."""
        if isinstance(number := constant_of(value), int):
            return None, number
        if value.op is not None and value.op.kind in (ops.addi, ops.subi) and isinstance(value.type, DType):
            left, right = value.op.operands
            if value.op.kind is ops.addi and constant_of(left) is not None:
                left, right = right, left
            if (number := constant_of(right)) is not None:
                base, offset = self._split(left)
                return base, offset + (number if value.op.kind is ops.addi else -number)
        return self._counters.get(value, (value, 0))

    def of(self, view: Value) -> Slot | None:
        while view.op is not None and view.op.kind.traits & Trait.MOVES and view.op.kind is not ops.memdesc_index:
            view = view.op.operands[0]
        if view.op is None or view.op.kind is not ops.memdesc_index:
            return None
        ring, index = view.op.operands
        if (number := SLOT.get(view.op)) is not None:
            return Slot(ring, number)
        if not isinstance(ring.type, SharedType) or index.op is None or index.op.kind not in (ops.remsi, ops.andi):
            return None
        if (stages := constant_of(index.op.operands[1])) is None or index.type.primitive_bitwidth < 32:
            return None
        stages += index.op.kind is ops.andi
        if stages < 2 or (index.op.kind is ops.andi and not gf2.is_power_of_two(stages)):
            return None
        base, offset = self._split(index.op.operands[0])
        return Slot((ring, stages, base), offset % stages)
