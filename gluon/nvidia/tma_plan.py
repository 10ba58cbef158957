"""Which TMA copies make up a block. The type rule, the lowering and the host's descriptor all ask here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from gluon import layouts
from gluon.core.errors import CompilationError
from gluon.ir.types import DescriptorType, SharedType
from gluon.layouts import cga, gf2, views
from gluon.layouts.linear import Shape, dim_shift, flatten
from gluon_runtime.program import TileSpec

_COPY_ALIGNMENT = 128


@dataclass(frozen=True)
class Box:
    coords: Shape  # within this CTA's part of the block
    offset: int  # bytes from the view's origin, before padding


def tile_spec(desc: DescriptorType) -> TileSpec:
    layout = desc.layout
    if not isinstance(layout, layouts.NVMMASharedLayout) or layout.transposed:
        raise CompilationError(f"a tensor descriptor needs an NVMMASharedLayout that is not transposed, not {layout}")
    ones = (1,) * (desc.rank - layout.rank)
    if ones + desc.tile_shape != desc.shape or layout.rank > desc.rank:
        raise CompilationError(f"the descriptor's block has rank {desc.rank}, but its layout has rank {layout.rank}")
    if layout.element_bitwidth != desc.dtype.primitive_bitwidth:
        raise CompilationError(
            f"the descriptor's layout has element_bitwidth={layout.element_bitwidth}, but its dtype is {desc.dtype}"
        )
    box = ones + layout.tma_box(desc.tile_shape)
    if box[-1] * desc.dtype.itemsize % 16:
        raise CompilationError(
            f"the last dimension of a TMA block must take a multiple of 16 bytes, not {box[-1] * desc.dtype.itemsize}"
        )
    return TileSpec(desc.shape, box, layout.swizzle_byte_width, layout.fp4_padded)


@lru_cache(maxsize=1024)
def plan_boxes(desc: DescriptorType, tile: SharedType) -> list[Box]:
    box, size = tile_spec(desc).box, desc.dtype.itemsize
    if tile.rank != tile.layout.rank:
        raise CompilationError(f"the buffer has rank {tile.rank} but its layout has rank {tile.layout.rank}")
    own, written = views.offsets(tile.layout, tile.shape, tile.alloc_shape), desc.layout.offsets(desc.tile_shape)
    inside = [dim_shift(desc.shape, dim) + bit for dim, extent in enumerate(box) for bit in range(gf2.log2(extent))]
    same_ctas = views.blocks(tile.layout, tile.shape, tile.alloc_shape) == desc.layout.linear(desc.tile_shape)["block"]
    cuts_a_box = any(
        interval <= gf2.union(own[bit] for bit in inside) for interval, _ in tile.layout.padding(tile.tile_shape)
    )
    if any(own[bit] != written[bit] for bit in inside) or not same_ctas or cuts_a_box:
        raise CompilationError(
            f"the descriptor's layout differs from the buffer's:\n    {desc.layout}\n    {tile.layout}",
            "allocate the buffer with desc.layout",
        )
    local = cga.shape_per_cta(desc.layout.cga_layout, desc.tile_shape)  # type: ignore[attr-defined]
    local = (*desc.shape[: -len(local)], *local)
    corners = product(*(range(0, extent, step) for extent, step in zip(local, box)))
    boxes = [Box(corner, gf2.apply(own, flatten(corner, desc.shape)) * size) for corner in corners]
    if any(box.offset % _COPY_ALIGNMENT for box in boxes):
        raise CompilationError(
            f"TMA needs each piece of the block on a multiple of {_COPY_ALIGNMENT} bytes of shared memory"
        )
    return boxes
