"""Asynchronous copies fill a ring of buffers for each load, `distance` iterations ahead.

    fill the first `distance` slots
    for ...:
        wait for the oldest; read it; refill the slot that the last iteration read

That ring has one spare slot beside those `distance`. A ring with none refills the slot that it has just read, which
takes one more barrier. With two, products may go on reading a slot all through the next iteration.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gluon.core.dtypes import int32
from gluon.ir import ops
from gluon.ir.builder import Builder
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.queries import walk_op
from gluon.ir.rewrite import Rewriter, prepend
from gluon.ir.rings import Cursor, slot
from gluon.ir.tags import CHOICE, SLOT
from gluon.ir.types import SharedType
from gluon.passes.layout.forwarding import forward_buffers
from gluon.passes.stages.ahead import Ahead, carry


class Copies:
    """The loads that each thread copies its share of, in groups. A subclass fills its `buffers` in another way."""

    def __init__(self, buffers: dict[Op, SharedType]) -> None:
        self.buffers = buffers

    def begin(self, b: Builder, slots: int) -> None:
        """Before the loop."""

    def issue(self, ahead: Ahead, index: Value, views: dict[Op, Value], note: str) -> None:
        for load in self.buffers:
            pointers, *rest = ahead.arguments(load)
            copy = ahead.b.create(ops.async_copy_global_to_shared, pointers, views[load], *rest, **load.attrs)
            copy.location, CHOICE[copy] = load.location, noted(load, note)

    def commit(self, b: Builder) -> None:
        """After `issue`, also for an iteration that the loop does not have."""
        b(ops.commit_group, [])

    def wait(self, b: Builder, cursor: Cursor, distance: int) -> None:
        b(ops.wait_group, [], num=distance - 1)

    def end(self, b: Builder, slots: int) -> None:
        """After the loop."""
        b(ops.wait_group, [], num=0)


def noted(load: Op, note: str) -> str:
    return f"{CHOICE.get(load) or load.kind.called}, {note}"


class Size(NamedTuple):
    distance: int  # how many iterations ahead the copies run
    spare: int = 1  # slots beside theirs
    tight: frozenset[Op] = frozenset()  # the loads whose rings have no spare slot, although others have
    repeats: bool = True  # or the loop has only `distance` iterations, and never refills a slot


class Rings:
    def __init__(self, ahead: Ahead, ways: Sequence[Copies], size: Size, note: str) -> None:
        self.ahead, self.ways, self.size, self.note = ahead, ways, size, note
        self.b, self.loop, self.body = ahead.b, ahead.loop, ahead.loop.regions[0]
        self.slots = size.distance + size.spare
        self.rings = {load: self._ring(load, type) for way in ways for load, type in way.buffers.items()}
        self.prefill: list[Op] = []  # the operations before the loop, from its stager
        self.refill: list[Op] = []  # those in the loop that start the next copies
        self.drain: list[Op] = []  # those after the loop

    @property
    def nbytes(self) -> int:
        return sum(ring.type.nbytes for ring in self.rings.values())

    def _ring(self, load: Op, type: SharedType) -> Value:
        shape = (self.size.distance if load in self.size.tight else self.slots, *type.shape)
        ring = self.b(ops.local_alloc, None, result=replace(type, shape=shape, alloc_shape=shape))
        ring.name = load.result.name
        return ring

    def build(self) -> list[Op]:
        """Gives the operations that must follow the loop."""
        b, state, (distance, spare, _, repeats) = self.b, self.ahead.start(), self.size
        for way in self.ways:
            way.begin(b, self.slots)
        for number in range(distance):
            index = b.constant(number, int32)
            state = self._fill(state, index, index)
        inits = [b.constant(number, int32) for number in (0, 0, *(-age % self.slots for age in range(spare + 1)))]
        tight, phase, *read = cursor = [Value(int32) for _ in inits]  # the slots of this iteration and those before it
        args = [Value(value.type) for value in state]
        with b.inside(Block()) as head:
            for way in self.ways:
                way.wait(b, Cursor(read[0], phase), distance)
            views, following = self._views(read[0], tight, 0), Cursor(read[0], phase).advanced(b, self.slots)
            ends = [Cursor(tight, phase).advanced(b, distance).slot, following.phase, following.slot, *read[:-1]]
        with b.inside(Block()) as refill:
            ends += self._fill(args, read[-1], tight, spare) if repeats else self._commit(args)
        carry(self.loop, cursor + args, inits + state, ends)
        self._read(views, head.ops, refill.ops)
        with b.inside(Block()) as after:
            for way in self.ways:
                way.end(b, self.slots)
        self.drain = after.ops
        return self.drain

    def _views(self, index: Value, tight: Value, age: int | None) -> dict[Op, Value]:
        """`age` is how many iterations ago the loop read the slot `index`."""
        views = {}
        for load, ring in self.rings.items():
            views[load] = view = slot(self.b, ring, tight if load in self.size.tight else index)
            if age is not None and view.op and load not in self.size.tight:
                SLOT[view.op] = age
        return views

    def _fill(self, state: list[Value], index: Value, tight: Value, age: int | None = None) -> list[Value]:
        def issue() -> list[Value]:
            views = self._views(index, tight, age)
            for way in self.ways:
                way.issue(self.ahead, index, views, self.note)
            return []

        return self._commit(self.ahead.step(state, issue)[0])

    def _commit(self, state: list[Value]) -> list[Value]:
        for way in self.ways:
            way.commit(self.b)
        return state

    def earliest_refill(self) -> int:
        """Its place in the loop's body: after the reads of the slots that it fills."""
        rings = {ring for load, ring in self.rings.items() if load in self.size.tight or not self.size.spare}
        reads = (
            at + 1
            for at, op in enumerate(self.body.ops)
            if any(x.kind is ops.local_load and _ring_of(x["src"]) in rings for x in walk_op(op))
        )
        return max(reads, default=0)

    def _read(self, views: dict[Op, Value], head: list[Op], refill: list[Op]) -> None:
        read_from(self.body, views, self.b)
        # A refill right after the reads keeps all their tiles in registers, but a single slot cannot wait.
        at = len(self.body.ops) - 1 if not self.size.spare and self.slots > 1 else self.earliest_refill()
        self.body.ops[at:at] = self.refill = refill
        prepend(self.body, *head)


