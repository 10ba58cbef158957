"""NVIDIA's answers to what the portable lowerings ask of a machine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from gluon.codegen.emitter import Emitter
from gluon.codegen.registry import Lowerings, lowers
from gluon.codegen.unit import Unit
from gluon.codegen.values import TRUE, Reg, Tile, bit_width, const, i32
from gluon.core.dtypes import DType
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.backend import Target
from gluon.ir.declare import OpKind
from gluon.ir.nodes import Function, Op
from gluon.layouts import gf2
from gluon.layouts.access import Instruction, lanes, registers, vector_instructions
from gluon.layouts.conversion import SharedMemory
from gluon.nvidia.lower import global_memory, narrow_floats
from gluon.nvidia.lower.asm import Asm, braces, vector
from gluon.nvidia.ops.tensor_maps import TENSOR_MAP_BYTES
from gluon.nvidia.plans.clusters import members
from gluon.nvidia.plans.warps import CTA_BARRIER, WarpPlan

nvidia_lowers = Lowerings(lowers)
_APPROXIMATE = {
    "exp2": "ex2.approx.ftz.f32",
    "sqrt": "sqrt.approx.ftz.f",
    "rsqrt": "rsqrt.approx.ftz.f",
    "div": "div.full",
}
_REDUX = {
    ops.addi: "add",
    ops.andi: "and",
    ops.ori: "or",
    ops.xori: "xor",
    ops.minsi: "min",
    ops.maxsi: "max",
    ops.minui: "umin",
    ops.maxui: "umax",
}
_ALL_LANES = i32(-1)


def _matrix_instructions(itemsize: int) -> list[Instruction]:
    """ldmatrix and stmatrix move 1, 2 or 4 matrices of 8 rows of 16 bytes; each lane has 4 bytes of each."""
    if itemsize > 4:
        return []
    in_word = registers(gf2.log2(4 // itemsize))
    found = []
    for count in (2, 1, 0):
        matrices = registers(count, len(in_word))
        found.append(Instruction("matrix", in_word + lanes(2), lanes(3, 2) + matrices))
        if itemsize == 2:
            found.append(Instruction("matrix.trans", lanes(3, 2), in_word + lanes(2) + matrices))
    return found


@lru_cache(maxsize=32)
def _shared_memory(itemsize: int, has_stmatrix: bool) -> SharedMemory:
    vectors = vector_instructions(itemsize, 32)
    both = (*vectors, *_matrix_instructions(itemsize))
    return SharedMemory(both if has_stmatrix else vectors, both)


class Reservation(NamedTuple):
    """The kernel's columns of tensor memory. `ctas` is 2 if pairs of CTAs work together."""

    base: Reg
    columns: int
    ctas: int


