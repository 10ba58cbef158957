"""AMD's answers to what the portable lowerings ask of a machine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache

from gluon.amd import ops as amd
from gluon.amd import toolkit
from gluon.amd.lower import clusters, global_memory, lanes, mathematics, narrow_floats
from gluon.amd.lower.intrinsics import Intrinsics
from gluon.codegen.function import quoted
from gluon.codegen.registry import Lowerings, lowers
from gluon.codegen.unit import Unit
from gluon.codegen.values import SHARED, Reg, Tile, bit_width, const, i32, mangled
from gluon.core.dtypes import DType
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.backend import Target
from gluon.ir.declare import OpKind
from gluon.ir.nodes import Function, Op
from gluon.ir.types import DescriptorType
from gluon.layouts import access, gf2
from gluon.layouts.access import Instruction
from gluon.layouts.conversion import SharedMemory

amd_lowers = Lowerings(lowers)
_PRINT_ARGUMENTS = 7  # that one call takes
_NAMED_BARRIERS = 16
_LDS_DONE = 0xC07F  # gfx9's s_waitcnt lgkmcnt(0)

_register, _lane = access.registers, access.lanes
# By wave size and element size. Each lane reads 8 or 16 bytes, and receives a column of what its neighbours read.
_TRANSPOSING = {
    (64, 2): Instruction("ds.read.tr16.b64", _lane(2), _lane(2, 2) + _register(2) + _lane(2, 4)),
    (64, 1): Instruction("ds.read.tr8.b64", _lane(3), _lane(1, 3) + _register(3) + _lane(2, 4)),
    (32, 2): Instruction("ds.load.tr16.b128", _lane(3), _register(3) + _lane(2, 3)),
    (32, 1): Instruction("ds.load.tr8.b64", _lane(3), _register(2) + _lane(1, 3) + _register(1, 2) + _lane(1, 4)),
}


@lru_cache(maxsize=64)
def lds_instructions(target: Target, itemsize: int) -> SharedMemory:
    vectors = access.vector_instructions(itemsize, target.warp_size)
    transposing = _TRANSPOSING.get((target.warp_size, itemsize)) if "lds_transpose" in target.features else None
    return SharedMemory(vectors, (*vectors, transposing) if transposing else vectors, target.banks)


class AmdEmitter(Intrinsics):
    lowerings = amd_lowers
    stack_space = 5

    def __init__(self, unit: Unit, function: Function) -> None:
        super().__init__(unit, function)
        self.tasks = [op for op in unit.module.walk() if op.kind is ops.warp_specialize]
        self.total_warps = unit.module.num_warps + max((sum(op.attrs["worker_warps"]) for op in self.tasks), default=0)
        waves = 1 << gf2.log2(self.total_warps)
        self._thread = self.amdgcn("i32", "workitem.id.x")
        self._thread.bits = waves * self.target.warp_size - 1
        # This tells LLVM that the value is uniform. It stands here, where all lanes are together.
        self._warp = self.amdgcn("i32", "readfirstlane.i32", self.lshr(self._thread, self.lane_bits))
        self._warp.bits = waves - 1

    def alias_scopes(self, own: str, other: str) -> str:
        """Metadata which says that accesses of the two kinds never meet."""
        node = self.unit.node
        domain = node('!{!"copies to LDS"}')
        first, second = (node(f"!{{{node(f'!{{!{quoted(name)}, {domain}}}')}}}") for name in (own, other))
        return f", !alias.scope {first}, !noalias {second}"

    def thread_in_cta(self) -> Reg:
        return self._thread

    def warp_in_cta(self) -> Reg:
        return self._warp

    def program_id(self, axis: int) -> Reg:
        return self.amdgcn("i32", f"{'cluster' if self.site.num_ctas > 1 else 'workgroup'}.id.{'xyz'[axis]}")

    def cta_in_cluster(self) -> Reg:
        return self.amdgcn("i32", "cluster.workgroup.id.x")

    def program_barrier(self) -> None:
        if self.site.num_ctas == 1:
            self.barrier()
            return
        self.fence("release", global_memory.SCOPES["gpu"])
        self.cluster_arrive()
        self.cluster_wait()
        self.fence("acquire", global_memory.SCOPES["gpu"])

    def cluster_arrive(self) -> None:
        clusters.arrive(self)

    def cluster_wait(self) -> None:
        clusters.wait(self)

    def cycles(self) -> Reg:
        """The counter of RDNA 2 and 3 has only 20 bits, so there the steady clock stands in.

        Its value comes back in a message. The empty statement waits for that, so that no two are ever in flight.
        """
        if self.target.generation not in (10, 11):
            return super().cycles()
        return self.asm("", "=s,0", ["i64"], [self.call("i64", "llvm.readsteadycounter", pure=False)])[0]

    def load_remote(self, type: str, offset: Reg, cta: Reg) -> Reg:
        if self.site.num_ctas > 1:
            raise CompilationError(
                f"this moves data between CTAs, which cannot reach each other's LDS on {self.target.name}",
                "give the operand and the result the same cga_layout, or go through global memory",
            )
        return super().load_remote(type, offset, cta)

    def num_programs(self, axis: int) -> Reg:
        """The hidden arguments start with the grid, in clusters."""
        hidden = self.amdgcn("ptr addrspace(4)", "implicitarg.ptr")
        return self.load("i32", self.pure(hidden.type, f"getelementptr i32, {hidden}, i64 {axis}", hidden))

    @cached_property
    def _copies_directly(self) -> bool:
        return "buffer_to_lds" in self.target.features and any(op.kind in amd.COPIES for op in self.unit.module.walk())

    @cached_property
    def _apart_from_copies(self) -> str:
        """Kernels wait for their copies themselves. Without this, LLVM waits for all of them at each access to LDS."""
        return self.alias_scopes("threads", "copies") if self._copies_directly else ""

    def barrier(self) -> None:
        self._meet("")

    def shared_barrier(self) -> None:
        """Its fences neither wait for global memory nor invalidate a cache."""
        only_lds = self.unit.node('!{!"amdgpu-synchronize-as", !"local"}')
        self._meet(f", !mmra {only_lds}")

    def workgroup_barrier(self) -> None:
        """The waves of all partitions meet."""
        self._meet("", everyone=True)

    def _meet_partition(self) -> None:
        if self.num_warps == 1:
            self.perform("wave.barrier")
            return
        name = f"@barrier.{self.first_warp}.{self.num_warps}"
        self.declarations[name] = f'{name} = internal addrspace(3) global target("amdgcn.named.barrier", 0) poison'
        if sum(each.startswith("@barrier.") for each in self.declarations) > _NAMED_BARRIERS:
            raise CompilationError(f"the kernel's partitions need more than the {_NAMED_BARRIERS} named barriers")
        self.perform("s.barrier.join", Reg(SHARED, name))
        self.perform("s.barrier.signal.var", Reg(SHARED, name), i32(self.num_warps))
        self.perform("s.barrier.wait", const("i16", 1))  # any number above 0 stands for the one that was joined

    def _meet(self, metadata: str, everyone: bool = False) -> None:
        if self._copies_directly:
            # A fence would also wait for every copy in flight. The waves share their cache, so LDS is all that counts.
            self.perform("s.waitcnt", i32(_LDS_DONE))
            self.perform("s.barrier")
        else:
            self.effect("void", f"fence {self.cta_scope} release{metadata}")
            if self.tasks and not everyone:
                self._meet_partition()
            else:
                self.perform("s.barrier")
            self.effect("void", f"fence {self.cta_scope} acquire{metadata}")

    def shuffle_word(self, word: Reg, lane: Reg | None, flip: int) -> Reg:
        return lanes.read_lane(self, word, lane) if lane else lanes.flip_lanes(self, word, flip)

    def reduce_lanes(self, kind: OpKind, value: Reg, lane_mask: int) -> Reg | None:
        return lanes.reduce_lanes(self, kind, value, lane_mask)

    @classmethod
    def shared_memory(cls, target: Target, itemsize: int) -> SharedMemory:
        return lds_instructions(target, itemsize)

    def load_shared(self, instruction: Instruction, offset: Reg, bits: int) -> Tile:
        type, pointer = f"i{bits}" if bits <= 32 else f"<{bits // 32} x i32>", self.shared_pointer(offset)
        if instruction.name == "vector":
            loaded = self.load(type, pointer)
        else:
            moved = f"<{bits // 16} x i16>" if "tr16" in instruction.name else type
            loaded = self.perform(f"{instruction.name}.{mangled(moved)}", pointer, type=moved)
        return self.elements(self.bitcast(self.apart_from_copies(loaded), type))

    def apart_from_copies(self, load: Reg) -> Reg:
        load.code += self._apart_from_copies
        return load

    def store_shared(self, instruction: Instruction, offset: Reg, words: Tile) -> None:
        value, pointer = self.vector(words), self.shared_pointer(offset)
        code = f"store {value}, {pointer}, align {bit_width(value.type) // 8}{self._apart_from_copies}"
        self.effect("void", code, value, pointer)

    def descriptor_types(self, type: DescriptorType) -> list[str]:
        """The base, the extents, the strides and the predicate."""
        return ["ptr addrspace(1)", *["i32"] * type.rank, *["i64"] * type.rank, "i1"]

    def load_global(self, op: Op, pointer: Reg, mask: Reg, other: Tile) -> Tile:
        return global_memory.load(self, op, pointer, mask, other)

    def store_global(self, op: Op, pointer: Reg, mask: Reg, words: Tile) -> None:
        global_memory.store(self, op, pointer, mask, words)

    def atomic_width(self, op: Op) -> int:
        return 2 if op.attrs.get("kind") == "fadd" and global_memory.is_narrow(op) else 1

    def atomic(self, op: Op, pointer: Reg, mask: Reg, operands: Sequence[Tile], wanted: bool) -> Tile:
        return global_memory.atomic(self, op, pointer, mask, operands)

    def packs(self, type: str) -> bool:
        return type == "half" or (type != "double" and "f32x2" in self.target.features)

    def convert_floats(self, values: Tile, source: DType, to: DType, rounding: str) -> Tile | None:
        return narrow_floats.convert(self, values, source, to, rounding)

    def math(self, name: str, *args: Reg) -> Reg:
        return mathematics.compute(self, name, *args)

    def printf(self, format: str, args: Tile) -> None:
        self._print(self.external("i64", "__ockl_printf_begin", const("i64", 0), pure=False), format, args)

    def _print(self, message: Reg, format: str, args: Tile) -> None:
        append_text, append_numbers = "__ockl_printf_append_string_n", "__ockl_printf_append_args"
        text, size = self.cast("addrspacecast", self.unit.string(format), "ptr"), len(format.encode(errors="replace"))
        message = self.external("i64", append_text, message, text, const("i64", size + 1), i32(not args), pure=False)
        numbers = [self.resize(self.bitcast(arg, f"i{bit_width(arg.type)}"), "i64") for arg in args]
        for start in range(0, len(numbers), _PRINT_ARGUMENTS):
            some, is_last = numbers[start : start + _PRINT_ARGUMENTS], start + _PRINT_ARGUMENTS >= len(numbers)
            filled = some + [const("i64", 0)] * (_PRINT_ARGUMENTS - len(some))
            message = self.external("i64", append_numbers, message, i32(len(some)), *filled, i32(is_last), pure=False)

    def fail(self, op: Op, message: str) -> None:
        """A trap has no message, so it is printed first, if ockl is there."""
        if toolkit.has_library("ockl", self.unit.options.extern_libs):
            at, ids = op.location, [*map(self.program_id, range(3)), self.thread_in_cta()]
            where, what = (text.replace("%", "%%") for text in (f"{at.file}:{at.line}: {at.function}", message))
            format = f"{where}: block: [%u,%u,%u], thread: [%u,0,0] Assertion `{what}` failed.\n"
            self._print(self.external("i64", "__ockl_fprintf_stderr_begin", pure=False), format, ids)
        self.trap(message)
