"""How a sanitized kernel ends on an NVIDIA GPU.

A barrier with a count never opens once one of its warps has returned. So the barriers of a partition and of the CTA are
votes: a warp that stops votes once on each, and the others follow it from whichever barrier they reach next. Named
barriers and the cluster's have no such next one, and become counters in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gluon.codegen.registry import Lowerings
from gluon.codegen.sanitizer.accesses import Tensor, address_of, param_index
from gluon.codegen.sanitizer.barriers import DEPARTURES, Barriers
from gluon.codegen.sanitizer.emitter import NOTHING, Sanitizer
from gluon.codegen.values import FALSE, SHARED, TRUE, Reg, Tile, i32
from gluon.ir import ops
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.queries import effects
from gluon.ir.types import DescriptorType
from gluon.nvidia import ops as nv
from gluon.nvidia.lower import sync, tensor_memory
from gluon.nvidia.lower.asm import Asm
from gluon.nvidia.lower.emitter import NvidiaEmitter, nvidia_lowers
from gluon.nvidia.lower.partitions import task_word
from gluon.nvidia.ops.tensor_maps import TENSOR_MAP_BYTES, remake_descriptor
from gluon.nvidia.plans.clusters import PAIR, is_paired_barrier
from gluon.nvidia.plans.warps import BARRIERS, CTA_BARRIER
from gluon.passes.analysis.in_flight import ASYNC
from gluon.passes.instrument.waits import is_named_barrier
from gluon_runtime.probes import formats

sanitized = Lowerings(nvidia_lowers)
Vote = tuple[int, int]  # a barrier's id, and its warps
_NAP = 100_000  # nanoseconds
_DRAINS = {
    "async_copy": ("cp.async.wait_all",),
    "tma_store": ("cp.async.bulk.commit_group", "cp.async.bulk.wait_group 0"),
}


class NvidiaSanitizer(Sanitizer, NvidiaEmitter):
    lowerings = sanitized
    descriptor_alignment = 16
    tensor_map_stride = 2 * TENSOR_MAP_BYTES  # what each describes follows it, since its own format is opaque

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._every = list(self.function.body.walk())
        self._queues = {op.kind.queue for op in self._every if op.kind.queue}
        self._is_idle = False
        named = BARRIERS if any(map(is_named_barrier, self._every)) else 0
        self.barriers = Barriers(self, named, task_word(self.plan.shared.size) + 4)
        self.own_shared_bytes = self.barriers.shared_bytes
        if self.barriers.on_chip:
            self.barriers.clear()
            Asm(self).run("bar.sync 0")

    # Votes

    def _own_votes(self) -> tuple[Vote, ...]:
        return () if self._is_idle or self.num_warps == 1 else ((self.barrier_id, self.num_warps),)

    def _cta_votes(self) -> tuple[Vote, ...]:
        return ((CTA_BARRIER, self.warps.total),) if self.warps.regions else ()

    def _vote(self, vote: Vote, stops: Reg) -> Reg:
        asm = Asm(self, ["i1"])
        return asm.run(f"barrier.red.or.pred $0, {vote[0]}, {vote[1] * 32}, {asm(stops)}")[0]

    def barrier(self) -> None:
        for vote in self._own_votes():
            self.stop_if(self._vote(vote, FALSE), None, self._cta_votes())
        if not self._own_votes():
            self.warp_barrier()

    def cta_barrier(self) -> None:
        """A warp of this partition may be waiting to be outvoted, so that comes first."""
        self.barrier()
        self.stop_if(self._vote(self._cta_votes()[0], FALSE), None, ())

    @contextmanager
    def idle(self, is_idle: bool = True) -> Iterator[None]:
        saved, self._is_idle = self._is_idle, is_idle
        yield
        self._is_idle = saved

    def lower_block(self, block: Block, args: Sequence[Tile] = ()) -> list[Tile]:
        is_partition = block.terminator.kind in (ops.return_, ops.warp_return)
        with self.idle(self._is_idle and not is_partition):
            results = super().lower_block(block, args)
            if is_partition:
                outer, self.op = self.op, block.terminator
                self.barrier()
                self.op = outer
            elif not self.divergent_regions:
                # See workarounds.PTXAS_LEAVES_WARPS_DIVERGED. The comment keeps LLVM from merging the two arms' ends.
                Asm(self).run(f"bar.warp.sync 0xffffffff; // {self.label}")
        return results

    def lower_op(self, op: Op) -> None:
        """A wgmma needs all four warps of its group, so they agree to go on first."""
        if op.kind.queue == "wgmma" and op.kind.traits & Trait.COMMITS:
            outer, self.op = self.op, op
            self.barrier()
            self.op = outer
        super().lower_op(op)

    # Waits

    def program_barrier(self) -> None:
        if self.warps.regions:
            super().program_barrier()
        else:
            self.cluster_arrive(relaxed=False)
            self.cluster_wait()

    def cluster_arrive(self, relaxed: bool) -> None:
        if self.cluster_ctas > 1:
            self.barriers.arrive_in_cluster(self.warps.total)

    def cluster_wait(self) -> None:
        if self.cluster_ctas > 1:
            self.barriers.wait_in_cluster()
        else:
            (self.cta_barrier if self.warps.regions else self.barrier)()

    def meet_ctas(self, offset: Reg, ctas: int, ordered: bool = True) -> None:
        release, acquire = (".release.cluster", ".acquire.cluster") if ordered else ("", "")

        def meet() -> None:
            asm = Asm(self, [NOTHING, "i1"])
            peers = [asm(self.remote_address(offset, self.xor(self.cta_in_cluster(), i))) for i in range(1, ctas)]
            state, is_elected = asm.run(
                "elect.sync _|$1, 0xffffffff",
                f"@$1 mbarrier.arrive.shared::cta.b64 $0, {asm.shared(offset)}",
                *(f"@$1 mbarrier.arrive{release}.shared::cluster.b64 _, [{peer}]" for peer in peers),
            )

            def is_over() -> Reg:
                asm = Asm(self, [TRUE])
                poll = f"mbarrier.try_wait{acquire}.shared::cta.b64 $0, {asm.shared(offset)}, {asm(state)}"
                return asm.run(asm.guard(is_elected) + poll)[0]

            self.wait_until(is_over, "cluster", lambda: NOTHING, timed=False)

        self.when(self.compare("eq", self.warp, 0), meet)

    # Descriptors

    def may_overhang(self, desc: Value, arrays: Sequence[int]) -> Reg:
        """The host knows that of its own descriptors."""
        if not any(isinstance(self.function.body.args[at].type, DescriptorType) for at in arrays):
            return TRUE
        if len(arrays) > 1:
            return FALSE
        return self.compare("ne", self.unit.probes.parameter(f"{formats.OVERHANGS}{param_index(self, arrays[0])}"), 0)

    def tensor_of(self, desc: Value, arrays: Sequence[int]) -> Tensor:
        rank, arguments = desc.type.rank, self.function.body.args[arrays[0] :]
        if isinstance(arguments[0].type, DescriptorType):
            base, *fields = NOTHING, *(self._pinned(self.tiles[field][0]) for field in arguments[1 : 1 + 2 * rank])
        elif desc.op is not None and "base" in desc.op.kind.position:
            base, *fields = self.described_by(desc.op)
        else:
            base, *fields = (self.load("i64", self.field_of(desc, number)) for number in range(1 + 2 * rank))
        return Tensor(base, fields[:rank], fields[rank:])

    def described_by(self, op: Op) -> Tile:
        numbers = (self.resize(self.tiles[each][0], "i64", True) for each in (*op["shape"], *op["strides"]))
        return [address_of(self, self.tiles[op["base"]][0]), *numbers]

    def field_of(self, desc: Value, number: int) -> Reg:
        return self.advance(self.tiles[desc][0], i32(TENSOR_MAP_BYTES + 8 * number))

    def _pinned(self, value: Reg) -> Reg:
        """The same number. What is computed from it stays here, and holds none of a producer's few registers."""
        return Asm(self, [value]).run()[0]

    # The end

    def exit_context(self, *given: Any) -> tuple[Any, ...]:
        """The votes that the warp has yet to cast. Partitions share no routine, as their register budgets differ."""
        votes = given[0] if given else (*self._own_votes(), *self._cta_votes())
        return votes, None if self._is_idle else (self.first_warp, self.partition)

    def leave(self) -> None:
        self.debug = self.unit.line_info(self.function.body.terminator, self.subprogram, "")
        if self.warps.regions:
            with self.idle():
                self.cta_barrier()
        if self.cluster_ctas > 1:  # The hardware's cluster barrier does not wait for warps that have ended either.
            self.barriers.arrive_in_cluster(self.warps.total, ends=True)
        self._close(has_stopped=False)
        super().leave()

    def free_registers(self) -> None:
        """If ways out that have different wgmmas in flight met before this wait, the assembler would serialize them.

        The comment keeps LLVM from merging the statements.
        """
        if "wgmma" in self._queues:
            Asm(self).run(f"wgmma.wait_group.sync.aligned 0; // {self.label}")

    def drain(self) -> None:
        for queue in sorted(self._queues & _DRAINS.keys()):
            Asm(self).run(*_DRAINS[queue])

    def wind_down(self, *context: Any) -> None:
        for vote in context[0]:
            self._vote(vote, TRUE)
        self._close(has_stopped=True)

    def _close(self, has_stopped: bool) -> None:
        """All warps of the CTA are here. The first keeps it alive for as long as anything may reach its memory."""

        def close() -> None:
            if has_stopped and any(self._signals_when_done(op) for op in self._every):
                self._let_work_land()
            if self.cluster_ctas > 1:
                self._depart(waits=has_stopped)
            if self.tensor_memory.columns:
                tensor_memory.deallocate(self)

        self.when(self.compare("eq", self.warp_in_cta(), 0), close)

    @staticmethod
    def _signals_when_done(op: Op) -> bool:
        return op.kind.queue not in (*_DRAINS, "wgmma") and any(effect in ASYNC for _, effect in effects(op))

    def _let_work_land(self) -> None:
        """Only an mbarrier tells when a TMA load or a tcgen05 operation is over, and its count may be the very bug."""
        start = self.ticks()

        def test(_: Tile) -> tuple[Reg, Tile]:
            return self.in_any_lane(
                self.compare("ult", self.sub(self.ticks(), start), self.ticks_in(formats.GRACE))
            ), []

        self.loop([], test, lambda _: Asm(self).run(f"nanosleep.u32 {_NAP}"))

    def _depart(self, waits: bool) -> None:
        word = self.barriers.cluster_word(DEPARTURES)
        self.when(self.compare("eq", self.lane, 0), lambda: self.add_to_word(word, i32(1), "gpu"))

        def test(_: Tile) -> tuple[Reg, Tile]:
            return self.in_any_lane(self.compare("ult", self.read_word(word, "gpu"), self.cluster_ctas)), []

        if waits:
            self.loop([], test, lambda _: [])

    # Instructions

    def in_any_lane(self, condition: Reg) -> Reg:
        return self.call("i1", "llvm.nvvm.vote.any.sync", i32(-1), condition, pure=False)

    def ballot(self, condition: Reg) -> Reg:
        return self.call("i32", "llvm.nvvm.vote.ballot.sync", i32(-1), condition, pure=False)

    def warp_barrier(self) -> None:
        Asm(self).run("bar.warp.sync 0xffffffff")

    def add_to_word(self, word: Reg, amount: Reg, scope: str) -> Reg:
        asm = Asm(self, ["i32"])
        return asm.run(f"atom.acq_rel.{scope}.{_space(word)}.add.u32 $0, {asm.address(word)}, {asm(amount)}")[0]

    def read_word(self, word: Reg, scope: str) -> Reg:
        asm = Asm(self, ["i32"])
        return asm.run(f"ld.acquire.{scope}.{_space(word)}.u32 $0, {asm.address(word)}")[0]


