"""Loads into registers, one iteration ahead.

load the first
for ...:
    store the products' operands to shared memory; load the next; multiply
"""

from __future__ import annotations

from gluon.ir import ops
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.rewrite import Rewriter, prepend
from gluon.ir.tags import CHOICE
from gluon.ir.types import SharedType, TensorType, element
from gluon.layouts import gf2
from gluon.passes.analysis.vectors import Facts, equal_bits, hoped_width
from gluon.passes.stages.ahead import Ahead, addressing_of, carry
from gluon.passes.stages.rings import noted, read_from

_FEW = 8  # elements of a thread


def _elements(load: Op, facts: Facts) -> int:
    """Those that a thread loads. It loads equal ones once."""
    type = load.result.type
    if not isinstance(type, TensorType):
        return 1
    same = equal_bits(type.shape, facts[load.result])
    return 1 << len(gf2.Basis(base & ~same for base in type.linear["register"]))


def registers_of(load: Op, facts: Facts) -> int:
    return -(-_elements(load, facts) * element(load.result.type).itemsize // 4)


def _is_packed(load: Op, facts: Facts) -> bool:
    """Whether many narrow elements arrive one by one. A loop carries them packed, so it would wait for them at once."""
    itemsize = element(load.result.type).itemsize
    return _elements(load, facts) > _FEW and hoped_width(load["ptr"], load["mask"], facts) * itemsize < 4


def within(loads: list[Op], registers: int, facts: Facts) -> list[Op]:
    """Those that can run ahead in so many registers of a thread, the smallest first."""
    chosen = set()
    for load in sorted(loads, key=lambda load: registers_of(load, facts)):
        if not _is_packed(load, facts) and (registers := registers - registers_of(load, facts)) >= 0:
            chosen.add(load)
    return [load for load in loads if load in chosen]


def prefetch_in_levels(
    b: Builder, loop: Op, loads: dict[Op, SharedType | None], movable: set[Op], has_predicates: bool
) -> list[Op]:
    """Indices first. Each level runs those before it ahead once more, so no load waits for its index.

    Gives the operations that the last level has added to the loop. `movable` gains those of all.
    """
    body, added = loop.regions[0], []
    indices = set(addressing_of(body, list(loads), movable).ops)
    for level in filter(None, ([op for op in loads if op in indices], [op for op in loads if op not in indices])):
        masked = has_predicates or all(load["mask"] for load in level)
        before, ahead = set(body.ops), Ahead(b, loop, addressing_of(body, level, movable), masked)
        added = _prefetch(ahead, {load: loads[load] for load in level})
        movable |= set(body.ops) - before
    return added


def _prefetch(ahead: Ahead, loads: dict[Op, SharedType | None]) -> list[Op]:
    """A load with a buffer goes through it, which frees its registers for the next."""
    b, loop, body = ahead.b, ahead.loop, ahead.loop.regions[0]

    def issue() -> list[Value]:
        copies = [ahead.repeat(load) for load in loads]
        for copy, load in zip(copies, loads):
            CHOICE[copy] = noted(load, "fetched into registers one iteration ahead")
        return [copy.result for copy in copies]

    state, firsts = ahead.step(ahead.start(), issue)
    tiles = {load: Value(load.result.type, name=load.result.name) for load in loads}
    args = [Value(value.type) for value in state]
    with b.inside(Block()) as head:
        views = {load: b(ops.local_alloc, tiles[load], result=type) for load, type in loads.items() if type}
        following, nexts = ahead.step(args, issue)
    carry(loop, [*args, *tiles.values()], [*state, *firsts], [*following, *nexts])
    rewriter = Rewriter()
    for op in rewriter.walk(body):
        if op in tiles and op not in views:
            rewriter.replace(op, [tiles[op]])
    read_from(body, views, b)
    prepend(body, *head.ops)
    return head.ops
