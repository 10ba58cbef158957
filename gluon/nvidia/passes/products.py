"""The tensor-core instruction for a product whose layouts the compiler chooses."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod

from gluon.core.dtypes import float32, int1, int32, int64
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.builder import Builder
from gluon.ir.nodes import Op, Value
from gluon.ir.products import Product, is_by_columns, split_warps, with_runs
from gluon.ir.types import SharedType, TensorType
from gluon.layouts import (
    BlockedLayout,
    DotOperandLayout,
    MBarrierLayout,
    NVMMADistributedLayout,
    NVMMASharedLayout,
    TensorMemoryLayout,
)
from gluon.layouts.base import DistributedLayout
from gluon.layouts.choose import k_width_for, mma_layout_for
from gluon.layouts.cost import conversion_cost
from gluon.layouts.ragged import is_ragged
from gluon.layouts.tensor_memory import get_tmem_reg_layout
from gluon.nvidia import ops as nv
from gluon.nvidia.plans.matrix_descriptor import K_BYTES
from gluon.nvidia.plans.tcgen05 import plan_mma
from gluon.nvidia.plans.tensor_memory import COLUMNS, TensorMemoryType
from gluon.nvidia.plans.wgmma import plan_wgmma


def _buffer(tile: TensorType, contiguous: int) -> SharedType:
    layout = NVMMASharedLayout.get_default_for(tile.shape, tile.dtype, transposed=contiguous == 0)
    return SharedType(tile.dtype, tile.shape, layout, tile.shape)


def _staged(index: int, tile: TensorType, least: int = 32) -> SharedType:
    """wgmma transposes only 16-bit operands. Those are stored as they are held, which keeps the stores wide."""
    if tile.dtype.itemsize != 2 or tile.shape[index] < least or is_ragged(tile.shape):
        return _buffer(tile, 1 - index)
    return _buffer(tile, 0 if is_by_columns(tile) else 1)


def _tensor_memory(acc: TensorType) -> TensorMemoryType:
    m, n = acc.shape
    layout = TensorMemoryLayout((min(m, 128), min(n, 256)), 4 // acc.dtype.itemsize)
    return TensorMemoryType(acc.dtype, acc.shape, layout, acc.shape)


@dataclass(frozen=True)
class _FromShared(Product):
    def transposing_layout(self, coalesced: TensorType, k_dim: int) -> DistributedLayout:
        """Words are copied one by one, in patches of 8 x 4 that fill both their sectors and the banks."""
        if coalesced.dtype.itemsize != 4:
            return with_runs(coalesced, k_dim, 4) if coalesced.dtype.itemsize == 1 else coalesced.layout
        count = prod(coalesced.layout.warps_per_cta)  # type: ignore[attr-defined]
        across = min(count, max(coalesced.shape[1 - k_dim] // 8, 1))
        lanes, warps, order = ([pair[k_dim], pair[1 - k_dim]] for pair in ((4, 8), (count // across, across), (1, 0)))
        return BlockedLayout([1, 1], lanes, warps, order)


@dataclass(frozen=True)
class _TensorMemoryProduct(_FromShared):
    def takes_registers(self, index: int) -> bool:
        return False

    def staging(self, index: int, tile: TensorType) -> SharedType | None:
        return _staged(index, tile)

    def build(self, b: Builder, dot: Op, operands: Sequence[Value]) -> Value:
        left, right, acc = operands
        held, true = b(nv.tmem_alloc, acc, result=_tensor_memory(acc.type)), b.constant(1, int1)
        done = b(ops.local_alloc, result=SharedType(int64, (1,), MBarrierLayout(), (1,)))
        b(nv.init_barrier, done, count=1)
        b(nv.tcgen05_mma, left, right, held, true, true, [done], [true], is_async=True)
        b(nv.wait_barrier, done, b.constant(0, int32), None, [left, right])
        b(nv.inval_barrier, done)
        return b(nv.tmem_load, held, result=acc.type)


def _in_tensor_memory(a: TensorType, b: TensorType, acc: TensorType, site: Site) -> Product | None:
    if acc.rank != 2 or is_ragged((*acc.shape, a.shape[1])) or acc.shape[0] < 64 or acc.shape[1] < 32:
        return None
    held = _tensor_memory(acc)
    if held.columns > COLUMNS or (a.dtype.is_int() and "tcgen05_int8" not in site.target.features):
        return None
    plan_mma(_buffer(a, 1), _buffer(b, 0), held)
    layout = get_tmem_reg_layout(acc.dtype, acc.shape, held.layout, site.num_warps)
    return _TensorMemoryProduct("tcgen05", layout)  # type: ignore[arg-type]  # no operand's layout follows from it


@dataclass(frozen=True)
class _WarpgroupProduct(_FromShared):
    def takes_registers(self, index: int) -> bool:
        return index == 0

    @property
    def takes_rows(self) -> bool:
        return self.acc.warps_per_cta[1] == 1  # type: ignore[attr-defined]

    def staging(self, index: int, tile: TensorType) -> SharedType | None:
        if index == 0 and isinstance(tile.layout, NVMMADistributedLayout | DotOperandLayout):
            if not conversion_cost(tile.layout, self.operand(0), tile.shape, tile.dtype).rounds:
                return None
        return _staged(index, tile, 16 * min(self.acc.warps_per_cta[1], 2))  # type: ignore[attr-defined]

    def build(self, b: Builder, dot: Op, operands: Sequence[Value]) -> Value:
        limit = dot.attrs["max_num_imprecise_acc"]
        return b(nv.warpgroup_mma, *operands, None, input_precision="tf32", max_num_imprecise_acc=limit)


def _by_warpgroups(a: TensorType, b: TensorType, acc: TensorType, site: Site) -> Product:
    layout = mma_layout_for(acc.shape, a.dtype, site.target, site.num_warps, warpgroup=True)
    plan_wgmma(_buffer(a, 1), _buffer(b, 0), TensorType(acc.dtype, acc.shape, layout), site.num_warps)
    return _WarpgroupProduct("wgmma", layout, k_width_for(layout, a.dtype))


def choose_product(dot: Op, site: Site, chained: bool) -> Product | None:
    a, b, acc = (operand.type for operand in dot.operands)
    precision = dot.attrs["input_precision"] if a.dtype is float32 else "tf32"
    if precision == "ieee" or a.shape[-1] * a.dtype.itemsize % K_BYTES:
        return None
    if "wgmma" in site.target.features and precision == "tf32":
        with suppress(CompilationError):  # too small for a warpgroup, a batch, or fp64
            return _by_warpgroups(a, b, acc, site)
    if "tcgen05" in site.target.features and precision == "tf32":
        with suppress(CompilationError):  # too few warps, or fp64
            if product := _in_tensor_memory(a, b, acc, site):
                return product
    warps = split_warps(acc.shape, (16, 8), site.num_warps, chained)
    layout = NVMMADistributedLayout([2, 0], warps, [1, 16, 8][-acc.rank :])
    return Product("mma_v2", layout, k_width_for(layout, a.dtype), precision)
