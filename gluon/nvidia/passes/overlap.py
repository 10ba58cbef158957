"""Lets wgmmas and TMA stores run on: each is waited for only where its result or its buffer is needed.

A wgmma whose result is only carried may stay in flight into the next iteration. The copies that refill a ring start
after the iteration's first wgmmas, so the tensor cores are busy while the threads compute addresses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gluon.ir import ops
from gluon.ir.backend import Options, Site
from gluon.ir.builder import Builder
from gluon.ir.declare import Effect, Trait
from gluon.ir.nodes import Block, Function, Op, Value
from gluon.ir.ops.pipeline import fetch
from gluon.ir.queries import CONTROL, LOOPS, effects, is_opaque, users_in, walk_op
from gluon.ir.rewrite import Rewriter, erase, handed, make
from gluon.ir.tags import BLOCKING, STAGES
from gluon.ir.types import SharedType
from gluon.nvidia import ops as nv
from gluon.passes.analysis.places import find_places
from gluon.passes.stages.rings import Rings

_WRITES = (Effect.WRITE, Effect.ASYNC_WRITE)
_LETS_GO = Trait.BARRIER | Trait.HANDS_OVER | Trait.REMOTE  # after these, others may write the operands


class _Flight(NamedTuple):
    mma: Op
    result: Value | None  # None once a later wgmma has taken it as its accumulator
    is_old: bool = False  # it is from the iteration before


class _Wait(NamedTuple):
    results: list[Value]
    pendings: int


def can_run_on(op: Op) -> bool:
    """fp8 products that are added up in runs wait for each run."""
    if op.kind is not nv.warpgroup_mma or op.attrs["is_async"]:
        return False
    return not (op["b"].type.dtype.is_fp8() and 0 < op.attrs["max_num_imprecise_acc"] <= op["b"].type.shape[0])


def _is_asked(loop: Op | None, options: Options) -> bool:
    return options.schedules or (loop is not None and (STAGES.get(loop) or 0) > 1)


def overlap_products(function: Function, site: Site, options: Options, rings: Mapping[Op, Rings], frugal: bool) -> bool:
    """Whether anything changed. If `frugal`, no buffer lives longer for it."""
    products = [op for op in function.body.walk() if op.kind is nv.warpgroup_mma]
    if not products or BLOCKING.get(function.body.terminator) or any(op.attrs["is_async"] for op in products):
        return False
    scheduler = _Scheduler(function, site, options, rings, frugal)
    scheduler.run(function.body)
    return any(op.attrs["is_async"] for op in products)


class _Scheduler(Rewriter):
    def __init__(
        self, function: Function, site: Site, options: Options, rings: Mapping[Op, Rings], frugal: bool
    ) -> None:
        super().__init__()
        self.site, self.options, self.rings, self.frugal = site, options, rings, frugal
        self.places, self.users = find_places(function), users_in(function.body)
        self.plans: dict[Op, _Wait] = {}  # by the operation that it precedes
        self.leaving: dict[Op, list[Value]] = {}  # the results of each loop that may still be in flight
        self.ending: set[Op] = set()  # the loops whose iterations leave nothing in flight
        self.issued: set[Op] = set()
        for op in (None, *function.body.walk()):
            for block in [function.body] if op is None else op.regions * (op.kind in CONTROL):
                loop = op if op and op.kind is ops.for_ else None
                if _is_asked(loop, options) and any(map(can_run_on, block.ops)):
                    self._schedule(block, loop)

    def _schedule(self, block: Block, loop: Op | None) -> None:
        waits, flying = self._plan(block, loop, [])
        if loop is not None:
            places = {end: index for index, end in enumerate(handed(block.terminator))}
            old = [_Flight(mma, end and block.args[1 + places[end]], True) for mma, end, _ in flying]
            self.leaving[loop] = [loop.results[places[end]] for _, end, _ in flying if end]
            if (rings := self.rings.get(loop)) and (refill := rings.refill):
                before = next((op for op in block.ops[rings.earliest_refill() :] if op in waits), block.terminator)
                is_held_up = rings.size.spare < 2 and any(map(self._needs_full_wait, old))
                if is_held_up and before is not block.terminator:  # it would wait for this iteration's products too
                    self.ending.add(loop)
                    old, self.leaving[loop] = [], []
                erase(block, set(refill))
                at = block.ops.index(before)
                block.ops[at:at] = refill
            waits, _ = self._plan(block, loop, old)
        self.plans |= waits
        self.issued.update(filter(can_run_on, block.ops))

    def _needs_full_wait(self, flight: _Flight) -> bool:
        """ptxas serializes all wgmmas if it reads a carried result that a wait with others pending has finished."""
        users = self.users[flight.result] if flight.is_old and flight.result else []
        return any(op.kind is not nv.warpgroup_mma or op["acc"] is not flight.result for op in users)

    def _plan(self, block: Block, loop: Op | None, flying: list[_Flight]) -> tuple[dict[Op, _Wait], list[_Flight]]:
        """The waits of a block, and what is in flight at its end. wgmmas finish in the order of their issue."""
        rings = self.rings.get(loop) if loop else None
        waits, refill = {}, set(rings.refill if rings else ())
        for op in block.ops:
            if op is block.terminator:
                needed = [
                    each
                    for each in flying
                    if loop is None or loop in self.ending or not self._may_be_carried(each, block)
                ]
            else:
                ages = range(rings.size.spare if rings and op in refill else 0)  # whose slots the refill spares
                earlier = (each for each in flying if each.is_old not in ages)
                needed = [each for each in earlier if self._reads(op, each) or self._disturbs(op, each)]
            if needed:
                done = flying.index(needed[-1]) + 1
                done = len(flying) if any(map(self._needs_full_wait, flying[:done])) else done
                waits[op] = _Wait([each.result for each in flying[:done] if each.result], len(flying) - done)
                flying = flying[done:]
            if can_run_on(op):
                flying = [each._replace(result=None) if each.result is op["acc"] else each for each in flying]
                flying.append(_Flight(op, op.result))
        return waits, flying

    def _roots(self, op: Op, wanted: Sequence[Effect]) -> set[Op]:
        views = (view for view, effect in effects(op) if effect in wanted)
        return {place.root for view in views for place in self.places.get(view, ())}

    def _reads(self, op: Op, flight: _Flight) -> bool:
        """Whether `op` needs the result in its registers. The assembler follows no wgmma into another loop."""
        if can_run_on(op) and flight.result is op["acc"]:
            return len(self.users[op.operands[2]]) > 1
        others = [inner for inner in walk_op(op) if inner is not op or not can_run_on(op)]
        is_foreign = any(inner.kind in LOOPS or inner.kind.queue == "wgmma" for inner in others)
        return is_foreign or any(flight.result in inner.operands for inner in walk_op(op))

    def _disturbs(self, op: Op, flight: _Flight) -> bool:
        """Whether `op` may write the operands, or let others do that."""
        operands = self._roots(flight.mma, [Effect.ASYNC_READ])
        for inner in walk_op(op):
            arrives = inner.kind in (nv.arrive_barrier, nv.arrive_per_warp) or inner.kind.traits & _LETS_GO
            if arrives or is_opaque(inner) or not operands.isdisjoint(self._roots(inner, _WRITES)):
                return True
        return False

    def _may_be_carried(self, flight: _Flight, body: Block) -> bool:
        mma, result, is_old = flight
        if is_old or (result and self.users[result].count(body.terminator) != 1):
            return False
        local = [root for root in self._roots(mma, [Effect.ASYNC_READ]) if root in body.ops]
        if any(self.frugal or root.kind is fetch for root in local):
            return False
        return isinstance(mma["a"].type, SharedType) or not _is_made_early(mma["a"], body)

    def run(self, block: Block) -> None:
        for op in self.over(block):
            if op in self.plans:
                self.insert(self._wait(self.plans[op], op))
                self.replaced.apply(op)
            if op in self.issued:
                op.attrs["is_async"] = True
            for region in op.regions:
                self.run(region)
            if self.leaving.get(op):
                self.insert(op, self._wait(_Wait(self.leaving[op], 0), op))
                self.replace(op)

    def _wait(self, wait: _Wait, near: Op) -> Op:
        b = Builder(Block(), self.site, near.location)
        op = b.create(nv.warpgroup_mma_wait, wait.results, pendings=wait.pendings)
        self.replaced.update(zip(wait.results, op.results))
        return op


def _is_made_early(value: Value, body: Block) -> bool:
    """Whether an iteration could write these registers before it has waited for any wgmma of its own."""
    own, pending, seen = set(body.ops), [value], set()
    while pending:
        if (op := pending.pop().op) is not None and op in own and op not in seen:
            if op.kind is nv.warpgroup_mma:
                return False
            seen.add(op)
            pending += op.operands
    return bool(seen) or value in body.args


def overlap_stores(function: Function, options: Options) -> bool:
    """In a loop, a TMA store is waited for just before its buffer is filled again. Gives whether any was."""
    rewriter, users, changed = Rewriter(), users_in(function.body), False
    for loop in rewriter.walk(function.body):
        if loop.kind is ops.for_ and _is_asked(loop, options):
            body = loop.regions[0].ops
            stores = [at for at, op in enumerate(body) if op.kind.queue == nv.tma_store_wait.queue]
            triples = [body[at - 1 : at + 2] for at in stores[::2]]
            if triples and all(_is_whole_store(triple, users) for triple in triples):
                for at, (buffer, store, wait) in zip(stores[::2], triples):
                    body[at - 1 : at + 2] = wait, buffer, store
                rewriter.insert_after(make(nv.tma_store_wait, [], None, wait.location, **wait.attrs))
                changed = True
    return changed


def _is_whole_store(triple: list[Op], users: Mapping[Value, list[Op]]) -> bool:
    if [op.kind for op in triple[::2]] != [ops.local_alloc, nv.tma_store_wait]:
        return False
    return users[triple[0].result] == triple[1:2] and triple[2].attrs == {"pendings": 0, "writes": False}
