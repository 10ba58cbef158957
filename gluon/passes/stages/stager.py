"""Decides how each load of a loop runs ahead, and how many stages fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from gluon.core.errors import CompilationError
from gluon.core.location import Location
from gluon.ir import ops
from gluon.ir.backend import Backend, Options, Target
from gluon.ir.builder import Builder
from gluon.ir.nodes import Function, Module, Op, Value, clone_function
from gluon.ir.ops.pipeline import fetch
from gluon.ir.products import is_by_columns
from gluon.ir.rewrite import Rewriter
from gluon.ir.tags import FRUGAL, WARNING
from gluon.ir.types import SharedType, TensorType
from gluon.ir.verify import function_site
from gluon.layouts.choose import shared_layout_for
from gluon.layouts.ragged import is_ragged
from gluon.passes import allocate_shared, clean_up
from gluon.passes.analysis.axis import Axes
from gluon.passes.analysis.vectors import Facts, vector_width
from gluon.passes.layout.costs import LEAST_COPY
from gluon.passes.layout.forwarding import permuted_type
from gluon.passes.stages.ahead import Ahead, addressing_of
from gluon.passes.stages.prefill import fill_for_next_tile, fill_while_loading
from gluon.passes.stages.registers import prefetch_in_levels, within
from gluon.passes.stages.rings import Copies, Rings, Size
from gluon.passes.stages.selection import Selection, is_product, is_scheduled, stages_of, trips_of

_ENOUGH_CTAS = 4  # on a multiprocessor
_FLIP = (1, 0)


@dataclass
class Allowance:
    most: int  # stages
    frugal: bool  # whether to spend the least memory on them
    narrow: set[Location]  # the loads whose copies have turned out too narrow


def attempt(module: Module, change: Callable[[], bool]) -> bool:
    """Lets `change` work on a copy of the kernel, which stays if it gives True."""
    entry = module.entry
    module.functions[entry.name] = trial = clone_function(entry)
    if not change():
        module.functions[entry.name] = entry
    return module.entry is trial


def fits(module: Module, backend: Backend) -> bool:
    """Also has conversions take less memory, if more CTAs then fit a multiprocessor."""
    try:
        shared = allocate_shared(module, backend)
    except CompilationError:  # shared memory ran out. Any other error comes up again without stages
        return False
    scratch = {op: buffer.size for op, buffer in shared.of.items() if op.kind is ops.convert_layout}
    if (now := resident(shared.size, backend.target)) < resident(shared.size - sum(scratch.values()), backend.target):
        for op in scratch:
            FRUGAL[op] = True
        pays = resident(allocate_shared(module, backend).size, backend.target) > now
        for op in scratch:
            FRUGAL[op] = pays
    return True


def resident(size: int, target: Target) -> int:
    """How many CTAs with this much shared memory fit a multiprocessor, as far as that matters."""
    whole = target.multiprocessor
    return min(whole.shared // max(size + whole.reserved_shared, 1), _ENOUGH_CTAS) if whole else 1


def stage_loops(module: Module, backend: Backend, options: Options, stager: type[Stager]) -> None:
    """Tries fewer and fewer stages until they fit."""
    if is_scheduled(module.entry) or module.num_ctas > 1:
        return
    loops = [op for op in module.entry.body.walk() if op.kind is ops.for_]
    if not loops and not any(map(is_product, module.entry.body.walk())):
        return
    wanted, narrow = max((stages_of(loop, options, backend.target) for loop in loops), default=1), set[Location]()
    for most, frugal in product(range(max(wanted, 1), 0, -1), (False, True)):
        known, allowance = -1, Allowance(most, frugal, narrow)
        while known < (known := len(narrow)):
            if attempt(module, lambda: stager(module, backend, options, allowance).run()):  # noqa: B023
                return


def is_wide(access: Op, facts: Facts, least: int = LEAST_COPY) -> bool:
    return vector_width(access["ptr"], access["mask"], facts) * access["ptr"].type.dtype.element_ty.itemsize >= least


class Stager(Rewriter):
    """One attempt at giving stages to the loops of the module's entry."""

    has_predicates: ClassVar[bool] = True  # or a mask may cost a branch for each instruction

    def __init__(self, module: Module, backend: Backend, options: Options, allowance: Allowance) -> None:
        super().__init__()
        self.module, self.backend, self.options, self.allowance = module, backend, options, allowance
        self.function: Function = module.entry
        self.site = function_site(module, self.function, backend.target)
        self.selection = Selection(self.function)
        self.users = self.selection.users
        self.rings: dict[Op, Rings] = {}
        self.prefetches: dict[Op, list[Op]] = {}  # in each loop, what loads the next tiles into registers
        self.changed = False
        self._facts: Facts | None = None

    # What a vendor decides

    def ring_buffer(self, load: Op) -> SharedType | None:
        """Where an asynchronous copy would put the tile, if the chip can do the load that way."""
        return None

    def register_buffer(self, load: Op) -> SharedType | None:
        """The buffer that a tile goes through after it has arrived in registers, if any."""
        return None

    def spare_registers(self, loop: Op) -> int:
        """Of a thread, for loads that run ahead."""
        return 16

    def ways(self, buffers: dict[Op, SharedType]) -> list[Copies]:
        return [Copies(buffers)]

    def ring_size(self, loop: Op, buffers: dict[Op, SharedType], count: int) -> Size:
        """A ring that only threads read can do with a slot less, which pays if more CTAs then fit a multiprocessor."""
        tight = frozenset(load for load in buffers if load.kind is not fetch and not self.stores_of(load.result))
        taken, target = self.bytes_of(loop, buffers, count), self.site.target
        saved = sum(buffers[load].nbytes for load in tight)
        if not self.allowance.frugal and resident(taken - saved, target) == resident(taken, target):
            return Size(count - 1)
        return Size(count - 1, 0) if len(tight) == len(buffers) else Size(count - 1, 1, tight)

    def finish(self) -> None:
        """Schedules the products, once the loads run ahead."""

    def after_cleaning(self) -> None:
        """Looks at the loops as they will stay."""

    def can_copy(self, copy: Op, facts: Facts) -> bool:
        return is_wide(copy, facts)

    # The rest

    @property
    def facts(self) -> Facts:
        """Of the kernel as it was."""
        assert self._facts is not None
        return self._facts

    def stages(self, loop: Op) -> int:
        return stages_of(loop, self.options, self.site.target)

    def run(self) -> bool:
        """Whether the result fits."""
        loops = [op for op in self.function.body.walk() if op.kind is ops.for_]
        chosen = {loop: found for loop in loops if self.stages(loop) > 1 and (found := self.selection.loads(loop))[0]}
        nests = {loop: nest for loop in loops if not self.allowance.frugal and (nest := self.selection.around(loop))}
        self._facts = Axes(self.function).run(self.function) if chosen else None
        for loop in self.walk(self.function.body):
            if loop in chosen:
                self._stage(loop, *chosen[loop])
        if any(rings.nbytes > self.site.target.shared_bytes for rings in self.rings.values()):
            return False
        for loop in self.walk(self.function.body) if nests else ():
            if loop in nests and (rings := self.rings.get(nests[loop][0])):
                fill_for_next_tile(Builder(self.block, self.site, loop.location), loop, rings, nests[loop][1])
        self.finish()
        if self.changed:
            clean_up(self.module, self.site.target)
            self.after_cleaning()
        return not self.changed or (self._copies_are_wide() and fits(self.module, self.backend))

    def _copies_are_wide(self) -> bool:
        """The analysis may know less of a carried value than of the loop's own counter, so they are checked again."""
        copies = [op for op in self.function.body.walk() if op.kind is ops.async_copy_global_to_shared]
        facts = Axes(self.function).run(self.function) if copies else {}
        narrow = {op.location for op in copies if not self.can_copy(op, facts)}
        self.allowance.narrow.update(narrow)
        return not narrow

    def _stage(self, loop: Op, loads: list[Op], movable: set[Op]) -> None:
        wanted, body = self.stages(loop), loop.regions[0]
        count = min(wanted, self.allowance.most)
        if count < wanted:
            WARNING[loop] = f"{wanted} stages do not fit in shared memory, so this loop has {count}"
        if count == 1:
            return
        indices = set(addressing_of(body, loads, movable).ops)
        copied = (load for load in loads if load not in indices and load.location not in self.allowance.narrow)
        buffers = {load: type for load in copied if (type := self.ring_buffer(load))}
        b, start = Builder(self.block, self.site, loop.location), len(self.block.ops)
        others = [load for load in loads if load not in buffers and load.kind is not fetch]
        early = within(others, self.spare_registers(loop), self.facts)
        through = {load: None if load in indices else self.register_buffer(load) for load in early}
        if early:
            self.prefetches[loop] = prefetch_in_levels(b, loop, through, movable, self.has_predicates)
        if buffers:
            masked = all(load.kind is ops.load for load in buffers)
            ahead = Ahead(b, loop, addressing_of(body, list(buffers), movable), masked)
            note = f"fetched in {count} stages" + f", since {wanted} do not fit" * (count < wanted)
            trips = trips_of(loop) or count
            size = Size(trips, 0, repeats=False) if trips < count else self.ring_size(loop, buffers, count)
            self.rings[loop] = Rings(ahead, self.ways(buffers), size, note)
            self.insert_after(*self.rings[loop].build())
            self.rings[loop].prefill = self.block.ops[start:]
            fill_while_loading(self.block, start)
        self.changed |= bool(early or buffers)

    def bytes_of(self, loop: Op, buffers: dict[Op, SharedType], slots: int) -> int:
        """An estimate of the shared memory that the loop takes, with rings of so many slots."""
        staged = {op.result for load in buffers for op, _ in self.stores_of(load.result)}
        used = {value for op in loop.regions[0].ops for value in op.operands} - staged
        others = (value.type for value in used if value.op and value.op.kind is ops.local_alloc)
        return sum(type.nbytes for type in others) + slots * sum(type.nbytes for type in buffers.values())

    def stores_of(self, tile: Value) -> list[tuple[Op, bool]]:
        """The allocations that take a tile, and for each whether it takes the transpose."""
        return [(op, flipped) for op, flipped in self.ends_of(tile) if op.kind is ops.local_alloc]

    def ends_of(self, tile: Value, flipped: bool = False) -> list[tuple[Op, bool]]:
        """The users of a tile and of its transposes."""
        found = []
        for op in self.users[tile]:
            is_flip = op.kind is ops.trans and op.attrs["order"] == _FLIP
            found += self.ends_of(op.result, not flipped) if is_flip else [(op, flipped)]
        return found

    def usual_buffer(self, tile: TensorType) -> SharedType | None:
        """One that keeps each thread's neighbouring elements together."""
        if is_ragged(tile.shape) or tile.dtype.is_ptr() or tile.dtype.is_bool():
            return None
        shape = tile.shape[::-1] if (by_columns := is_by_columns(tile)) else tile.shape
        type = SharedType(tile.dtype, shape, shared_layout_for(shape, tile.dtype, self.site.target), shape)
        return flipped_type(type, by_columns)


def flipped_type(type: SharedType, flipped: bool) -> SharedType:
    return permuted_type(type, _FLIP) if flipped else type
