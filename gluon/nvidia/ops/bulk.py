"""Bulk copies between a plain pointer and a dense buffer. They use TMA's engine, but need no descriptor."""

from math import prod

from gluon.core.dtypes import DType, int32
from gluon.core.errors import CompilationError
from gluon.ir.declare import ReadsAsync, Signals, Trait, WritesAsync, op
from gluon.ir.ops.memory import pointee
from gluon.ir.ops.rules import check_dtype, check_mask
from gluon.ir.types import SharedType, TensorType
from gluon.layouts import gf2, ragged, views
from gluon.nvidia.ops.sync import FOR_ALL, check_mbarrier
from gluon.nvidia.plans.clusters import is_paired_barrier

BULK_UNIT = 16  # bytes, of which both addresses and the size are multiples


def _is_dense(view: SharedType) -> bool:
    """Whether the elements lie in row-major order, with no gap."""
    layout, tile = view.layout, views.tile(view.layout, view.shape)
    offsets, inner = views.offsets(layout, view.shape, view.alloc_shape), [n for n in tile if n > 1][1:]
    in_order = offsets == gf2.units(len(offsets)) and not ragged.is_ragged(inner)
    unpadded = all(
        interval >= prod(tile) and not amount % BULK_UNIT for interval, amount in layout.padding(view.tile_shape)
    )
    abutting = view.stages == 1 or (view.shape[1:] == view.alloc_shape[1:] and layout.footprint(tile) == prod(tile))
    aligned = not views.origin_bits(layout, view.shape, view.alloc_shape) & (1 << len(offsets)) - 1
    return in_order and unpadded and abutting and aligned


def _check_bulk(ptr: DType, view: SharedType, count: DType | None) -> None:
    if (dtype := pointee(ptr, "a bulk copy")) is not view.dtype:
        raise CompilationError(f"the pointer's dtype {dtype} differs from the buffer's {view.dtype}")
    check_dtype("the count", count, int32)
    if not _is_dense(view) or any(views.blocks(view.layout, view.shape, view.alloc_shape)):
        raise CompilationError(
            f"a bulk copy moves consecutive bytes of one CTA, but a {view} in {view.layout} is not dense and row-major",
            "use SwizzledSharedLayout(1, 1, 1, order) and whole rows, or a tensor descriptor and tma.async_load",
        )
    if (size := prod(view.shape) * dtype.itemsize) % BULK_UNIT or view.layout.alignment % BULK_UNIT:
        raise CompilationError(f"a bulk copy needs an aligned multiple of {BULK_UNIT} bytes, but the buffer has {size}")


@op("glx.bulk_load", FOR_ALL | Trait.READS_GLOBAL, needs="tma", called="a bulk load")
def bulk_load(
    ptr: DType,
    barrier: Signals[SharedType],
    dst: WritesAsync[SharedType],
    pred: DType,
    count: DType | None = None,
    *,
    expects: bool = False,
) -> None:
    """Fills `dst`, or only its first `count` elements. If it `expects`, it first arrives with that many bytes."""
    _check_bulk(ptr, dst, count)
    check_mbarrier(barrier, pred)
    if is_paired_barrier(barrier):
        raise CompilationError("a bulk load cannot count on an mbarrier with two_ctas", "use tma.async_load")


@op(
    "glx.bulk_store",
    FOR_ALL | Trait.WRITES_GLOBAL | Trait.COMMITS,
    needs="tma",
    queue="tma_store",
    called="a bulk store",
)
def bulk_store(ptr: DType, src: ReadsAsync[SharedType], pred: DType, count: DType | None = None) -> None:
    _check_bulk(ptr, src, count)
    check_mask(pred)


@op("glx.prefetch", Trait.SAME_OPERANDS | Trait.ORDERED | Trait.IN_THREAD, needs="nvidia")
def prefetch(ptr: DType | TensorType, mask: DType | TensorType | None = None) -> None:
    """Asks L2 for what a load with these operands would read."""
    check_mask(mask)
