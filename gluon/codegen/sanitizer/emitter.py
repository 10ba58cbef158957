"""An emitter whose warps can leave the kernel at any check and at any wait.

A trap would cost the process its GPU. So the warp that finds a fault jumps to a routine that writes the report, sets
the stop word and returns. Every wait looks at that word now and then, and takes the same way out.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from gluon.codegen.probes import cluster_index, rank
from gluon.codegen.sanitizer.accesses import Check, Machine, checks_of, poison
from gluon.codegen.values import FALSE, TRUE, Reg, Tile, const, i32
from gluon.ir import ops
from gluon.ir.declare import Effect, Trait
from gluon.ir.nodes import Block, Op
from gluon.ir.ops.probes import PEERS
from gluon.ir.queries import effects
from gluon.layouts import gf2
from gluon_runtime.probes import formats

_POLLS = 64  # between two looks at the stop word, which take a trip to L2 each
NOTHING = const("i64", 0)


class Sanitizer(Machine):
    """A vendor's class derives from this and from its plain emitter, and replaces the waits that nothing can end."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.op = self.function.body.terminator  # the one that is being lowered
        self.report = self.unit.probes.parameter(formats.REPORT)
        self._fault, self._seen = self.variable("i32"), self.variable("i64")  # 1 + the probe that this thread failed
        self._place, self._iterations = self.variable("i32"), self.variable("i32")
        self.divergent_regions = 0  # the enclosing combiners and mapped functions, in which lanes may diverge
        self._has_noted = False
        self._exits: dict[tuple[Any, ...], str] = {}

    # Checks

    def lower_op(self, op: Op) -> None:
        outer, self.op = self.op, op
        self.debug = self.unit.line_info(op, self.subprogram, self.partition)
        checks = checks_of(self, op)
        if checks and self.divergent_regions:
            self._lower_unless(op, checks)
        else:
            for check in checks:
                self.stop_if(self.in_any_lane(check.fails), partial(self._note, check))
            self.divergent_regions += bool(op.kind.traits & Trait.ISOLATED)
            super().lower_op(op)
            self.divergent_regions -= bool(op.kind.traits & Trait.ISOLATED)
        poison(self, op)
        if self._has_noted and not self.divergent_regions:
            self._has_noted = False
            self.stop_if(self.in_any_lane(self.compare("ne", self.load("i32", self._fault), 0)))
            self.store(i32(0), self._fault)  # tells LLVM that no register need hold it
        if op.kind.traits & Trait.BLOCKS and op.kind.traits & Trait.READS_GLOBAL:
            self.heed()
        self.op = outer

    def _lower_unless(self, op: Op, checks: Sequence[Check]) -> None:
        """A single lane cannot leave. It skips the access, and its warp stops once it is together again."""

        def skip() -> Tile:
            for check in checks:
                self._note(check)
            return [Reg(self.part_types(result.type)[0], "zeroinitializer") for result in op.results]

        def access() -> Tile:
            super(Sanitizer, self).lower_op(op)
            return [self.tiles[result][0] for result in op.results]

        self._has_noted = True
        values = self.choose(reduce(self.or_, (check.fails for check in checks)), skip, access)
        self.tiles.update((result, [value]) for result, value in zip(op.results, values))

    def _probe(self, kind: str, name: str, **facts: Any) -> Reg:
        return i32(1 + self.unit.probes.number(kind, name, self.op.location, self.partition, **facts))

    def _note(self, check: Check) -> None:
        """A thread keeps its first fault."""
        fault, seen = self.load("i32", self._fault), self.load("i64", self._seen)
        is_first = self.all_of(check.fails, self.compare("eq", fault, 0))
        self.store(self.select(is_first, self._probe(check.kind, check.name, **check.facts), fault), self._fault)
        self.store(self.select(is_first, check.seen, seen), self._seen)

    def fail(self, op: Op, message: str) -> None:
        self._has_noted = True
        self._note(Check(TRUE, NOTHING, "assert", message, {}))

    def trap(self, message: str) -> None:
        self.fail(self.op, message)

    # Looking out for the faults of others

    def lower_block(self, block: Block, args: Sequence[Tile] = ()) -> list[Tile]:
        """CTAs that start after a fault end at once. So does a `while` loop, which may wait for the culprit."""
        is_test = block.terminator.kind is ops.condition
        if block is self.function.body:
            self.heed()
        elif is_test and not self.divergent_regions:
            self.store(count := self._counted(self.load("i32", self._iterations)), self._iterations)
            self.when(self.compare("eq", count, 0), self.heed)
        results = super().lower_block(block, args)
        if is_test and self.divergent_regions:
            results[0] = [self.and_(results[0][0], self.compare("eq", self.load("i32", self._fault), 0))]
        return results

    def _counted(self, count: Reg) -> Reg:
        return self.and_(self.add(count, 1), _POLLS - 1)

    @contextmanager
    def at_own_site(self, purpose: str) -> Iterator[None]:
        """For our own accesses, which the emulator and the auditor must not take for those of any operation."""
        saved, end = self.debug, self.function.body.terminator
        self.debug = self.unit.line_info(end, self.subprogram, f"the sanitizer's {purpose}")
        yield
        self.debug = saved

    def _stop_word(self) -> Reg:
        return self.effect("i32", f"load atomic i32, {self.report} {self.gpu_scope} monotonic, align 4", self.report)

    def may_go_on(self) -> Reg:
        return self.compare("eq", self._stop_word(), 0)

    def _must_stop(self) -> Reg:
        with self.at_own_site("stop word"):
            return self.not_(self.may_go_on())

    def heed(self) -> None:
        self.stop_if(self.in_any_lane(self._must_stop()))

    def ticks(self) -> Reg:
        return self.resize(self.lshr(self.nanoseconds(), gf2.log2(formats.TICK)), "i32")

    def ticks_in(self, parameter: str) -> Reg:
        return self.resize(self.unit.probes.parameter(parameter), "i32")

    def wait_until(self, is_over: Callable[[], Reg], kind: str, seen: Callable[[], Reg], timed: bool = True) -> None:
        """Polls with the whole warp. `seen` gives what the report is to say of the wait."""
        views = [view for view, effect in effects(self.op) if effect is Effect.SIGNAL]
        buffers = tuple(self.plan.shared.buffers.index(root) for view in views for root in self.plan.shared.roots(view))
        probe = self._probe(kind, self.op.kind.called, peers=PEERS.get(self.op) or (), buffers=buffers)

        def look(since: Reg) -> Tile:
            is_late = FALSE
            if timed:  # The clock starts at the first look, so a short wait never reads it.
                now = self.or_(self.ticks(), 1)
                since = self.select(self.compare("eq", since, 0), now, since)
                is_late = self.compare("ugt", self.sub(now, since), self.ticks_in(formats.LIMIT))

            def note() -> None:
                self.store(probe, self._place)
                self.store(self.select(is_late, probe, i32(0)), self._fault)
                self.store(seen(), self._seen)

            self.stop_if(self.in_any_lane(self.or_(is_late, self._must_stop())), note)
            return [since]

        def again(state: Tile) -> Tile:
            self.pause()
            count, since = self._counted(state[0]), state[1]
            return [count, *self.choose(self.compare("eq", count, 0), lambda: look(since), lambda: [since])]

        def test(state: Tile) -> tuple[Reg, Tile]:
            return self.in_any_lane(self.not_(is_over())), state

        self.loop([i32(0), i32(0)], test, again, self.unit.never_unrolled())

    def wait_for_phase(self, is_over: Callable[[], Reg], offset: Reg, parity: Reg) -> None:
        """Of the mbarrier at `offset`."""
        self.wait_until(is_over, "mbarrier", lambda: self.resize(self.or_(offset, self.and_(parity, 1)), "i64"))

    # Leaving

    def stop_if(self, condition: Reg, note: Callable[[], None] | None = None, *context: Any) -> None:
        """`condition` is the same in all lanes. `note` runs on the way out, and `context` goes to `wind_down`."""
        leaving, staying = self.new_label(), self.new_label()
        self.fork(self.call("i1", "llvm.expect.i1", condition, FALSE), leaving, staying)
        self.start(leaving)
        with self.scope():
            self.free_registers()
            self.store(self._probe("place", self.op.kind.called), self._place)
            if note:
                note()
        key = self.exit_context(*context)
        self.jump(self._exits.get(key) or self._exits.setdefault(key, self.new_label()))
        self.start(staying)

    def leave(self) -> None:
        """Ends the kernel's code, and adds a routine for each way to stop."""
        super().leave()
        self.debug = self.unit.line_info(self.function.body.terminator, self.subprogram, "")
        for context, label in self._exits.items():
            self.start_apart(label)
            self.drain()
            self._write_report()
            self.wind_down(*context)
            super().leave()

    def _write_report(self) -> None:
        fault, seen, place = self.load("i32", self._fault), self.load("i64", self._seen), self.load("i32", self._place)
        own = self.or_(self.resize(cluster_index(self), "i32"), 1 << 31)

        def write(offset: Reg, *values: Reg) -> None:
            """Each field is aligned to its size."""
            start, at = self.advance(self.report, offset), 0
            for value in values:
                at += -at % (size := int(value.type[1:]) // 8)
                self.store(value, self.advance(start, i32(at)))
                at += size

        def claim() -> None:
            code = f"cmpxchg {self.report}, i32 0, {own} {self.gpu_scope} monotonic monotonic, align 4"
            before = self.fields(self.effect("{i32, i1}", code, self.report, own), ["i32", "i1"])[0]
            ids = [*map(self.program_id, range(3)), self.resize(rank(self), "i32")]
            is_first = self.compare("eq", before, 0)
            self.when(is_first, lambda: write(i32(formats.FAULT_AT), fault, self.thread_in_cta(), seen, *ids))

        failed = self.ballot(has_failed := self.compare("ne", fault, 0))
        below = self.sub(self.shl(const(failed.type, 1), self.resize(self.lane, failed.type)), 1)
        self.when(self.and_(has_failed, self.compare("eq", self.and_(failed, below), 0)), claim)  # the lowest lane
        self.warp_barrier()
        warp = self.add(self.mul(self.resize(rank(self), "i32"), formats.MOST_WARPS), self.warp_in_cta())
        speaks = self.all_of(self.compare("eq", self._stop_word(), own), self.compare("eq", self.lane, 0))
        self.when(speaks, lambda: write(self.add(self.mul(warp, formats.PLACE.size), formats.PLACES_AT), place, seen))

    def exit_context(self, *given: Any) -> tuple[Any, ...]:
        """The arguments of `wind_down` for a warp that stops here. Places with equal ones share a routine."""
        return ()

    def wind_down(self, *context: Any) -> None:
        """What a warp owes the others before it returns."""

    def free_registers(self) -> None:
        """The first thing on each way out: waits for the asynchronous work that writes registers."""

    def pause(self) -> None:
        """Between two polls."""

    # What a vendor supplies

    def in_any_lane(self, condition: Reg) -> Reg:
        return self.compare("ne", self.ballot(condition), 0)

    @abstractmethod
    def ballot(self, condition: Reg) -> Reg:
        """A bit for each lane of the warp."""

    @abstractmethod
    def warp_barrier(self) -> None: ...

    @abstractmethod
    def drain(self) -> None:
        """Waits for the asynchronous work of this warp, as far as it can be waited for without an mbarrier."""

    @abstractmethod
    def add_to_word(self, word: Reg, amount: Reg, scope: str) -> Reg:
        """An atomic that releases and acquires, in shared or global memory. The scope is "cta" or "gpu"."""

    @abstractmethod
    def read_word(self, word: Reg, scope: str) -> Reg:
        """A load that acquires."""
