"""Running the part of a loop that computes some addresses, for iterations that are still to come."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from gluon.core.dtypes import int1
from gluon.ir import ops
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Op, Value, clone_op
from gluon.ir.queries import walk_op
from gluon.ir.rewrite import handed, set_handed
from gluon.ir.types import TensorType, like

_DIVISIONS = (ops.divsi, ops.divui, ops.remsi, ops.remui)
Mapping = dict[Value, Value]


class Addressing(NamedTuple):
    """The operations of a loop's body, and the positions of its carried values, that some accesses depend on."""

    ops: list[Op]
    carried: list[int]

    @property
    def is_harmless(self) -> bool:
        """Whether it may run for an iteration that does not exist, if its loads are masked."""
        return not any(op.regions or _may_trap(op) for op in self.ops)


def _may_trap(op: Op) -> bool:
    """A signed division of tiles may check that its dividends are not negative."""
    if op.kind is ops.gather:
        return True
    if op.kind in (ops.divsi, ops.remsi) and isinstance(op.result.type, TensorType):
        return True
    return op.kind in _DIVISIONS and not ops.constant_of(op.operands[1])


def find_addressing(body: Block, accesses: Sequence[Op], movable: Container[Op]) -> Addressing | None:
    """None if the accesses depend on an operation of the loop that is not `movable`."""
    own, ends = set(body.ops), dict(zip(body.args[1:], handed(body.terminator)))
    pending, seen = [value for access in accesses for value in access.operands], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value in ends:
                pending.append(ends[value])
            elif (op := value.op) is not None and op in own:
                if op not in movable:
                    return None
                pending += [operand for inner in walk_op(op) for operand in inner.operands]
    found = [op for op in body.ops if not seen.isdisjoint(op.results)]
    return Addressing(found, [index for index, arg in enumerate(ends) if arg in seen])


def addressing_of(body: Block, accesses: Sequence[Op], movable: Container[Op]) -> Addressing:
    """For accesses that are known to have one."""
    found = find_addressing(body, accesses, movable)
    assert found is not None
    return found


def carry(loop: Op, args: list[Value], inits: list[Value], ends: list[Value]) -> None:
    """Adds carried values to a `for` loop."""
    body = loop.regions[0]
    body.args += args
    loop.results += [Value(arg.type, loop) for arg in args]
    set_handed(loop, [*handed(loop), *inits])
    set_handed(body.terminator, [*handed(body.terminator), *ends])


class Ahead:
    """It has its own state: whether an iteration is left, that one's counter, and the carried values that it needs.

    An iteration that the loop does not have is skipped by a branch, or if `masked`, by the masks of its accesses.
    """

    def __init__(self, b: Builder, loop: Op, addressing: Addressing, masked: bool) -> None:
        self.b, self.loop, self.addressing, self.masked = b, loop, addressing, masked and addressing.is_harmless
        body = loop.regions[0]
        self._args = [body.args[0], *(body.args[index + 1] for index in addressing.carried)]
        self._ends = [handed(body.terminator)[index] for index in addressing.carried]
        self._mapping: Mapping = {}
        self._runs: Value | None = None

    def start(self) -> list[Value]:
        b, (lower, upper, step) = self.b, self.loop.operands[:3]
        moves = b(ops.cmpi, step, b.constant(0, step.type), predicate="ne")
        runs = b(ops.andi, b(ops.cmpi, lower, upper, predicate="slt"), moves)
        return [runs, lower, *(handed(self.loop)[index] for index in self.addressing.carried)]

    def current(self) -> list[Value]:
        """The state of the loop's own iteration, for use inside it."""
        return [self.b.constant(1, int1), *self._args]

    def step(self, state: list[Value], issue: Callable[[], list[Value]]) -> tuple[list[Value], list[Value]]:
        """Runs one iteration, whose accesses `issue` makes. Gives the next state, and what `issue` gave."""
        b = self.b
        if self.masked:
            following, results = self._run(state, issue)
            return [b(ops.andi, state[0], following[0]), *following[1:]], results
        with b.inside(Block()) as then:
            following, results = self._run(state, issue)
            b(ops.yield_, [*following, *results])
        with b.inside(Block()) as otherwise:
            b(ops.yield_, [*state, *(b(ops.poison, result=value.type) for value in results)])
        merged = b(ops.if_, state[0], regions=[then, otherwise])
        return merged[: len(state)], merged[len(state) :]

    def _run(self, state: list[Value], issue: Callable[[], list[Value]]) -> tuple[list[Value], list[Value]]:
        b, (runs, counter, *_), (_, upper, step) = self.b, state, self.loop.operands[:3]
        self._mapping, self._runs = dict(zip(self._args, state[1:])), runs if self.masked else None
        for op in self.addressing.ops:
            self.repeat(op)
        results = issue()
        more = b(ops.cmpi, step, b(ops.subi, upper, counter), predicate="ult")  # the counter itself may wrap
        return [more, b(ops.addi, counter, step), *(self._mapping.get(end, end) for end in self._ends)], results

    def repeat(self, op: Op) -> Op:
        """A copy of one of the loop's operations, for the iteration that is being run."""
        arguments = self.arguments(op) if op.kind is ops.load else None
        copy = clone_op(op, self._mapping)
        if arguments:
            copy.set_arguments(arguments)
        self.b.block.ops.append(copy)
        return copy

    def arguments(self, access: Op) -> list:
        """Those of a load or a fetch, for the iteration that is being run."""
        operands = [self._mapping.get(value, value) for value in access.operands]
        arguments = access.kind.group(operands, access.segments)
        if self._runs is not None:
            b, (pointers, mask, _), runs = self.b, arguments, self._runs
            if isinstance(pointers.type, TensorType):
                runs = b(ops.splat, runs, result=like(pointers.type, int1))
            arguments[1] = runs if mask is None else b(ops.andi, mask, runs)
        return arguments
