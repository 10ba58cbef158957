"""Triton's spellings of the layouts that every target has. The readers' parameters are the names in the text."""

from __future__ import annotations

from typing import Any

from gluon import layouts
from gluon.ir.text.registry import Fields, in_braces, listed, register_spelling
from gluon.layouts import Layout, cga


def cga_field(layout: Any) -> Fields:
    return {"CGALayout": layout.cga_layout} if layout.cga_layout else {}


def _write_blocked(layout: layouts.BlockedLayout) -> Fields:
    return {
        "sizePerThread": layout.size_per_thread,
        "threadsPerWarp": layout.threads_per_warp,
        "warpsPerCTA": layout.warps_per_cta,
        "order": layout.order,
        **cga_field(layout),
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
    return {**swizzle, "order": layout.order, **cga_field(layout)}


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


register_spelling(layouts.AutoLayout, "gluon.auto_encoding")
register_spelling(layouts.CoalescedLayout, "gluon.coalesced_encoding")
register_spelling(layouts.BlockedLayout, "ttg.blocked", "blocked", write=_write_blocked, read=_read_blocked)
register_spelling(layouts.SliceLayout, "ttg.slice")
register_spelling(
    layouts.DotOperandLayout,
    "ttg.dot_op",
    write=_write_dot_operand,
    read=lambda opIdx, parent, kWidth=0: layouts.DotOperandLayout(opIdx, parent, kWidth),
)
register_spelling(layouts.DistributedLinearLayout, "ttg.linear", "linear", write=_write_linear, read=_read_linear)
register_spelling(
    layouts.SwizzledSharedLayout, "ttg.swizzled_shared", "shared", write=_write_swizzled, read=_read_swizzled
)
register_spelling(
    layouts.PaddedSharedLayout,
    "ttg.padded_shared",
    "shared",
    write=_write_padded,
    read=_read_padded,
    frame=_frame_padded,
)
register_spelling(
    layouts.SharedLinearLayout,
    "ttg.shared_linear",
    "shared",
    write=_write_shared_linear,
    read=lambda offset, block=(), alignment=16: layouts.SharedLinearLayout(offset, block, alignment),
    frame=_frame_shared_linear,
)
register_spelling(layouts.SharedViewLayout, "glx.shared_view", "shared")