def _ring_of(view: Value) -> Value:
    while view.op is not None and view.op.kind.traits & Trait.VIEW:
        view = view.op.operands[0]
    return view


def read_from(body: Block, views: dict[Op, Value], b: Builder) -> None:
    """Replaces each load by its view. A tile is read just before its first use, which keeps registers free."""
    rewriter = Rewriter()
    for op in rewriter.over(body):
        if op in views and isinstance(op.result.type, SharedType):
            rewriter.replace(op, [views[op]])
        elif op in views:
            op.kind, op.attrs, op.tags = ops.local_load, {}, _without_choice(op)
            op.set_arguments([views[op], None])
    rewriter.replaced.apply_inside(body)
    forward_buffers(body, set(views.values()), b.site)
    waiting: dict[Value, Op] = {}
    for op in (rewriter := Rewriter()).over(body):
        used = (operand for inner in walk_op(op) for operand in inner.operands)
        rewriter.insert(*(waiting.pop(value) for value in used if value in waiting))
        if op.kind is ops.local_load and _root(op["src"]) in views.values():
            waiting[op.result] = op
            rewriter.replace(op)


def _root(view: Value) -> Value:
    while view.op is not None and view.op.kind in (ops.memdesc_trans, ops.memdesc_reshape):
        view = view.op.operands[0]
    return view


def _without_choice(op: Op) -> dict | None:
    return {name: value for name, value in (op.tags or {}).items() if name != CHOICE.name} or None
