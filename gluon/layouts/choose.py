"""Good layouts for a shape, a dtype and a target, for authors who have no reason to pick their own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod
from typing import Any

from gluon.core.errors import CompilationError
from gluon.layouts import arguments
from gluon.layouts.amd import AMDMFMALayout, AMDWMMALayout
from gluon.layouts.base import DistributedLayout
from gluon.layouts.distributed import AccumulatorLayout, BlockedLayout, DotOperandLayout
from gluon.layouts.nvidia import NVMMADistributedLayout

MFMA_VERSIONS = {"gfx908": 1, "gfx90a": 2, "gfx942": 3, "gfx950": 4}
WMMA_VERSIONS = {"gfx11": 1, "gfx120": 2, "gfx125": 3}  # by the start of the name


def architecture(target: Any) -> str:
    """The plain name, such as "sm_90", of a target or a device."""
    target = arguments.unwrap(target)
    name = str(getattr(target, "name", target)).removeprefix("emu:")
    if match := re.fullmatch(r"(sm_\d{2,3})[af]?", name):
        return match[1]
    if name in MFMA_VERSIONS or (re.fullmatch(r"gfx1\w{3}", name) and wmma_version(name)):
        return name
    raise CompilationError(f"unknown target {name!r}", 'name one such as "sm_80", "sm_90", "gfx942" or "gfx1200"')


def wmma_version(name: str) -> int | None:
    return next((version for prefix, version in WMMA_VERSIONS.items() if name.startswith(prefix)), None)


def warp_size_of(target: Any) -> int:
    return 64 if architecture(target) in MFMA_VERSIONS else 32


def blocked_layout_for(shape: Sequence[int], dtype: Any, target: Any, num_warps: int = 4) -> BlockedLayout:
    """A layout in which loads and stores of a row-major tile are coalesced, with up to 16 bytes a thread."""
    left = list(arguments.sizes(shape, "the shape"))
    order = arguments.row_major(len(left))
    counts = warp_size_of(target), arguments.power_of_two(num_warps, "num_warps")
    vector = min(128 // max(arguments.bitwidth(dtype), 8), max(prod(left) // prod(counts), 1), left[-1])
    levels = []
    for count in (vector, *counts):
        level = [1] * len(left)
        for dim in order:
            level[dim] = count if dim == 0 else min(count, left[dim])
            count, left[dim] = count // level[dim], max(left[dim] // level[dim], 1)
        levels.append(level)
    return BlockedLayout(levels[0], levels[1], levels[2], order)


def _warp_grid(m: int, n: int, tile: tuple[int, int], num_warps: int) -> list[int]:
    """Keeps each warp's share near a square, which makes it load the fewest operands."""
    grid = [1, 1]
    while prod(grid) < num_warps:
        rows, columns = m // grid[0], n // grid[1]
        grid[columns > tile[1] and (columns > rows or rows <= tile[0])] *= 2
    return grid


def _wgmma_layout(m: int, n: int, bits: int, num_warps: int) -> NVMMADistributedLayout:
    down = min(num_warps, m // 16)
    across = num_warps // down
    return NVMMADistributedLayout([3, 0], [down, across], [16, min(max(n // across, 8), 256), 256 // bits])


def _mfma_layout(m: int, n: int, bits: int, version: int, num_warps: int) -> AMDMFMALayout:
    size = 32 if min(m, n) >= 32 and m * n >= 1024 * num_warps and bits < 64 else 16
    per_lane = {8: 8 if version >= 3 else 4, 16: 8 if version >= 4 else 4}.get(bits, 1)
    warps = _warp_grid(m, n, (size, size), num_warps)
    return AMDMFMALayout(version, [size, size, per_lane * 64 // size], True, warps, max(bits, 32))


def mma_layout_for(
    shape: Sequence[int], dtype: Any, target: Any, num_warps: int = 4, warpgroup: bool | None = None
) -> AccumulatorLayout:
    """The layout of an accumulator of shape [M, N], for operands of `dtype`, on the target's matrix instruction.

    On sm_90 that is `warpgroup_mma` if there are at least 4 warps and 64 rows, or as `warpgroup` says; else, and on
    other NVIDIA targets, it is `mma_v2`.
    """
    m, n = arguments.integers(shape, "the accumulator's shape [M, N]", 2)
    name, num_warps = architecture(target), arguments.power_of_two(num_warps, "num_warps")
    bits = arguments.one_of(arguments.bitwidth(dtype), (8, 16, 32, 64), "the bit width of an MMA's operands")
    fits = name == "sm_90" and num_warps >= 4 and m >= 64 and bits < 64
    warpgroup = fits if arguments.unwrap(warpgroup) is None else arguments.flag(warpgroup, "warpgroup")
    layout: AccumulatorLayout
    if warpgroup and not fits:
        raise CompilationError("warpgroup_mma needs sm_90, 4 warps or more, 64 rows or more, and at most 32 bits")
    if warpgroup:
        layout = _wgmma_layout(arguments.power_of_two(m, "M"), n, bits, num_warps)
    elif name in MFMA_VERSIONS:
        layout = _mfma_layout(m, n, bits, MFMA_VERSIONS[name], num_warps)
    elif version := wmma_version(name):
        depth = {8: 64, 16: 32}.get(bits, 4) if version == 3 else 16
        layout = AMDWMMALayout(version, True, _warp_grid(m, n, (16, 16), num_warps), [16, 16, depth])
    else:
        layout = NVMMADistributedLayout([2, 0], _warp_grid(m, n, (16, 8), num_warps), [16, 8])
    layout.linear((m, n))
    return layout


def k_width_for(accumulator: DistributedLayout, dtype: Any) -> int:
    """The `k_width` with which operands of `dtype` feed the instruction of an accumulator's layout."""
    layout = arguments.unwrap(accumulator)
    if isinstance(layout, NVMMADistributedLayout):
        return max(32 // arguments.bitwidth(dtype), 1)
    if isinstance(layout, AMDMFMALayout):
        m, n, k = layout.instr_shape
        return max(k * min(m, n) // 64, 1)
    if isinstance(layout, AMDWMMALayout):
        k = layout.instr_shape[2]
        return {1: k, 2: k // 2, 3: min(k // 2, 16 if k == 128 else 8)}[layout.version]
    if isinstance(layout, BlockedLayout):
        return 0
    raise CompilationError(f"{layout!r} is not the layout of an accumulator", "make one with mma_layout_for")


def operand_layout_for(operand_index: int, accumulator: AccumulatorLayout, dtype: Any) -> DotOperandLayout:
    """The layout of operand A (0) or B (1), in registers."""
    return DotOperandLayout(operand_index, accumulator, k_width_for(accumulator, dtype))