def _space(pointer: Reg) -> str:
    return "shared" if pointer.type == SHARED else "global"


@sanitized(nv.wait_barrier)
def _wait(e: NvidiaSanitizer, op: Op, barrier: Tile, phase: Tile, pred: Tile | None, deps: list[Tile]) -> None:
    offset, parity = sync.barrier_offset(e, op, barrier), e.and_(phase[0], 1)

    def is_over() -> Reg:
        asm = Asm(e, ["i1"])
        return asm.run(sync.poll(asm, "$0", offset, parity))[0]

    waits = e.all_of(sync.holds(pred), e.leads(PAIR * is_paired_barrier(op["barrier"].type)))
    e.when(waits, lambda: e.wait_for_phase(is_over, offset, parity))


@sanitized(nv.named_barrier_sync, nv.named_barrier_arrive)
def _named_barrier(e: NvidiaSanitizer, op: Op, id: Tile) -> None:
    sync.check_named_barrier(e, op, id[0])
    word = e.barriers.own_word(e.and_(id[0], BARRIERS - 1))
    round = e.barriers.arrive(word, op.attrs["warps"], "cta")
    if op.kind is nv.named_barrier_sync:
        e.barriers.wait(word, round, "cta", id[0])


@sanitized(ops.make_tensor_descriptor, remake_descriptor)
def _make_descriptor(e: NvidiaSanitizer, op: Op, *operands: Any) -> Tile:
    plain = nvidia_lowers.find(op.kind)
    assert plain
    e.tiles[op.result] = plain.emit(e, op, *operands)
    fields = [(value, e.field_of(op.result, number)) for number, value in enumerate(e.described_by(op))]
    e.store_when(e.compare("eq", e.thread, 0), fields)
    e.barrier()
    return e.tiles[op.result]


@sanitized(nv.tmem_free)
def _free(e: NvidiaSanitizer, op: Op) -> None:
    """`NvidiaSanitizer._close` does it, on every way out."""
