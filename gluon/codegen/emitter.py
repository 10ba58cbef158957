"""Lowers one function, operation by operation. A vendor's subclass supplies the machine's instructions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from gluon.codegen.function import quoted
from gluon.codegen.instructions import Instructions
from gluon.codegen.registry import Lowerings, lowers
from gluon.codegen.unit import Unit
from gluon.codegen.values import SHARED, Reg, Tile, bit_width, i32, llvm_type, mangled
from gluon.core.dtypes import DType
from gluon.core.errors import CompilationError
from gluon.ir.backend import Site, Target
from gluon.ir.declare import OpKind
from gluon.ir.nodes import Block, Function, Op, Value
from gluon.ir.tags import CHOICE
from gluon.ir.types import DescriptorType, SharedType, TensorType, TokenType, Type
from gluon.layouts import gf2
from gluon.layouts.access import Instruction, vector_instructions
from gluon.layouts.conversion import SharedMemory
from gluon.layouts.linear import LinearLayout

SHARED_BASE = Reg(SHARED, "@global_smem")


class Emitter(Instructions, ABC):
    lowerings: ClassVar[Lowerings] = lowers
    cta_scope: ClassVar[str] = ""  # how LLVM spells the scope of an atomic within one CTA
    gpu_scope: ClassVar[str] = ""
    nanoseconds_per_tick: ClassVar[int] = 1  # of the clock that llvm.readsteadycounter reads
    tries_vectors: ClassVar[bool] = False  # whether it pays to test a vector's alignment, with `in_all_lanes`

    def __init__(self, unit: Unit, function: Function) -> None:
        super().__init__(unit.declarations)
        self.unit = unit
        self.function = function
        self.target = unit.target
        self.plan = unit.plan
        self.num_warps = function.num_warps or unit.module.num_warps  # of the partition
        self.first_warp = 0
        self.partition = ""
        self.tiles: dict[Value, Tile] = {}
        self.tiles_in: dict[Block, dict[Value, Tile]] = {}  # workers start with tiles of their own
        self.subprogram = unit.subprogram(function.name, function.location)
        self.contract = " contract" if unit.options.enable_fp_fusion else ""
        self.recorders: list[Any] = []  # of the timelines of the partitions around, innermost last
        self.own_shared_bytes = 0  # where the shared memory ends that the emitter keeps after the buffers, if any
        self._scratch_in_use = False

    # Walking the IR

    def lower_block(self, block: Block, args: Sequence[Tile] = ()) -> list[Tile]:
        """Gives the operands of the terminator."""
        self.tiles.update(zip(block.args, args))
        self.tiles_in[block] = self.tiles
        saved = self.debug, self._scratch_in_use
        for op in block.ops[:-1]:
            self.lower_op(op)
        self.debug, self._scratch_in_use = saved
        return [self.tiles[value] for value in block.terminator.operands]

    def lower_op(self, op: Op) -> None:
        self.debug = self.unit.line_info(op, self.subprogram, self.partition)
        self._scratch_in_use = False
        if choice := CHOICE.get(op):
            self.unit.note("choices", op, choice=choice)
        try:
            if (lowering := self.lowerings.find(op.kind)) is None:
                raise CompilationError(f"{op.kind.called} is not supported on the target {self.target.name}")
            operands = op.kind.group([self.tiles[value] for value in op.operands], op.segments)
            results = lowering.emit(self, op, *operands)
        except CompilationError as error:
            raise error.at(op.location) from None
        if op.results:
            self.tiles.update(zip(op.results, results if op.kind.many_results else [results], strict=True))

    def part_types(self, type: Type) -> list[str]:
        """The LLVM type of each part of a tile."""
        if isinstance(type, DType):
            return [llvm_type(type)]
        if isinstance(type, TensorType):
            return [llvm_type(type.dtype)] * len(type.layout.registers(type.shape))
        if isinstance(type, DescriptorType):
            return self.descriptor_types(type)
        return [] if isinstance(type, TokenType) else ["i32"] * (2 if isinstance(type, SharedType) else 1)

    # Who runs the code

    @property
    def site(self) -> Site:
        return Site(self.target, self.num_warps, self.unit.module.num_ctas)

    @property
    def lane_bits(self) -> int:
        return gf2.log2(self.target.warp_size)

    @property
    def thread(self) -> Reg:
        """The index within the partition."""
        count = self.num_warps << self.lane_bits
        return self.and_(self.sub(self.thread_in_cta(), self.first_warp << self.lane_bits), count - 1)

    @property
    def lane(self) -> Reg:
        return self.and_(self.thread_in_cta(), self.target.warp_size - 1)

    @property
    def warp(self) -> Reg:
        """The index within the partition, in a form that the assembler knows to be the same for all lanes."""
        return self.and_(self.sub(self.warp_in_cta(), self.first_warp), self.num_warps - 1)

    @property
    def cta(self) -> Reg:
        """The index among the CTAs of one program."""
        count = self.unit.module.num_ctas
        return self.and_(self.cta_in_cluster(), count - 1) if count > 1 else i32(0)

    @property
    def cluster_ctas(self) -> int:
        """A cluster may hold several programs."""
        return self.unit.module.num_ctas * getattr(self.unit.options, "cluster_size", 1)

    def spread(self, lanes: Sequence[int], warps: Sequence[int], ctas: Sequence[int] = ()) -> Reg:
        """The XOR of the bases that this thread's lane, warp and CTA select."""
        columns = [*lanes, *[0] * (self.lane_bits - len(lanes)), *warps]
        return self.xor(self.linear(columns, self.thread), self.linear(ctas, self.cta))

    def first_index(self, layout: LinearLayout) -> Reg:
        """The flat index of this thread's first element."""
        return self.spread(layout["lane"], layout["warp"], layout["block"])

    def owns(self, type: Type, across_ctas: bool = True) -> Reg:
        """True for one of the threads that hold the same elements."""
        copies = [-1, -1 if across_ctas else 0]
        if isinstance(type, TensorType):
            layout = type.linear
            seen = gf2.Basis(layout["register"])
            for index, bases in enumerate((layout["lane"] + layout["warp"], layout["block"])):
                copies[index] &= sum(1 << bit for bit, base in enumerate(bases) if not seen.add(base))
        return self.all_of(*(self.compare("eq", self.and_(i, c), 0) for i, c in zip((self.thread, self.cta), copies)))

    # Shared memory

    def shared_pointer(self, offset: Reg) -> Reg:
        return self.advance(SHARED_BASE, offset)

    def scratch(self, op: Op) -> Reg:
        """The offset of the operation's own memory, once everyone has read what it last held."""
        if self._scratch_in_use:
            self.shared_barrier()
        self._scratch_in_use = True
        return i32(self.plan.shared.of[op].offset)

    @classmethod
    def shared_memory(cls, target: Target, itemsize: int) -> SharedMemory:
        vectors = vector_instructions(itemsize, target.warp_size)
        return SharedMemory(vectors, vectors, target.banks)

    def load_shared(self, instruction: Instruction, offset: Reg, bits: int) -> Tile:
        """Words that hold `bits` in all."""
        type = f"i{bits}" if bits <= 32 else f"<{bits // 32} x i32>"
        return self.elements(self.load(type, self.shared_pointer(offset)))

    def store_shared(self, instruction: Instruction, offset: Reg, words: Tile) -> None:
        self.store(self.vector(words), self.shared_pointer(offset))

    def shuffle(self, values: Tile, lane: Reg | None = None, flip: int = 0) -> Tile:
        """The values, all of one type, of the given lane, or else of the one whose index differs by `flip`."""
        words = self.pack(values)
        moved = [self.shuffle_word(self.resize(word, "i32"), lane, flip) for word in words]
        return self.unpack([self.resize(new, old.type) for new, old in zip(moved, words)], values[0].type)

    def intrinsic(self, name: str, *args: Reg) -> Reg:
        """One of LLVM's that is overloaded on the type of its first operand, which is also the result's."""
        return self.call(args[0].type, f"llvm.{name}.{mangled(args[0].type)}", *args)

    def external(self, type: str, symbol: str, *args: Reg, pure: bool = True) -> Reg:
        """Calls a function of a device library."""
        self.unit.libraries.add(symbol)
        return self.call(type, symbol, *args, pure=pure)

    # What a vendor may improve on

    def packs(self, type: str) -> bool:
        """Whether arithmetic on this float type is done two elements at a time."""
        return bit_width(type) == 16

    def convert_floats(self, values: Tile, source: DType, to: DType, rounding: str) -> Tile | None:
        """A conversion in hardware, if there is one that LLVM does not pick by itself."""
        return None

    def reduce_lanes(self, kind: OpKind, value: Reg, lane_mask: int) -> Reg | None:
        """`kind` over the lanes that differ only in `lane_mask`, if there is a quicker way than shuffles."""
        return None

    def in_all_lanes(self, condition: Reg) -> Reg:
        """For a branch that is right either way, and quicker if the warp stays together."""
        return condition

    def cta_in_cluster(self) -> Reg:
        return i32(0)

    def shared_barrier(self) -> None:
        """A barrier that need order only the accesses to shared memory."""
        self.barrier()

    def program_barrier(self) -> None:
        """All threads of all CTAs of the program meet."""
        self.barrier()

    def load_remote(self, type: str, offset: Reg, cta: Reg) -> Reg:
        """From the shared memory of another CTA of the program."""
        return self.load(type, self.shared_pointer(offset))

    def remote_pointer(self, offset: Reg, cta: Reg) -> Reg:
        """Into the shared memory of another CTA of the program, for stores and atomics."""
        raise CompilationError(f"CTAs cannot write to one another's shared memory on {self.target.name}")

    def scope_of(self, op: Op) -> str:
        return {"cta": self.cta_scope, "gpu": self.gpu_scope, "sys": ""}[op.attrs["scope"]]

    def fence(self, ordering: str, scope: str) -> None:
        self.effect("void", f"fence {scope} {ordering}")

    def nanoseconds(self) -> Reg:
        """On a clock that all multiprocessors share."""
        return self.mul(self.call("i64", "llvm.readsteadycounter", pure=False), self.nanoseconds_per_tick)

    def cycles(self) -> Reg:
        return self.call("i64", "llvm.readcyclecounter", pure=False)

    def clock(self) -> Reg:
        """The low 32 bits of `cycles`."""
        return self.resize(self.cycles(), "i32")

    def store_words_if(self, condition: Reg, pointer: Reg, words: Sequence[Reg]) -> None:
        self.when(condition, lambda: self.store(self.vector(words), pointer))

    def may_go_on(self) -> Reg | None:
        """A condition for a loop that waits for other programs, if they can call it off."""
        return None

    def descriptor_types(self, type: DescriptorType) -> list[str]:
        return ["ptr"]

    # What every vendor supplies

    @abstractmethod
    def thread_in_cta(self) -> Reg: ...

    @abstractmethod
    def warp_in_cta(self) -> Reg: ...

    @abstractmethod
    def program_id(self, axis: int) -> Reg: ...

    @abstractmethod
    def num_programs(self, axis: int) -> Reg: ...

    @abstractmethod
    def barrier(self) -> None:
        """All threads of the partition meet, and then see one another's accesses."""

    @abstractmethod
    def shuffle_word(self, word: Reg, lane: Reg | None, flip: int) -> Reg: ...

    @abstractmethod
    def load_global(self, op: Op, pointer: Reg, mask: Reg, other: Tile) -> Tile:
        """Words like `other`, which they are where `mask` is false."""

    @abstractmethod
    def store_global(self, op: Op, pointer: Reg, mask: Reg, words: Tile) -> None: ...

    def atomic_width(self, op: Op) -> int:
        """How many neighbouring elements one atomic instruction can take."""
        return 1

    @contextmanager
    def ordering(self, op: Op, count: int) -> Iterator[Op]:
        """Around the `count` instructions of an atomic operation. Gives the operation that each of them is."""
        yield op

    @abstractmethod
    def atomic(self, op: Op, pointer: Reg, mask: Reg, operands: Sequence[Tile], wanted: bool) -> Tile:
        """`operands` is the values, after the expected ones of a compare-and-swap. Gives the old ones if `wanted`."""

    @abstractmethod
    def math(self, name: str, *args: Reg) -> Reg:
        """On floats or doubles: exp, exp2, log, log2, sin, cos, erf, sqrt, rsqrt, div and fmod."""

    @abstractmethod
    def printf(self, format: str, args: Tile) -> None:
        """The arguments are 32-bit or 64-bit integers, doubles or pointers."""

    def trap(self, message: str) -> None:
        """Ends the launch, with no call. The message is an annotation for the emulator."""
        # Without `nomerge`, LLVM would make one trap of all of them.
        trap = self.call("void", "llvm.trap", pure=False)
        trap.code += f" nomerge, !annotation {self.unit.node(f'!{{!{quoted(message)}}}')}"

    @abstractmethod
    def fail(self, op: Op, message: str) -> None:
        """Ends the launch, for a failed assertion."""
