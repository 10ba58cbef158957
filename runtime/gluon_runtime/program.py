"""Compiled code and the plain data that describes it: all that the runtime knows of the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TileSpec:
    """How a host tensor descriptor is encoded for one kernel."""

    block_shape: tuple[int, ...]
    box: tuple[int, ...]  # what one copy instruction moves, outermost first; a block may take several
    swizzle: int = 0  # bytes
    fp4_padded: bool = False
    im2col_rank: int = 0  # the tensor's rank, if the block is [pixels, channels] of an im2col descriptor

    @property
    def rank(self) -> int:
        """That of the tensor."""
        return self.im2col_rank or len(self.block_shape)


@dataclass(frozen=True)
class Param:
    """One run-time parameter of a kernel. Constexprs and integers specialized to 1 have none; tuples have one a leaf.

    A pointer takes 8 bytes and a scalar its own size (`i1` one byte). On NVIDIA a descriptor is a 128-byte tensor map
    aligned to 64, then an i32 for each extent and an i64 for each stride in elements. On AMD the base pointer takes
    the place of the tensor map.
    """

    name: str
    kind: Literal["pointer", "scalar", "descriptor"]
    dtype: str  # of the scalar or the element, as in a signature: "fp16", "i32", "u8"
    tile: TileSpec | None = None
    divisibility: int = 1  # what the code assumes of the address or the value


@dataclass(frozen=True)
class Metadata:
    """What a launch needs to know."""

    name: str  # of the entry point
    target: str  # "sm_90", "gfx942"
    params: tuple[Param, ...]
    num_warps: int  # of one CTA, with the workers of `warp_specialize`
    warp_size: int = 32
    num_ctas: int = 1  # CTAs that make up one program: the launch multiplies the grid's x by this
    cluster_size: int = 1  # neighbouring programs along x that share a cluster, of num_ctas * cluster_size CTAs
    shared: int = 0  # bytes of dynamic shared memory
    tmem_columns: int = 0
    global_scratch: int = 0  # bytes for each CTA; if any, a pointer to them, aligned to 128, follows `params`
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    n_regs: int = 0
    n_spills: int = 0


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class Buffer:
    """An allocation in shared memory. Buffers that never live at once may overlap."""

    name: str
    offset: int
    size: int
    frame: Frame


@dataclass(frozen=True)
class Site:
    """The kernel operation that some instructions came from."""

    frames: tuple[Frame, ...]  # innermost first
    partition: str = ""  # "" outside `warp_specialize`
    # For each role, the indices of the buffers that the view may lie in. The roles are "a" and "b" for an MMA's
    # operands, "barrier" for mbarriers, "scratch" for the compiler's own memory and "data" for all else.
    views: tuple[tuple[str, tuple[int, ...]], ...] = ()


@dataclass(frozen=True)
class DebugTable:
    """Lets the emulator speak in the kernel's terms.

    An instruction's line info holds the true file and line, and in place of a column, 1 + an index into `sites`.
    Column 0 means that the site is unknown.
    """

    buffers: tuple[Buffer, ...] = ()
    sites: tuple[Site, ...] = ()
    manual: bool = False  # the author places some of the barriers and fences, so the emulator demands every fence


@dataclass(frozen=True)
class Probe:
    """A place at which an instrumented kernel checks or times something. The kernel reports it by its number."""

    kind: str  # of the check, or of the wait
    name: str  # the operation, the scope, the buffer or the assertion's message
    frames: tuple[Frame, ...]  # innermost first
    partition: str
    peers: tuple[str, ...] = ()  # who ends the wait
    arrays: tuple[int, ...] = ()  # the indices of the `Param`s that the address may lie in
    buffers: tuple[int, ...] = ()  # those in the debug table that the mbarrier may lie in
    size: int = 0  # the bytes of a global access, or the number of a view's valid indices
    alignment: int = 1


@dataclass(frozen=True)
class Probes:
    """What `profile` and `sanitize` have added to a kernel. `probes/formats.py` has the layouts."""

    params: tuple[str, ...]  # they follow `Metadata.params`, and come before the global scratch
    table: tuple[Probe, ...]
    partitions: tuple[str, ...]  # that have a timeline
    cta_bytes: int  # of the report, for each CTA's barriers
    # The edges that a timeline stores together. Each has twice its probe, plus 1 where it ends the interval, and the
    # index of the word with its time.
    groups: tuple[tuple[tuple[int, int], ...], ...]


@dataclass(frozen=True)
class Program:
    metadata: Metadata
    binary: bytes  # for the driver: a cubin or an hsaco
    code: str  # for the emulator: PTX, or optimized LLVM IR on AMD
    debug: DebugTable | None = None
    probes: Probes | None = None
