"""Kernel fragments that the AMD calibration cases share. They work at both wave sizes."""

import gluon
import gluon.language as gl

TARGETS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200", "gfx1250"]


@gluon.constexpr_function
def rows_layout(per_thread, wave_size):
    return gl.BlockedLayout([1, per_thread], [wave_size // 8, 8], [4, 1], [1, 0])


@gluon.jit
def offsets(M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    rows, columns = gl.arange(0, M, gl.SliceLayout(1, layout)), gl.arange(0, N, gl.SliceLayout(0, layout))
    return rows[:, None] * N + columns[None, :]


@gluon.jit
def read(pointer, M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    return gl.load(pointer + offsets(M, N, layout))


@gluon.jit
def write(pointer, tile):
    layout: gl.constexpr = tile.type.layout
    gl.store(pointer + offsets(tile.shape[0], tile.shape[1], layout), tile)
