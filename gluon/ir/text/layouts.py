"""Triton's spellings of the layouts in `gluon.layouts`. The readers' parameters are the names in the text."""

from __future__ import annotations

from typing import Any

from gluon import layouts
from gluon.ir.text.registry import Fields, in_braces, listed, register_layout
from gluon.layouts import Layout, cga


def _cga(layout: Any) -> Fields:
    return {"CGALayout": layout.cga_layout} if layout.cga_layout else {}


def _write_blocked(layout: layouts.BlockedLayout) -> Fields:
    return {
        "sizePerThread": layout.size_per_thread,
        "threadsPerWarp": layout.threads_per_warp,
        "warpsPerCTA": layout.warps_per_cta,
        "order": layout.order,
        **_cga(layout),
    }


def _read_blocked(sizePerThread: Any, threadsPerWarp: Any, warpsPerCTA: Any, order: Any, CGALayout: Any = ()) -> Layout:
    return layouts.BlockedLayout(sizePerThread, threadsPerWarp, warpsPerCTA, order, CGALayout)


def _write_dot_operand(layout: layouts.DotOperandLayout) -> Fields:
    width = {"kWidth": layout.k_width} if layout.k_width else {}
    return {"opIdx": layout.operand_index, "parent": layout.parent, **width}


def _spanned(*groups: Any) -> list[int]:
    """The smallest shape that holds some bases. The text gives no other."""
    bases = [base for group in groups for base in group]
    return list(cga.splits(bases, len(bases[0]) if bases else 0))


def _write_linear(layout: layouts.DistributedLinearLayout) -> Fields | None:
    bases = layout.reg_bases, layout.lane_bases, layout.warp_bases, layout.block_bases
    return dict(zip(("register", "lane", "warp", "block"), bases)) if _spanned(*bases) == list(layout.shape) else None


def _read_linear(register: Any, lane: Any, warp: Any, block: Any) -> Layout:
    return layouts.DistributedLinearLayout(register, lane, warp, block, _spanned(register, lane, warp, block))


def _write_swizzled(layout: Any) -> Fields:
    swizzle = {"vec": layout.vec, "perPhase": layout.per_phase, "maxPhase": layout.max_phase}
    return {**swizzle, "order": layout.order, **_cga(layout)}


def _read_swizzled(vec: int, perPhase: int, maxPhase: int, order: Any, CGALayout: Any = ()) -> Layout:
    return layouts.SwizzledSharedLayout(vec, perPhase, maxPhase, order, CGALayout)


def _write_padded(layout: layouts.PaddedSharedLayout) -> Fields | None:
    if _spanned(layout.offset_bases, layout.block_bases) != list(layout.shape):
        return None
    padding = [f"{interval}:+{amount}" for interval, amount in layout.interval_padding_pairs]
    return {"padding": padding, "offset": layout.offset_bases, "block": layout.block_bases}


def _frame_padded(fields: dict[str, str]) -> str:
    padding = fields.pop("padding").replace('"', "")
    return f"<{padding} {{{listed(fields)}}}>"


def _read_padded(padding: Any, offset: Any = (), block: Any = (), order: Any = None, shape: Any = None) -> Layout:
    if order is not None:
        return layouts.PaddedSharedLayout.with_identity_for(padding, shape, order)
    return layouts.PaddedSharedLayout(padding, offset, block, _spanned(offset, block))


def _write_shared_linear(layout: layouts.SharedLinearLayout) -> Fields:
    block = {"block": layout.block_bases} if layout.block_bases else {}
    return {"offset": layout.offset_bases, **block, "alignment": layout.alignment}


def _frame_shared_linear(fields: dict[str, str]) -> str:
    alignment = fields.pop("alignment")
    return f"{in_braces(fields)[:-1]}, alignment = {alignment}>"


def _write_nvidia_mma(layout: layouts.NVMMADistributedLayout) -> Fields:
    version = {"versionMajor": layout.version[0], "versionMinor": layout.version[1]}
    return {**version, "warpsPerCTA": layout.warps_per_cta, **_cga(layout), "instrShape": layout.instr_shape}


def _read_nvidia_mma(
    versionMajor: int, versionMinor: int, warpsPerCTA: Any, instrShape: Any, CGALayout: Any = ()
) -> Layout:
    return layouts.NVMMADistributedLayout([versionMajor, versionMinor], warpsPerCTA, instrShape, CGALayout)


def _write_nvmma_shared(layout: layouts.NVMMASharedLayout) -> Fields | None:
    if layout.ragged:
        return None
    return {
        "swizzlingByteWidth": layout.swizzle_byte_width,
        "transposed": layout.transposed,
        "elementBitWidth": layout.element_bitwidth,
        **({"fp4Padded": True} if layout.fp4_padded else {}),
        **(_cga(layout) or ({"rank": layout.rank} if layout.rank != 2 else {})),
    }


def _read_nvmma_shared(
    swizzlingByteWidth: int,
    elementBitWidth: int,
    transposed: bool = False,
    fp4Padded: bool = False,
    rank: int = 2,
    CGALayout: Any = (),
) -> Layout:
    rank = len(CGALayout[0]) if CGALayout else rank
    return layouts.NVMMASharedLayout(swizzlingByteWidth, elementBitWidth, rank, transposed, fp4Padded, CGALayout)


register_layout(layouts.AutoLayout, "gluon.auto_encoding")
register_layout(layouts.CoalescedLayout, "gluon.coalesced_encoding")
register_layout(layouts.BlockedLayout, "ttg.blocked", "blocked", write=_write_blocked, read=_read_blocked)
register_layout(layouts.SliceLayout, "ttg.slice")
register_layout(
    layouts.DotOperandLayout,
    "ttg.dot_op",
    write=_write_dot_operand,
    read=lambda opIdx, parent, kWidth=0: layouts.DotOperandLayout(opIdx, parent, kWidth),
)
register_layout(layouts.DistributedLinearLayout, "ttg.linear", "linear", write=_write_linear, read=_read_linear)
register_layout(
    layouts.SwizzledSharedLayout, "ttg.swizzled_shared", "shared", write=_write_swizzled, read=_read_swizzled
)
register_layout(
    layouts.PaddedSharedLayout,
    "ttg.padded_shared",
    "shared",
    write=_write_padded,
    read=_read_padded,
    frame=_frame_padded,
)
register_layout(
    layouts.SharedLinearLayout,
    "ttg.shared_linear",
    "shared",
    write=_write_shared_linear,
    read=lambda offset, block=(), alignment=16: layouts.SharedLinearLayout(offset, block, alignment),
    frame=_frame_shared_linear,
)
register_layout(layouts.SharedViewLayout, "glx.shared_view", "shared")
register_layout(layouts.NVMMADistributedLayout, "ttg.nvidia_mma", "mma", write=_write_nvidia_mma, read=_read_nvidia_mma)
register_layout(
    layouts.NVMMASharedLayout, "ttg.nvmma_shared", "shared", write=_write_nvmma_shared, read=_read_nvmma_shared
)
