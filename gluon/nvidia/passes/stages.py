"""Software pipelining on NVIDIA: cp.async and TMA fill the rings, and products run on while the next copies start."""

from __future__ import annotations

from gluon.codegen.lower.shared import place_tile
from gluon.core.dtypes import int32
from gluon.ir import ops
from gluon.ir.backend import Backend, Options
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Module, Op, Value
from gluon.ir.ops.pipeline import fetch
from gluon.ir.queries import walk_op
from gluon.ir.rewrite import erase, move
from gluon.ir.rings import Cursor, slot
from gluon.ir.tags import BLOCKING, CHOICE, MANUAL, TAKES_TURNS
from gluon.ir.types import SharedType, TensorType
from gluon.nvidia import ops as nv
from gluon.nvidia.channels import NvidiaChannels
from gluon.nvidia.passes import chains
from gluon.nvidia.passes.accumulators import hold_accumulators, overlap_tcgen05
from gluon.nvidia.passes.descriptors import tidy_descriptors
from gluon.nvidia.passes.overlap import overlap_products, overlap_stores
from gluon.nvidia.passes.producers import hand_to_producer
from gluon.passes.analysis.vectors import vector_width
from gluon.passes.layout.costs import is_scattered_few
from gluon.passes.layout.forwarding import readers
from gluon.passes.stages.ahead import Ahead
from gluon.passes.stages.registers import registers_of
from gluon.passes.stages.rings import Copies, Size, noted
from gluon.passes.stages.selection import is_scheduled
from gluon.passes.stages.stager import Stager, flipped_type, is_wide, resident, stage_loops

_OTHER_REGISTERS = 32  # of a thread, at the least, beside those of its products


class _FencedCopies(Copies):
    """For the tensor cores. With the fence right after the wait, one barrier serves both."""

    def wait(self, b: Builder, cursor: Cursor, distance: int) -> None:
        super().wait(b, cursor, distance)
        b(nv.fence_async_shared)


class _Fetches(Copies):
    """TMA. All blocks of an iteration count on one mbarrier."""

    def begin(self, b: Builder, slots: int) -> None:
        self.channels = NvidiaChannels(b.site.target)
        self.full = self.channels.barriers(b, slots, 1)

    def issue(self, ahead: Ahead, index: Value, views: dict[Op, Value], note: str) -> None:
        b, barrier = ahead.b, slot(ahead.b, self.full, index)
        self.channels.expect(b, barrier, list(self.buffers))
        for load in self.buffers:
            self.channels.fetch(b, *ahead.arguments(load), barrier, views[load])  # type: ignore[call-arg]
            b.block.ops[-1].location, CHOICE[b.block.ops[-1]] = load.location, noted(load, note)

    def commit(self, b: Builder) -> None:
        """The mbarrier needs no groups."""

    def wait(self, b: Builder, cursor: Cursor, distance: int) -> None:
        self.channels.wait(b, slot(b, self.full, cursor.slot), cursor.phase)

    def end(self, b: Builder, slots: int) -> None:
        for index in range(slots):
            b(nv.inval_barrier, slot(b, self.full, b.constant(index, int32)))


