"""The layouts of NVIDIA's tensor cores, in registers and in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

from gluon.core.errors import CompilationError
from gluon.layouts import arguments, cga, gf2, ragged
from gluon.layouts.base import SharedLayout
from gluon.layouts.cga import Bases
from gluon.layouts.distributed import AccumulatorLayout
from gluon.layouts.linear import LinearLayout, Shape, padded_shape
from gluon.layouts.registry import register_layout
from gluon.layouts.shared import swizzled

TMA_BOX_LIMIT = 256  # elements along each dimension of one copy
SWIZZLE_ROWS = 8  # a swizzle pattern repeats after this many rows


@register_layout
@dataclass(frozen=True, eq=False, repr=False)
class NVMMADistributedLayout(AccumulatorLayout):
    """The register layout of an accumulator on NVIDIA's tensor cores. `gl.mma_layout_for` chooses one for you.

    Args:
        version: [2, 0] for `mma_v2`, or [3, 0] for `warpgroup_mma`.
        warps_per_cta: The warps along each dimension. Their product is `num_warps`. Version 3 needs a multiple of 4
            along M.
        instr_shape: What one warp computes at a time. For version 2 it is [16, 8], or [8, 8] for float64. For version 3
            it is [16, N, K], where N is a multiple of 8, and K elements of the operands take 32 bytes.
        cga_layout: With `num_ctas` above 1, one basis for each bit of a CTA's rank, counted in pieces of the tile.
            `[[1, 0]]` gives two CTAs half of the rows each, and `[[0, 0]]` gives both the whole tile.

    Targets: NVIDIA's.

    Example:
        >>> gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]).elements([16, 8], lane=5)
        [(1, 2), (1, 3), (9, 2), (9, 3)]
    """

    version: Sequence[int]
    warps_per_cta: Sequence[int]
    instr_shape: Sequence[int]
    cga_layout: Bases = ()

    def __post_init__(self) -> None:
        warps = arguments.sizes(self.warps_per_cta, "warps_per_cta")
        self._set(
            version=arguments.integers(self.version, "version", 2),
            warps_per_cta=warps,
            instr_shape=arguments.integers(self.instr_shape, "instr_shape"),
            cga_layout=cga.checked(self.cga_layout, len(warps)),
        )
        if self.version[0] == 2:
            self._check_v2()
        elif self.version[0] == 3:
            self._check_v3()
        else:
            raise CompilationError(
                f"there is no MMA layout of version {self.version}", "use [2, 0] for mma_v2 or [3, 0] for warpgroup_mma"
            )

    def _check_v2(self) -> None:
        if self.rank not in (2, 3):
            raise CompilationError(f"an MMA layout has rank 2 or 3, but warps_per_cta is {self.warps_per_cta}")
        if self.instr_shape not in [[1, m, n][-self.rank :] for m, n in ((16, 8), (8, 8), (16, 16))]:
            raise CompilationError(
                f"a version 2 MMA has no instruction shape {self.instr_shape}",
                f"use instr_shape={[1, 16, 8][-self.rank :]}",
            )

    def _check_v3(self) -> None:
        m, n, k = self.instr_shape if len(self.instr_shape) == 3 else (0, 0, 0)
        if m != 16 or n % 8 or n < 8 or not gf2.is_power_of_two(k):
            raise CompilationError(
                f"a version 3 MMA (wgmma) has no instruction shape {self.instr_shape}",
                "use instr_shape=[16, N, K], with N a multiple of 8, and K = 256 // the operands' bit width",
            )
        if not gf2.is_power_of_two(n) and (
            self.warps_per_cta[-1] > 1 or cga.splits(self.cga_layout, self.rank)[-1] > 1
        ):
            raise CompilationError(
                f"instr_shape's N of {n} is not a power of two, so warps and CTAs cannot split the columns",
                f"use warps_per_cta=[{prod(self.warps_per_cta)}, 1]",
            )

    @property
    def rank(self) -> int:
        return len(self.warps_per_cta)

    @property
    def _columns(self) -> int:
        return self.instr_shape[1 if self.version[0] == 3 else -1]

    @property
    def _rows(self) -> int:
        return self.instr_shape[0 if self.version[0] == 3 else -2]

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.version[0] == 3 and self.rank != 2:  # tests make such layouts, and then skip them
            raise CompilationError(f"a version 3 MMA layout has rank 2, but warps_per_cta is {self.warps_per_cta}")
        super().check_shape(shape)

    def _warps(self, skip: int | None = None) -> LinearLayout:
        order = [0, 1] if self.version[0] == 3 else arguments.row_major(self.rank)  # a warpgroup is a column of warps
        return LinearLayout.identity("warp", self.warps_per_cta, order, skip)

    def _linear(self, shape: Shape) -> LinearLayout:
        m, n = self.rank - 2, self.rank - 1
        fragment = LinearLayout.steps(
            self.rank,
            ("register", 2, n),
            ("lane", 4, n),
            ("lane", 8, m),
            ("register", self._rows // 8, m),
            ("register", self._columns // 8, n),
        )
        return cga.distribute(fragment * self._warps(), arguments.row_major(self.rank), self.cga_layout, shape)

    def check_operand(self, index: int, k_width: int) -> None:
        if not gf2.is_power_of_two(k_width):
            raise CompilationError(
                f"k_width must be a positive power of two for an MMA operand, not {k_width}",
                "use 32 // the bit width of the operand: 2 for float16",
            )
        if index == 1 and self.version[0] == 3:
            raise CompilationError(
                "operand 1 (B) of a version 3 MMA cannot be in registers", "pass B to warpgroup_mma in shared memory"
            )

    def operand_linear(self, index: int, k_width: int, shape: Shape) -> LinearLayout:
        k, other = self.operand_dims(index)
        fragment = LinearLayout.steps(
            self.rank,
            ("register", k_width, k),
            ("lane", 4, k),
            ("lane", 8, other),
            ("register", 1 if index else self._rows // 8, other),  # B has 8 columns
            ("register", 2, k),
        )
        return self.distribute_operand(fragment * self._warps(skip=k), index, shape)


@register_layout
@dataclass(frozen=True, eq=False, repr=False)
class NVMMASharedLayout(SharedLayout):
    """The shared-memory layout that TMA writes and the tensor cores read: a row of boxes, each of them swizzled.

    With a swizzle, a tile has a multiple of 8 rows, and its rows are a multiple of the swizzle's width.

    Args:
        swizzle_byte_width: The width of a box: 32, 64 or 128 bytes, or 0 for no swizzle.
        element_bitwidth: 8, 16, 32 or 64.
        rank: From 1 to 5.
        transposed: Whether the first dimension is the contiguous one, in place of the last.
        fp4_padded: Whether every 8 bytes are followed by 8 unused ones, as fp4 beside an fp8 operand needs.
        cga_layout: With `num_ctas` above 1, one basis for each bit of a CTA's rank, counted in pieces of the tile.
            `[[1, 0]]` gives two CTAs half of the rows each, and `[[0, 0]]` gives both the whole tile.
        ragged: Has no effect. It states that an extent is meant not to be a power of two.

    Example:
        >>> gl.NVMMASharedLayout.get_default_for([64, 32], gl.float16).swizzle_byte_width
        64
    """

    swizzle_byte_width: int
    element_bitwidth: int
    rank: int = field(default=2)
    transposed: bool = False
    fp4_padded: bool = False
    cga_layout: Bases = ()
    ragged: bool = False

    def __post_init__(self) -> None:
        rank = arguments.one_of(self.rank, range(1, 6), "the rank of an NVMMASharedLayout")
        self._set(
            swizzle_byte_width=arguments.one_of(self.swizzle_byte_width, (0, 32, 64, 128), "swizzle_byte_width"),
            element_bitwidth=arguments.one_of(self.element_bitwidth, (8, 16, 32, 64), "element_bitwidth"),
            rank=rank,
            transposed=arguments.flag(self.transposed, "transposed"),
            fp4_padded=arguments.flag(self.fp4_padded, "fp4_padded"),
            cga_layout=cga.checked(self.cga_layout, rank),
            ragged=arguments.flag(self.ragged, "ragged"),
        )
        if self.fp4_padded and self.element_bitwidth != 8:
            raise CompilationError(
                f"fp4_padded is for pairs of fp4 values in bytes, but element_bitwidth is {self.element_bitwidth}"
            )

    @staticmethod
    def get_default_for(
        block_shape: Sequence[int],
        dtype: Any,
        transposed: bool = False,
        fp4_padded: bool = False,
        cga_layout: Bases | None = None,
        ragged: bool = False,
    ) -> NVMMASharedLayout:
        """Gives the layout with the widest swizzle that the tile allows, which takes the fewest copies and MMAs.

        Args:
            block_shape, dtype: Those of the tile.
            transposed, fp4_padded, cga_layout, ragged: As for the class.
        """
        shape, bits = tuple(arguments.integers(block_shape, "block_shape")), arguments.bitwidth(dtype)
        is_plain = cga_layout is None and type(transposed) is type(fp4_padded) is type(ragged) is bool
        find = _remembered_default if is_plain else _widest_swizzle
        return find(shape, bits, transposed, fp4_padded, cga_layout, ragged)

    def arguments(self) -> dict[str, Any]:
        keywords = super().arguments()
        if not self.ragged:
            del keywords["ragged"]
        return keywords

    @property
    def alignment(self) -> int:
        return SWIZZLE_ROWS * max(self.swizzle_byte_width, 16)  # the hardware swizzles absolute addresses

    @property
    def contiguous_dim(self) -> int:
        return 0 if self.transposed else self.rank - 1

    @property
    def _row_dims(self) -> list[int]:
        return [dim for dim in arguments.row_major(self.rank) if dim != self.contiguous_dim]

    @property
    def _span(self) -> int:
        """The elements in one row of a swizzled box."""
        return self.swizzle_byte_width * 8 // self.element_bitwidth >> self.fp4_padded

    def allows_extent(self, dim: int, extent: int) -> bool:
        return not self.swizzle_byte_width or extent % (self._span if dim == self.contiguous_dim else SWIZZLE_ROWS) == 0

    def _extent_mend(self, extent: int) -> str:
        return f"with this swizzle, a tile has a multiple of 8 rows and of {self._span} columns"

    def check_shape(self, shape: Sequence[int]) -> None:
        super().check_shape(shape)
        rows = [shape[dim] for dim in self._row_dims if shape[dim] > 1]
        if len(rows) > 1 and ragged.is_ragged(rows):
            raise CompilationError(
                f"the rows of the shape {list(shape)} span several dimensions, so each must be a power of two",
                "make the leading dimensions stages, with a layout of rank 2",
            )

    def tma_box(self, shape: Sequence[int]) -> Shape:
        """Gives the shape that one TMA instruction moves, for a tile of `shape`."""
        self.check_shape(shape)
        local = cga.shape_per_cta(self.cga_layout, shape)
        if not self.swizzle_byte_width:
            return tuple(min(run, TMA_BOX_LIMIT) for run in ragged.runs(local))
        if local[self.contiguous_dim] < self._span:
            raise self._too_small(shape, f"{self._span} elements along dimension {self.contiguous_dim}")
        return tuple(self._span if dim == self.contiguous_dim else _box_rows(n) for dim, n in enumerate(local))

    def _too_small(self, shape: Sequence[int], need: str) -> CompilationError:
        return CompilationError(
            f"the shape {list(shape)} is too small for a swizzle of {self.swizzle_byte_width} bytes, which needs at "
            f"least {need}{' in each CTA' * bool(self.cga_layout)}",
            "use a smaller swizzle_byte_width; NVMMASharedLayout.get_default_for(shape, dtype) picks one that fits",
        )

    def _linear(self, shape: Shape) -> LinearLayout:
        box, order = self.tma_box(shape), [self.contiguous_dim, *self._row_dims]
        shape = padded_shape(shape)
        piece = LinearLayout.identity("offset", box, order)
        if self.swizzle_byte_width:
            if prod(box) < self._span * SWIZZLE_ROWS:
                raise self._too_small(shape, f"{SWIZZLE_ROWS} rows")
            piece, order = self._swizzle(piece), order[::-1]  # boxes follow each other down the rows first
        piece = piece.resize(cga.shape_per_cta(self.cga_layout, shape), "offset", order)
        return cga.spread(piece, self.cga_layout, shape)

    def _swizzle(self, box: LinearLayout) -> LinearLayout:
        if self.fp4_padded:
            box = box.replace(offset=[*box["offset"][:3], 0, *box["offset"][3:]])
        width, vec = self.swizzle_byte_width, 128 // self.element_bitwidth
        return swizzled(box, self._span << self.fp4_padded, vec, 128 // width, width // 16, SWIZZLE_ROWS)

    def padding(self, shape: Sequence[int]) -> tuple[tuple[int, int], ...]:
        if not self.swizzle_byte_width or not ragged.is_ragged(shape):
            return ()
        local = cga.shape_per_cta(self.cga_layout, shape)
        rows, width = prod(local[dim] for dim in self._row_dims), self._span << self.fp4_padded
        missing = (1 << gf2.log2(rows)) - rows
        return (((rows + missing) * width, -missing * width),) if missing else ()


def _box_rows(extent: int) -> int:
    """The longest piece within TMA's limit that divides an extent, and that keeps swizzle patterns whole."""
    if extent <= TMA_BOX_LIMIT:
        return extent
    return next(size for size in range(TMA_BOX_LIMIT, 0, -SWIZZLE_ROWS) if extent % size == 0)


def _widest_swizzle(
    shape: Shape, bits: int, transposed: bool, fp4_padded: bool, cga_layout: Any, ragged: bool
) -> NVMMASharedLayout:
    plain = NVMMASharedLayout(0, bits, len(shape), transposed, fp4_padded, cga_layout)
    local = list(cga.shape_per_cta(plain.cga_layout, shape))
    row_bytes = local.pop(plain.contiguous_dim) * bits // 8 << plain.fp4_padded
    widths = [width for width in (128, 64, 32) if row_bytes % width == 0 and prod(local) % SWIZZLE_ROWS == 0]
    return NVMMASharedLayout(max(widths, default=0), bits, len(shape), transposed, fp4_padded, plain.cga_layout, ragged)


_remembered_default = lru_cache(maxsize=1024)(_widest_swizzle)  # the host's code often asks at every launch
