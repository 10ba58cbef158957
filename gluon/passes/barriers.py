"""Inserts the barriers that keep the threads of a partition in step. docs/barriers.md states the rules.

Each operation meets the accesses that are pending since the last barrier, and leaves accesses of its own. A loop is
settled once, on its own; what is pending before it is then met by one barrier outside, not one in every trip.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gluon.ir import ops
from gluon.ir.declare import Effect, Trait
from gluon.ir.nodes import Block, Module, Op, Value
from gluon.ir.types import SharedType
from gluon.passes.allocation import SharedMemory
from gluon.passes.editing import LOOPS, effects, make
from gluon.passes.in_flight import ASYNC

MANUAL = "glx.manual"
REASON = "glx.reason"
EXTENT = "glx.extent"  # (start, end) of an allocation in another memory than shared, in any unit; else it may be all
_GLOBAL = Trait.READS_GLOBAL | Trait.WRITES_GLOBAL
_EVERYTHING = 1 << 62

READ, WRITE, SIGNAL = 1, 2, 4
FENCED = 8  # stores that each thread has released to the asynchronous units, but only its own
# For each effect: what it leaves pending, and the pending modes that it must not overtake
_MODES = {
    Effect.READ: (READ, WRITE),
    Effect.WRITE: (WRITE, READ | WRITE | SIGNAL),
    Effect.SIGNAL: (SIGNAL, WRITE),
    Effect.ASYNC_READ: (READ, WRITE | FENCED),
    Effect.ASYNC_WRITE: (WRITE, READ | WRITE | SIGNAL | FENCED),
}


class Access(NamedTuple):
    """`modes` is one mode if the access is pending, and those that it conflicts with if it is about to happen."""

    space: Any  # a class of memory types, or a name
    start: int
    end: int
    modes: int
    elected: bool = False


ACTIVE = Access("threads", 0, 1, WRITE)  # anything that threads other than the elected one may still be doing
ENTRY = Access("entry", 0, 0, 0)  # stands for whatever was pending before the loop
Accesses = dict[Access, Op]


class Event(NamedTuple):
    """One operation, or a whole loop: what it does before any barrier of its own, and what it does after."""

    meets: Accesses
    synchronizes: bool
    leaves: Accesses


def insert_barriers(module: Module, shared: SharedMemory) -> None:
    _Partition(module.entry.body, shared).run(module.entry.body, {}, None)


def _conflict(pending: Accesses, meets: Accesses) -> tuple[Access, Op, Op] | None:
    for (space, start, end, modes, elected), later in meets.items():
        for old, earlier in pending.items():
            if old.modes & modes and old.start < end and start < old.end and old.space == space:
                if not (elected and old.elected):
                    return old, earlier, later
    return None


def _own_ops(block: Block) -> Iterator[Op]:
    """Those that the same threads run: all but the workers'."""
    stack = [block]
    while stack:
        for op in stack.pop().ops:
            yield op
            stack += op.regions[:1] if op.kind is ops.warp_specialize else op.regions