class NvidiaStager(Stager):
    def ring_buffer(self, load: Op) -> SharedType | None:
        """The buffer that a product wants, if the copy can fill it."""
        tile = load.result.type
        if load.kind is fetch:  # a slot cannot be kept past its iteration
            return None if readers(load.result, self.users) is None else tile
        if not isinstance(tile, TensorType) or not is_wide(load, self.facts) or not (usual := self.usual_buffer(tile)):
            return None
        if is_scattered_few(self.facts[load["ptr"]], tile.layout, registers_of(load, self.facts)):
            return None
        wanted = [flipped_type(op.result.type, flipped) for op, flipped in self.stores_of(load.result)]
        return next((type for type in (*wanted, usual) if self._keeps_together(load, type)), None)

    def _keeps_together(self, load: Op, buffer: SharedType) -> bool:
        place = place_tile(load.result.type, buffer)[0]
        width = min(vector_width(load["ptr"], load["mask"], self.facts), 16 // buffer.dtype.itemsize)
        return place.keeps_together(width)

    def ways(self, buffers: dict[Op, SharedType]) -> list[Copies]:
        blocks = {load: type for load, type in buffers.items() if load.kind is fetch}
        tiles = {load: type for load, type in buffers.items() if load.kind is not fetch}
        is_fenced = "tma" in self.site.target.features and any(self.stores_of(load.result) for load in tiles)
        return [way for way in ((_FencedCopies if is_fenced else Copies)(tiles), _Fetches(blocks)) if way.buffers]

    def ring_size(self, loop: Op, buffers: dict[Op, SharedType], count: int) -> Size:
        """A chain's last product runs on into the next iteration, whose refill then needs a second spare slot.

        That is one more slot if as many CTAs still fit a multiprocessor, and otherwise one less for the copies.
        """
        usual, body, target = super().ring_size(loop, buffers, count), loop.regions[0], self.site.target
        if usual != Size(count - 1) or self.allowance.frugal or not self._overlaps or not chains.is_chain(body):
            return usual
        now, larger = (resident(self.bytes_of(loop, buffers, slots), target) for slots in (count, count + 1))
        by_registers = 2048 // self.site.num_warps // (chains.registers_of(body, self.site) + _OTHER_REGISTERS)
        if larger >= max(min(now, by_registers), 1):
            return Size(count - 1, 2)
        return Size(count - 2, 2) if count > 2 else usual

    @property
    def _overlaps(self) -> bool:
        return not BLOCKING.get(self.function.body.terminator)

    def _reorder(self, loop: Op) -> None:
        body, rings = loop.regions[0], self.rings.get(loop)
        _pass_fences(body, self.prefetches.get(loop, []))
        if rings and self._overlaps:
            chains.start_together(body)
            if rings.size.spare > 1 and rings.size.distance > 1 and self.site.num_warps == 8:
                TAKES_TURNS[loop] = True

    def finish(self) -> None:
        roomy, frugal = {loop: rings for loop, rings in self.rings.items() if rings.size.spare}, self.allowance.frugal
        for loop in {**self.rings, **self.prefetches}:
            self._reorder(loop)
        self.changed |= overlap_products(self.function, self.site, self.options, roomy, frugal)
        self.changed |= overlap_tcgen05(self.function, self.site, {loop: rings.refill for loop, rings in roomy.items()})
        self.changed |= not frugal and overlap_stores(self.function, self.options)


def _pass_fences(body: Block, prefetch: list[Op]) -> None:
    """Where threads store an operand, a fence follows, and that waits for all their loads too.

    So the next loads start after it, and it also serves the rings if no product comes before it.
    """
    stored = [at for at, op in enumerate(body.ops) if op.kind is ops.local_alloc and op.operands]
    products = [at for at, op in enumerate(body.ops) if op.kind is nv.warpgroup_mma]
    if not stored or not products or products[-1] < stored[-1]:
        return
    after = body.ops[next(at for at in products if at > stored[-1])]
    first = body.ops[products[0]]
    if any(body.ops[at].result in first.operands for at in stored):
        erase(body, [op for op in body.ops[: products[0]] if op.kind is nv.fence_async_shared and not MANUAL.get(op)])
    made = {result for op in prefetch for result in op.results}
    if not any(not made.isdisjoint(x.operands) for op in body.ops[:-1] if op not in prefetch for x in walk_op(op)):
        move(body, prefetch, after)


def stage_loads(module: Module, backend: Backend, options: Options) -> None:
    tidy_descriptors(module, backend.target)
    if not is_scheduled(module.entry):
        hold_accumulators(module.entry)
    if not hand_to_producer(module, backend, options):
        stage_loops(module, backend, options, NvidiaStager)
