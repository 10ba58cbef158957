"""What the pass that chooses layouts asks of a vendor about a matrix product."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Any

from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.builder import Builder
from gluon.ir.nodes import Op, Value
from gluon.ir.types import SharedType, TensorType
from gluon.layouts import gf2
from gluon.layouts.base import DistributedLayout
from gluon.layouts.choose import warp_grid
from gluon.layouts.distributed import AccumulatorLayout, DotOperandLayout
from gluon.layouts.linear import dim_mask, dim_shift


@dataclass(frozen=True)
class Product:
    """One way to do a `tt.dot` whose layouts are open. Unless a subclass stages them, the operands are in registers."""

    instruction: str  # for the report
    acc: AccumulatorLayout
    k_width: int = 0
    precision: str = "ieee"

    def operand(self, index: int) -> DotOperandLayout:
        return DotOperandLayout(index, self.acc, self.k_width)

    def takes_registers(self, index: int) -> bool:
        return True

    @property
    def takes_rows(self) -> bool:
        """Whether A may be in shared memory or in registers, of which no two warps would hold the same."""
        return False

    def transposing_layout(self, coalesced: TensorType, k_dim: int) -> DistributedLayout:
        """The layout in which to load a matrix operand whose other dimension is contiguous."""
        return coalesced.layout

    def staging(self, index: int, tile: TensorType) -> SharedType | None:
        """The buffer from which the instruction is to read an operand that the threads hold as `tile`, if any."""
        return None

    def build(self, b: Builder, dot: Op, operands: Sequence[Value]) -> Value:
        return b(ops.dot, *operands, input_precision=self.precision)


def is_by_columns(tile: TensorType) -> bool:
    """Whether a thread's neighbouring elements, or else those of neighbouring lanes, are in one column of a matrix."""
    if tile.rank != 2:
        return False
    neighbours = [
        base for base in gf2.independent(tile.linear["register"])[:1] if base in (1, 1 << dim_shift(tile.shape, 0))
    ]
    return bool(next(filter(None, (*neighbours, *tile.linear["lane"])), 0) & dim_mask(tile.shape, 0))


def registers_for(tiles: Iterable[Value], site: Site) -> int:
    """Those of a thread, if no two threads hold the same element."""
    size = sum(prod(tile.type.shape) * tile.type.dtype.itemsize for tile in tiles)
    return size // (4 * site.num_warps * site.target.warp_size)


def with_runs(tile: TensorType, dim: int, run: int) -> DistributedLayout:
    """Gives each thread up to `run` neighbours along `dim` too, so that it can transpose them itself."""
    layout: Any = tile.layout
    threads = layout.threads_per_warp[dim] * layout.warps_per_cta[dim]
    per_thread = list(layout.size_per_thread)
    per_thread[dim] = max(min(run, tile.shape[dim] // threads), 1)
    return replace(layout, size_per_thread=per_thread)


def split_warps(shape: Sequence[int], tile: tuple[int, int], num_warps: int, chained: bool) -> list[int]:
    """The warps along each dimension of an accumulator, for instructions that give a `tile` of it.

    In a chain of products each warp takes whole rows, so that one's result is already the next one's operand.
    """
    *batch, m, n = shape
    outer = [gcd(extent, num_warps) for extent in batch]
    rest = num_warps // outer[0] if batch else num_warps
    return [*outer, *([rest, 1] if chained and m % (tile[0] * rest) == 0 else warp_grid(m, n, tile, rest))]