class NvidiaEmitter(Emitter):
    lowerings = nvidia_lowers
    cta_scope = 'syncscope("block")'
    gpu_scope = 'syncscope("device")'
    tries_vectors = True
    tensor_map_stride = TENSOR_MAP_BYTES  # in the launch's scratch memory

    def __init__(self, unit: Unit, function: Function, warps: WarpPlan | None = None) -> None:
        super().__init__(unit, function)
        self.warps = warps or WarpPlan(self.num_warps, self.num_warps)
        self.barrier_id = 0
        self.varying_barrier_id: Reg | None = None  # in its place, in code that partitions share
        self.program_barriers: dict[int, Reg] = {}  # by the first warp of a partition
        self.tensor_memory = Reservation(i32(0), 0, 1)
        self.global_scratch = Reg("ptr addrspace(1)", "%global_scratch")
        self._thread = self.special("tid.x")
        self._thread.bits = (1 << gf2.log2(self.warps.total * 32)) - 1
        # The shuffle tells the assembler that the value is uniform. It stands here, where all lanes are together.
        arguments = _ALL_LANES, self.lshr(self._thread, 5), i32(0), i32(31)
        self._warp = self.call("i32", "llvm.nvvm.shfl.sync.idx.i32", *arguments)
        self._warp.bits = self._thread.bits >> 5

    def special(self, name: str) -> Reg:
        return self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")

    def thread_in_cta(self) -> Reg:
        return self._thread

    def warp_in_cta(self) -> Reg:
        return self._warp

    def cta_in_cluster(self) -> Reg:
        return self.special("cluster.ctarank")

    def leads(self, group: int) -> Reg:
        """Whether this CTA is the first of its group; see plans/clusters.py."""
        return self.compare("eq", self.and_(self.cta, group), 0)

    def ctas_in(self, groups: Iterable[int]) -> Reg:
        """The multicast mask of the CTAs that are in one of this CTA's groups."""
        mask = i32(0)
        for group in groups:
            peers = sum(1 << rank for rank in members(group))
            mask = self.or_(mask, self.shl(i32(peers), self.and_(self.cta_in_cluster(), ~group)))
        return self.resize(mask, "i16")

    def remote_address(self, offset: Reg, rank: Reg) -> Reg:
        """Of a place in the shared memory of the cluster's CTA with this rank."""
        asm = Asm(self, ["i32"])
        return asm.run(f"mapa.shared::cluster.u32 $0, {asm(self.shared_pointer(offset))}, {asm(rank)}", pure=True)[0]

    def meet_ctas(self, offset: Reg, ctas: int, ordered: bool = True) -> None:
        """The elected thread arrives on an mbarrier in each of `ctas` neighbouring CTAs, and waits on its own.

        A phase needs this CTA's own arrival too, so the others cannot complete the next one before it is seen.
        """
        asm, (release, acquire) = Asm(self), (".release.cluster", ".acquire.cluster") if ordered else ("", "")
        peers = [asm(self.remote_address(offset, self.xor(self.cta_in_cluster(), i))) for i in range(1, ctas)]
        asm.run_elected(
            TRUE,
            f"mbarrier.arrive.shared::cta.b64 state, {asm.shared(offset)}",
            *(f"mbarrier.arrive{release}.shared::cluster.b64 _, [{peer}]" for peer in peers),
            "again:",
            f"mbarrier.try_wait{acquire}.shared::cta.b64 one, {asm.shared(offset)}, state",
            "@!one bra again",
            before=[".reg .b64 state"],
            branching=True,
        )

    def _in_programs(self, name: str, axis: int) -> Reg:
        return self.lshr(self.special(f"{name}.{'xyz'[axis]}"), 0 if axis else gf2.log2(self.unit.module.num_ctas))

    def program_id(self, axis: int) -> Reg:
        return self._in_programs("ctaid", axis)

    def num_programs(self, axis: int) -> Reg:
        return self._in_programs("nctaid", axis)

    def barrier(self) -> None:
        if self.num_warps == 1:
            Asm(self).run("bar.warp.sync 0xffffffff")
        else:
            asm = Asm(self)
            id = self.barrier_id if self.varying_barrier_id is None else asm(self.varying_barrier_id)
            asm.run(f"bar.sync {id}, {self.num_warps * 32}" if self.warps.regions else "bar.sync 0")

    def cta_barrier(self) -> None:
        """The warps of all partitions meet."""
        Asm(self).run(f"barrier.sync {CTA_BARRIER}, {self.warps.total * 32}")

    def cluster_arrive(self, relaxed: bool) -> None:
        Asm(self).run(f"barrier.cluster.arrive{'.relaxed' * relaxed}.aligned")

    def cluster_wait(self) -> None:
        Asm(self).run("barrier.cluster.wait.aligned")

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Around the code of the workers, who belong to no partition between their tasks."""
        yield

    def clock(self) -> Reg:
        return Asm(self, ["i32"]).run("mov.u32 $0, %clock")[0]

    def store_words_if(self, condition: Reg, pointer: Reg, words: Sequence[Reg]) -> None:
        """One statement, so that it splits no block."""
        asm = Asm(self)
        suffix, values = vector([*map(asm, words)])
        asm.run(f"{asm.guard(condition)}st.global{suffix}.b32 {asm.address(pointer)}, {values}")

    def program_barrier(self) -> None:
        if not self.warps.regions:
            Asm(self).run("barrier.cluster.arrive.aligned", "barrier.cluster.wait.aligned")
        elif self.first_warp in self.program_barriers:
            self.barrier()
            self.meet_ctas(self.program_barriers[self.first_warp], self.unit.module.num_ctas)
            self.barrier()
        else:
            raise CompilationError(
                "this moves data between CTAs, which it cannot do in a kernel with warp_specialize",
                "give the operand and the result the same cga_layout",
            )

    def remote_pointer(self, offset: Reg, cta: Reg) -> Reg:
        rank = self.or_(self.and_(self.cta_in_cluster(), -self.unit.module.num_ctas), cta)
        return self.call("ptr addrspace(7)", "llvm.nvvm.mapa.shared.cluster", self.shared_pointer(offset), rank)

    def load_remote(self, type: str, offset: Reg, cta: Reg) -> Reg:
        bits = bit_width(type)
        rank = self.or_(self.and_(self.cta_in_cluster(), -self.unit.module.num_ctas), cta)
        asm = Asm(self, [f"i{max(bits, 16)}"])
        (word,) = asm.run(
            ".reg .b32 remote",
            f"mapa.shared::cluster.u32 remote, {asm(self.shared_pointer(offset))}, {asm(rank)}",
            f"ld.shared::cluster.b{bits} $0, [remote]",
        )
        return self.bitcast(self.resize(word, f"i{bits}"), type)

    def shuffle_word(self, word: Reg, lane: Reg | None, flip: int) -> Reg:
        name = f"llvm.nvvm.shfl.sync.{'idx' if lane else 'bfly'}.i32"
        return self.call("i32", name, _ALL_LANES, word, lane or i32(flip), i32(31))

    def in_all_lanes(self, condition: Reg) -> Reg:
        return self.call("i1", "llvm.nvvm.vote.all.sync", _ALL_LANES, condition, pure=False)

    def reduce_lanes(self, kind: OpKind, value: Reg, lane_mask: int) -> Reg | None:
        if lane_mask != 31:
            return None
        if value.type == "float" and kind in (ops.maxnumf, ops.minnumf):
            return self._extreme_of_lanes(value, kind is ops.maxnumf)
        return self._redux(_REDUX[kind], value) if kind in _REDUX and value.type == "i32" else None

    def _redux(self, name: str, value: Reg) -> Reg:
        return self.call("i32", f"llvm.nvvm.redux.sync.{name}", value, _ALL_LANES)

    def _extreme_of_lanes(self, value: Reg, largest: bool) -> Reg:
        """redux takes integers. Floats order like them once negative ones are mirrored; NaNs wrap to the losing end."""

        def mirrored(bits: Reg) -> Reg:
            return self.binary("xor", bits, self.and_(self.binary("ashr", bits, i32(31)), 0x7FFFFFFF))

        nans = 0x7FFFFF if largest else -0x7FFFFF
        best = self._redux("max" if largest else "min", self.add(mirrored(self.bitcast(value, "i32")), nans))
        return self.bitcast(mirrored(self.sub(best, nans)), "float")

    @classmethod
    def shared_memory(cls, target: Target, itemsize: int) -> SharedMemory:
        return _shared_memory(itemsize, "stmatrix" in target.features)

    @staticmethod
    def _matrix_form(instruction: Instruction, count: int) -> str:
        return f"matrix.sync.aligned.m8n8.x{count}{instruction.name.removeprefix('matrix')}.shared.b16"

    def load_shared(self, instruction: Instruction, offset: Reg, bits: int) -> Tile:
        if instruction.name == "vector":
            return super().load_shared(instruction, offset, bits)
        asm = Asm(self, ["i32"] * (bits // 32))
        return asm.run(f"ld{self._matrix_form(instruction, bits // 32)} {braces(asm.outputs)}, {asm.shared(offset)}")

    def store_shared(self, instruction: Instruction, offset: Reg, words: Tile) -> None:
        if instruction.name == "vector":
            super().store_shared(instruction, offset, words)
        else:
            asm = Asm(self)
            asm.run(f"st{self._matrix_form(instruction, len(words))} {asm.shared(offset)}, {braces(map(asm, words))}")

    def load_global(self, op: Op, pointer: Reg, mask: Reg, other: Tile) -> Tile:
        return global_memory.load(self, op, pointer, mask, other)

    def store_global(self, op: Op, pointer: Reg, mask: Reg, words: Tile) -> None:
        global_memory.store(self, op, pointer, mask, words)

    def atomic_width(self, op: Op) -> int:
        return global_memory.atomic_width(self, op)

    @contextmanager
    def ordering(self, op: Op, count: int) -> Iterator[Op]:
        yield from global_memory.ordering(self, op, count)

    def atomic(self, op: Op, pointer: Reg, mask: Reg, operands: Sequence[Tile], wanted: bool) -> Tile:
        return global_memory.atomic(self, op, pointer, mask, operands, wanted)

    def convert_floats(self, values: Tile, source: DType, to: DType, rounding: str) -> Tile | None:
        return narrow_floats.convert(self, values, source, to, rounding)

    def math(self, name: str, *args: Reg) -> Reg:
        type = args[0].type
        if type == "double" and name in ("div", "sqrt"):
            return self.binary("fdiv", args[0], args[1]) if name == "div" else self.intrinsic("sqrt", *args)
        if type == "float" and name == "exp":
            return self.call(
                type,
                "llvm.nvvm.ex2.approx.f32",
                self.binary("fmul" + self.contract, args[0], const(type, math.log2(math.e))),
            )
        if type == "float" and name in _APPROXIMATE:
            return self.call(type, f"llvm.nvvm.{_APPROXIMATE[name]}", *args)
        return self.external(type, f"__nv_{name}{'f' * (type == 'float')}", *args)

    def _generic_string(self, text: str) -> Reg:
        return self.cast("addrspacecast", self.unit.string(text), "ptr")

    def printf(self, format: str, args: Tile) -> None:
        slot, offset = self.stack_slot(8 * len(args)), 0
        for arg in args:
            size = bit_width(arg.type) // 8
            offset += -offset % size
            self.store(arg, self.advance(slot, i32(offset)))
            offset += size
        self.call("i32", "vprintf", self._generic_string(format), slot, pure=False)

    def trap(self, message: str) -> None:
        """If the compiler has left a wgmma in flight, ptxas would add this wait itself, with a warning."""
        if self.unit.options.schedules and any(op.kind.queue == "wgmma" for op in self.unit.module.walk()):
            Asm(self).run("wgmma.wait_group.sync.aligned 0")
        super().trap(message)

    def fail(self, op: Op, message: str) -> None:
        at = op.location
        text, file, function = map(self._generic_string, (message, at.file, at.function))
        self.call("void", "__assertfail", text, file, i32(at.line), function, const("i64", 1), pure=False)
