"""Editing a module. Whatever adds, drops or replaces operations in the middle of a block goes through `Rewriter`."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from gluon.core.location import Location
from gluon.ir.declare import OpKind
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.types import Type


def make(
    kind: OpKind, operands: list[Value], type: Type | None, location: Location, tags: Any = None, **attrs: Any
) -> Op:
    """An operation of fixed arity, unchecked."""
    return Op(kind, operands, None, attrs, [] if type is None else [type], [], location, tags)


class Replacements(dict[Value, Value]):
    """Values that have given way to others, which may have given way in turn."""

    def resolve(self, value: Value) -> Value:
        final = value
        while final in self:
            final = self[final]
        while value is not final:
            self[value], value = final, self[value]
        return final

    def apply(self, op: Op) -> None:
        if not self.keys().isdisjoint(op.operands):
            op.operands = [self.resolve(operand) for operand in op.operands]

    def apply_inside(self, block: Block) -> None:
        if self:
            for op in block.walk():
                self.apply(op)


class Rewriter:
    """Rebuilds blocks while a loop runs over them. An operation stays unless the loop's body replaces it.

        for op in rewriter.walk(body):
            if op.kind is ops.convert_layout and op.operands[0].type == op.result.type:
                rewriter.replace(op, op.operands)

    `block.ops` holds what comes before the current operation, so a `Builder` on `block` also inserts there.
    """

    def __init__(self) -> None:
        self.block = Block()
        self.replaced = Replacements()
        self._rest: deque[Op] = deque()
        self._dropped: set[Op] = set()

    def over(self, block: Block) -> Iterator[Op]:
        """The operations of `block` alone, with their operands replaced. The loop must run to its end."""
        outer, rest, replaced, dropped = (self.block, self._rest), deque(block.ops), self.replaced, self._dropped
        self.block, self._rest, block.ops = block, rest, []
        while rest:
            op = rest.popleft()
            if replaced:
                replaced.apply(op)
            yield op
            if op not in dropped:
                block.ops.append(op)
        self.block, self._rest = outer

    def walk(self, block: Block) -> Iterator[Op]:
        """Every operation inside, each after those of its regions."""
        for op in self.over(block):
            for region in op.regions:
                yield from self.walk(region)
            yield op

    def insert(self, *ops: Op) -> None:
        """Before the current operation."""
        self.block.ops += ops

    def insert_after(self, *ops: Op) -> None:
        """The loop comes to these next."""
        self._rest.extendleft(reversed(ops))

    def replace(self, op: Op, values: Iterable[Value] = ()) -> None:
        """Drops the current operation. Later users of its results get `values`."""
        self._dropped.add(op)
        self.replaced.update(zip(op.results, values))


def append(body: Block, *ops: Op) -> None:
    """Before the terminator."""
    body.ops[-1:-1] = ops


def prepend(body: Block, *ops: Op) -> None:
    body.ops[:0] = ops


def erase(block: Block, ops: Container[Op]) -> None:
    """For operations without results."""
    block.ops = [op for op in block.ops if op not in ops]


def move(block: Block, ops: list[Op], after: Op) -> None:
    erase(block, set(ops))
    at = block.ops.index(after) + 1
    block.ops[at:at] = ops


def keep(values: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def handed(op: Op) -> list[Value]:
    """The values that a control operation or a terminator hands on: its last, variadic parameter."""
    return op.arguments()[-1]


def set_handed(op: Op, values: list[Value]) -> None:
    op.set_arguments([*op.arguments()[:-1], values])
