"""Starts loads early where no ring of buffers takes them, since a warp otherwise waits for each in turn.

A load passes no store here, so this holds even if one array is passed as two arguments.
"""

from __future__ import annotations

from itertools import takewhile

from gluon.ir import ops
from gluon.ir.backend import Backend, Options
from gluon.ir.builder import Builder
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Function, Module, Op, Value
from gluon.ir.queries import is_pure, walk_op
from gluon.ir.rewrite import Rewriter, move
from gluon.ir.tags import CHOICE
from gluon.ir.types import TensorType
from gluon.ir.verify import function_site
from gluon.layouts import gf2
from gluon.nvidia import ops as nv
from gluon.passes.analysis.arrays import Arrays
from gluon.passes.analysis.axis import Axes
from gluon.passes.analysis.vectors import Facts
from gluon.passes.stages.ahead import Ahead, addressing_of, find_addressing
from gluon.passes.stages.registers import prefetch_in_levels, registers_of, within
from gluon.passes.stages.rings import noted
from gluon.passes.stages.selection import Selection, stages_of

_REGISTERS, _ONE_VECTOR = 256, 4  # of a thread
_FOR_TILES, _AHEAD = 13 / 16, 5 / 16  # of its registers: for all tiles, and for the next iteration's


def start_loads_early(module: Module, backend: Backend, options: Options) -> None:
    function = module.entry
    if not options.schedules or any(op.kind is ops.warp_specialize for op in function.body.walk()):
        return
    _divide_first(function.body)
    loops = [op for op in function.body.walk() if op.kind is ops.for_ and stages_of(op, options, backend.target) > 1]
    selection = Selection(function)
    if not (chosen := {loop: found for loop in loops if (found := selection.streams(loop))[0]}):
        return
    facts, cached = Axes(function).run(function), _cached(function, selection.arrays)
    most = min(options.maxnreg or _REGISTERS, 2048 // module.num_warps, _REGISTERS)
    rewriter, site = Rewriter(), function_site(module, function, backend.target)
    for loop in rewriter.walk(function.body):
        if loop not in chosen or _is_batched(loop, chosen[loop][0], facts):
            continue
        if cached.isdisjoint(chosen[loop][0]):
            registers = int(min(most * _AHEAD, most * _FOR_TILES - _working_registers(loop)))
            _stream(Builder(rewriter.block, site, loop.location), loop, *chosen[loop], facts, registers)
        elif loop is loops[-1]:
            _spare_caches(loop, cached)


def _is_batched(loop: Op, loads: list[Op], facts: Facts) -> bool:
    """ptxas unrolls a short loop that counts in ones, and then has the loads of several iterations in flight."""
    is_plain = all(op.kind is ops.load or is_pure(op) for op in loop.regions[0].ops[:-1])
    trades = any(op.kind in (ops.convert_layout, ops.gather) for op in loop.regions[0].ops)
    is_short = all(registers_of(load, facts) <= _ONE_VECTOR for load in loads)
    return is_plain and is_short and not trades and ops.constant_of(loop.operands[2]) == 1


def _spare_caches(last: Op, cached: set[Op]) -> None:
    """A row's last pass gives up its place in the caches, to the rows that other programs will read again."""
    for op in last.regions[0].ops:
        if (op in cached or op.kind is ops.store) and not any(op.attrs.values()):
            op.attrs["evict"] = "evict_first"


def _cached(function: Function, arrays: Arrays) -> set[Op]:
    """The loads of arrays that an earlier loop has read."""
    found, read = set[Op](), set[Value]()
    for op in function.body.ops:
        loads = [inner for inner in walk_op(op) if inner.kind is ops.load]
        found.update(load for load in loads if not read.isdisjoint(arrays.of(load)))
        read.update(array for load in loads if op.regions for array in arrays.of(load))
    return found


def _working_registers(loop: Op) -> int:
    """An estimate: what the loop carries, and its largest tile."""

    def size(value: Value) -> int:
        type = value.type
        return 1 << len(gf2.independent(type.linear["register"])) if isinstance(type, TensorType) else 0

    body = loop.regions[0]
    carried = sum(size(arg) for arg in body.args if isinstance(arg.type, TensorType) and not arg.type.dtype.is_ptr())
    return carried + max((size(value) for op in body.ops for value in op.results), default=0)


def _stream(b: Builder, loop: Op, loads: list[Op], movable: set[Op], facts: Facts, registers: int) -> None:
    """The next iteration's tiles go into registers. If they do not fit, or the loop stores, they go into the cache."""
    stores = any(op.kind.traits & Trait.WRITES_GLOBAL for op in loop.regions[0].walk())
    held = [] if stores else within(loads, registers, facts)
    direct = {op for op in movable if op.kind is not ops.load}
    if hinted := [op for op in loads if op not in held and find_addressing(loop.regions[0], [op], direct)]:
        _hint(b, loop, hinted, direct)
    prefetch_in_levels(b, loop, dict.fromkeys(held), movable, has_predicates=True)


def _hint(b: Builder, loop: Op, loads: list[Op], movable: set[Op]) -> None:
    body = loop.regions[0]
    ahead = Ahead(b, loop, addressing_of(body, loads, movable), masked=True)

    def issue() -> list[Value]:
        for load in loads:
            b(nv.prefetch, *ahead.arguments(load)[:2])
            CHOICE[load] = noted(load, "fetched into the cache one iteration ahead")
        return []

    with b.inside(Block()) as hints:
        following, _ = ahead.step(ahead.current(), list)
        ahead.step(following, issue)
    at = max(body.ops.index(load) for load in loads) + 1
    body.ops[at:at] = hints.ops


def _divide_first(body: Block) -> None:
    """A signed division of indices may check its dividends. ptxas would wait for the loads before that branch."""
    first = next((at for at, op in enumerate(body.ops) if not is_pure(op)), 0)
    late: set[Value] = set()
    divisions = []
    for op in takewhile(lambda op: is_pure(op) or op.kind is ops.load, body.ops[first:]):
        if op.kind is ops.load or not late.isdisjoint(op.operands):
            late.update(op.results)
        elif op.kind in (ops.divsi, ops.remsi) and isinstance(op.result.type, TensorType):
            divisions.append(op)
    if divisions and first:
        wanted, moved = {op.result for op in divisions}, list[Op]()
        for op in reversed(body.ops[first:]):
            if not wanted.isdisjoint(op.results):
                wanted.update(op.operands)
                moved.insert(0, op)
        move(body, moved, body.ops[first - 1])
