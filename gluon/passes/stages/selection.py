"""Which loops get stages, and which of their loads. The pass that chooses layouts asks this too."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from math import prod

from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.backend import Options, Target
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Function, Op, Value
from gluon.ir.ops.pipeline import fetch, pipeline
from gluon.ir.queries import LOOPS, is_opaque, is_pure, users_in, walk_op
from gluon.ir.tags import FLATTEN, STAGES
from gluon.ir.types import element, shape_of
from gluon.passes.analysis.arrays import Arrays
from gluon.passes.stages.ahead import addressing_of, find_addressing

SMALL_BYTES = 2048  # of a tile that is worth a stage although no product waits for it
_GLOBAL = Trait.READS_GLOBAL | Trait.WRITES_GLOBAL


def stages_of(loop: Op, options: Options, target: Target) -> int:
    usual = (options.num_stages, target.stages) if options.schedules else (1,)
    count = next(each for each in (STAGES.get(loop), *usual) if each is not None)
    if not isinstance(count, int) or not 0 <= count < 64:
        raise CompilationError(f"num_stages must be a number from 0 to 63, not {count!r}", None, loop.location)
    return count


def trips_of(loop: Op) -> int | None:
    bounds = [ops.constant_of(bound) for bound in loop.operands[:3]]
    return len(range(*bounds)) if None not in bounds and bounds[2] else None  # type: ignore[arg-type]


def is_product(op: Op) -> bool:
    return {"a", "b", "acc"} <= op.kind.position.keys()


def is_scheduled(function: Function) -> bool:
    """Whether the author has a schedule of their own, and counts its groups of copies."""
    return any(
        op.kind in (ops.warp_specialize, pipeline) or op.kind.queue == "async_copy" for op in function.body.walk()
    )


def _bytes(value: Value) -> int:
    return prod(shape_of(value.type)) * element(value.type).itemsize


class Selection:
    def __init__(self, function: Function) -> None:
        self.function, self.users = function, users_in(function.body)

    @cached_property
    def arrays(self) -> Arrays:
        return Arrays(self.function)

    def loads(self, loop: Op) -> tuple[list[Op], set[Op]]:
        """Those that should start ahead, and all of the loop's operations that can.

        The launch option is for loops with products. A loop's own `num_stages` is for all of its loads.
        """
        body = loop.regions[0]
        inside = list(body.walk())
        takes_all = STAGES.get(loop) is not None
        if not (takes_all or any(map(is_product, inside))):
            return [], set()
        feeding = _feeding(inside)
        return self._loads(body, lambda op: takes_all or op.result in feeding or _bytes(op.result) <= SMALL_BYTES)

    def streams(self, loop: Op) -> tuple[list[Op], set[Op]]:
        """The same for the loops that `loads` leaves alone."""
        body = loop.regions[0]
        if STAGES.get(loop) is not None or any(is_product(op) or op.kind.queue for op in body.walk()):
            return [], set()
        own = {*body.args, *(result for op in body.ops for result in op.results)}
        loads, movable = self._loads(body, lambda op: op.kind is ops.load and op["ptr"] in own)
        addressings = {load: addressing_of(body, [load], movable).ops for load in loads}
        # A load that its own address depends on cannot start sooner, and a reduction is too much to repeat.
        return [load for load in loads if not any(op is load or op.regions for op in addressings[load])], movable

    def _loads(self, body: Block, is_wanted: Callable[[Op], bool]) -> tuple[list[Op], set[Op]]:
        if any(self._orders(op, body) for op in body.walk()):
            return [], set()
        writes = [op for op in body.walk() if op.kind.traits & Trait.WRITES_GLOBAL]
        movable = {op for op in body.ops if all(self._moves(inner, writes) for inner in walk_op(op))}
        found = [op for op in body.ops if op.kind in (ops.load, fetch) and op in movable and is_wanted(op)]
        movable -= {op for op in body.ops if op.kind is fetch}
        return [op for op in found if find_addressing(body, [op], movable)], movable

    def around(self, outer: Op) -> tuple[Op, set[Op]] | None:
        """For a loop with `flatten`: the one loop inside it, and those of its operations that can start ahead."""
        body = outer.regions[0]
        loops = [op for op in body.walk() if op.kind in LOOPS]
        if not FLATTEN.get(outer) or len(loops) != 1 or loops[0] not in body.ops:
            return None
        inside = set(walk_op(loops[0]))
        writes = [op for op in body.walk() if op.kind.traits & Trait.WRITES_GLOBAL]
        if any(self._orders(op, body) for op in body.walk() if op not in inside):
            return None
        if not all(self._moves(op, writes) for op in inside if op.kind is ops.load):
            return None
        return loops[0], {op for op in body.ops if all(self._moves(inner, writes) for inner in walk_op(op))}

    def _orders(self, op: Op, body: Block) -> bool:
        """Whether `op` may wait for another thread's stores, so that no load may pass it."""
        traits = op.kind.traits
        if op.kind in LOOPS or op.kind is ops.call or is_opaque(op):
            return True
        if traits & (Trait.BARRIER | Trait.REMOTE | Trait.HANDS_OVER):
            return True
        if traits & Trait.AWAITS:
            made = op.operands[0].op
            return made not in body.ops or made.kind is not ops.local_alloc
        if traits & _GLOBAL == _GLOBAL:
            return any(self.users[result] for result in op.results)
        is_known = traits & Trait.IN_THREAD or op.kind.touches_memory or op.kind.queue
        return bool(traits & Trait.ORDERED) and not is_known and op.kind is not ops.make_tensor_descriptor

    def _moves(self, op: Op, writes: list[Op]) -> bool:
        if op.kind in (ops.load, fetch):
            return not any(self.arrays.may_overlap(op, write) for write in writes)
        return not is_product(op) and bool(is_pure(op) or op.regions or op.kind.traits & Trait.TERMINATOR)


def _feeding(inside: list[Op]) -> set[Value]:
    """The values that a product of the same iteration depends on."""
    found: set[Value] = set()
    for op in reversed(inside):
        if is_product(op) or not found.isdisjoint(op.results):
            found.update(operand for inner in walk_op(op) for operand in inner.operands)
    return found
