"""gfx1250's tensor data mover: copies of whole blocks between global memory and LDS."""

from gluon.amd.ops.sync import check_mbarrier
from gluon.core.dtypes import DType, int32
from gluon.core.errors import CompilationError
from gluon.ir.declare import ReadsAsync, Signals, Trait, WritesAsync, op
from gluon.ir.ops.rules import check_dtype, check_mask
from gluon.ir.ops.shared import check_pending
from gluon.ir.types import TOKEN, DescriptorType, SharedType, TokenType, Type
from gluon.layouts import gf2, views

_COPY = Trait.ORDERED | Trait.COMMITS
_MAX_EXTENT = 1 << 15  # a block's extents take 16 bits each


def _check_block(desc: DescriptorType, coords: list[DType], tile: SharedType) -> None:
    if len(coords) != desc.rank:
        raise CompilationError(f"the descriptor has rank {desc.rank}, but there are {len(coords)} offsets")
    for coord in coords:
        check_dtype("an offset", coord, int32)
    if tile.shape != desc.shape:
        raise CompilationError(
            f"the descriptor's block shape {list(desc.shape)} differs from the buffer's shape {list(tile.shape)}"
        )
    if desc.dtype.signless is not tile.dtype:
        raise CompilationError(f"the descriptor's dtype {desc.dtype} differs from the buffer's {tile.dtype}")
    if max(tile.shape) > _MAX_EXTENT or not all(map(gf2.is_power_of_two, tile.shape)):
        raise CompilationError(f"each extent of a TDM block must be a power of two up to {_MAX_EXTENT}")
    offsets = tuple(views.offsets(tile.layout, tile.shape, tile.alloc_shape))
    if tile.rank != tile.layout.rank or offsets != gf2.units(len(offsets)):
        raise CompilationError(
            f"TDM needs a buffer whose rows follow one another, with no swizzle, but its layout is {tile.layout}",
            "use SwizzledSharedLayout(1, 1, 1, order) or PaddedSharedLayout.with_identity_for, in row-major order",
        )
    if tile.layout.padding(tile.tile_shape) != desc.layout.padding(desc.shape):
        raise CompilationError(
            f"the descriptor and the buffer have different layouts:\n    {desc.layout}\n    {tile.layout}"
        )


def padding_fields(tile: SharedType) -> tuple[int, int] | None:
    """How a descriptor encodes the interval and the amount."""
    padding = tile.layout.padding(tile.tile_shape)
    if not padding:
        return None
    interval, amount = (count * tile.dtype.itemsize for count in padding[0])
    if len(padding) > 1 or not 8 <= interval <= 1024 or amount % 4 or not 4 <= amount <= 512:
        raise CompilationError(
            f"TDM cannot pad by {[list(pair) for pair in padding]} elements of {tile.dtype}",
            "use one interval of 8 to 1024 bytes, and pad it by a multiple of 4 bytes, up to 512",
        )
    return gf2.log2(interval // 8), amount // 4 - 1


@op(
    "amdg.async_tdm_copy_global_to_local",
    _COPY | Trait.READS_GLOBAL,
    needs="tdm",
    queue="tdm",
    called="tdm.async_load",
    syntax="$desc[$coords] into $dst, $pred[[, barrier = $barrier]] attr-dict"
    " : type($desc)[[, type($barrier)]] -> type($dst)",
)
def tdm_load(
    desc: DescriptorType,
    coords: list[DType],
    dst: WritesAsync[SharedType],
    pred: DType,
    barrier: Signals[SharedType] | None = None,
) -> Type:
    """Each wave moves its share of the block, and then arrives once on the barrier."""
    _check_block(desc, coords, dst)
    padding_fields(dst)
    check_mask(pred)
    if barrier:
        check_mbarrier(barrier)
    return TOKEN


@op(
    "amdg.async_tdm_copy_local_to_global",
    _COPY | Trait.WRITES_GLOBAL,
    needs="tdm",
    queue="tdm",
    called="tdm.async_store",
    syntax="$desc[$coords] from $src attr-dict : type($src) -> type($desc)",
)
def tdm_store(desc: DescriptorType, coords: list[DType], src: ReadsAsync[SharedType]) -> None:
    _check_block(desc, coords, src)
    if src.layout.padding(src.tile_shape):
        raise CompilationError("TDM cannot store from a padded buffer", "use SwizzledSharedLayout(1, 1, 1, order)")


@op(
    "amdg.async_tdm_wait",
    Trait.ORDERED | Trait.COMPLETES,
    needs="tdm",
    queue="tdm",
    called="tdm.async_wait",
    syntax="[[$tokens]] attr-dict",
)
def tdm_wait(tokens: list[TokenType], *, num: int) -> Type:
    check_pending(num)
    return TOKEN