class _Partition:
    def __init__(self, body: Block, shared: SharedMemory) -> None:
        self.ops = list(_own_ops(body))
        self.shared = shared
        self.events: dict[Op, Event] = {}
        self.stored: list[Access] | None = None

    def run(self, block: Block, pending: Accesses, exposed: Accesses | None) -> Accesses:
        old, block.ops = block.ops, []
        for op in old:
            kind = op.kind
            if kind is ops.if_:
                then = self.run(op.regions[0], dict(pending), exposed)
                pending = then | self.run(op.regions[1], pending, exposed)
            elif kind in LOOPS or not kind.pure or op in self.shared.of:
                event = self.events.get(op) or self.events.setdefault(op, self._event(op))
                if hazard := _conflict(pending, event.meets):
                    reason = {REASON: self._explain(*hazard)}
                    block.ops.append(make(ops.barrier, [], None, hazard[2].location, reason))
                    pending = {}
                if exposed is not None and ENTRY in pending:
                    exposed |= event.meets
                if event.synchronizes:
                    pending = {}
                pending |= event.leaves
            block.ops.append(op)
        return pending

    def _event(self, op: Op) -> Event:
        if op.kind in LOOPS:
            return self._loop(op)
        if op.kind is ops.warp_specialize:
            self.run(op.regions[0], {}, None)
            for worker in op.regions[1:]:
                _Partition(worker, self.shared).run(worker, {}, None)
        meets: list[Access] = []
        leaves: list[Access] = []
        traits = op.kind.traits
        elected = bool(traits & Trait.ELECTED)
        active = traits & (_GLOBAL | Trait.COMPLETES | Trait.FENCE)
        for value, effect in effects(op):
            if effect is not Effect.KEEP:
                own, conflicts = _MODES[effect]
                meets += self._accesses(value, conflicts, elected)
                # A barrier does nothing for an access in flight. It becomes pending at the wait for it.
                leaves += () if effect in ASYNC else self._accesses(value, own, elected)
                active = True
        if traits & Trait.WRITES_GLOBAL:
            meets.append(Access("global", 0, 1, READ))
        if traits & Trait.SPEAKS_FOR_ALL:
            meets.append(ACTIVE)
        if traits & Trait.COMPLETES:
            leaves += self._completed(op)
        if traits & Trait.FENCE:
            leaves += self._stored()
        scratch = None if traits & Trait.ALLOCATES else self.shared.of.get(op)
        if scratch:
            span = SharedType, scratch.offset, scratch.offset + scratch.size
            meets.append(Access(*span, READ | WRITE | SIGNAL))
            if not traits & Trait.BARRIER:
                leaves += [Access(*span, READ), ACTIVE]
        if active and not elected:
            leaves.append(ACTIVE)
        manual = op.tags is not None and MANUAL in op.tags and not scratch
        synchronizes = bool(scratch or traits & Trait.BARRIER)
        return Event({} if manual else dict.fromkeys(meets, op), synchronizes, dict.fromkeys(leaves, op))

    def _loop(self, loop: Op) -> Event:
        """The first trip places the barriers that a trip needs by itself, and the second those between trips."""
        pending: Accesses = {}
        for _ in range(2):
            exposed: Accesses = {}
            pending[ENTRY] = loop
            if loop.kind is ops.while_:
                pending = self.run(loop.regions[0], pending, exposed)
                leaves = dict(pending)
            pending = self.run(loop.regions[-1], pending, exposed)
        if loop.kind is ops.for_:
            leaves = pending | {ENTRY: loop}  # it may make no trip
        return Event(exposed, leaves.pop(ENTRY, None) is None, leaves)

    def _accesses(self, view: Value, modes: int, elected: bool = False) -> list[Access]:
        found = []
        for root, start, end, _ in self.shared.liveness.places.get(view, ()):
            if buffer := self.shared.of.get(root):
                start, end = buffer.offset + start, buffer.offset + end
            else:
                start, end = (root.tags or {}).get(EXTENT, (0, _EVERYTHING))
            found.append(Access(type(view.type), start, end, modes, elected))
        return found

    def _completed(self, wait: Op) -> Iterator[Access]:
        """Each thread knows only that its own share of these accesses is over."""
        for op in self.shared.liveness.in_flight.at.get(wait, ()):
            for value, effect in effects(op):
                if effect in ASYNC:
                    yield from self._accesses(value, _MODES[effect][0])
            if op.kind.traits & _GLOBAL:
                yield Access("global", 0, 1, READ)

    def _stored(self) -> list[Access]:
        """All that a fence may release. Barriers before the fence change nothing about that."""
        if self.stored is None:
            self.stored = [
                access
                for op in self.ops
                if not op.kind.traits & Trait.ELECTED
                for value, effect in effects(op)
                if effect is Effect.WRITE or effect is Effect.ASYNC_WRITE
                for access in self._accesses(value, FENCED)
            ]
        return self.stored

    def _explain(self, pending: Access, earlier: Op, later: Op) -> str:
        first, second = (f"{op.kind.called} at line {op.location.line}" for op in (earlier, later))
        memory = "shared memory" if pending.space is SharedType else "memory"
        if pending is ACTIVE:
            return f"one thread does {second} for all, so all must be past {first}"
        if pending.modes == FENCED:
            return f"{second} needs the stores of all threads, and {first} releases only each thread's own"
        if earlier.kind.traits & Trait.COMPLETES:
            return f"{second} uses {memory} for which {first} has waited only on each warp's own behalf"
        did = {READ: "reading", WRITE: "writing", SIGNAL: "signalling"}[pending.modes]
        return f"{second} uses {memory} that other threads may still be {did} in {first}"
