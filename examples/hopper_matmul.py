"""A persistent, warp-specialized matmul for Hopper.

One warp feeds a ring of operand tiles by TMA, and two warpgroups each multiply half the rows of the output tile.
The CTAs of a cluster take tiles that lie one above the other, so each loads a part of B and multicasts it to all.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import (
    cluster,
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from gluon.nvidia.hopper import TensorDescriptor
from gluon.pipeline import Channel

ROWS = gl.constexpr(64)  # of one warpgroup
PIECE = gl.constexpr(64)  # columns of C that go out in one TMA store


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    cluster: int
    sweep: int  # rows of clusters that walk along N together, so that their operands meet in L2
    precise: bool  # whether sums of fp8 products move to a true float32 accumulator after each step
    defer: bool = True

    def b_shape(self, transposed):
        return (self.n, self.k) if transposed else (self.k, self.n)


@gluon.aggregate
class Schedule:
    """The output tiles of this CTA."""

    rows: gl.tensor
    columns: gl.tensor
    steps: gl.tensor
    tiling: gl.constexpr

    @gluon.jit
    def first(self):
        return gl.program_id(0) // self.tiling.cluster

    @gluon.jit
    def stride(self):
        return gl.num_programs(0) // self.tiling.cluster

    @gluon.jit
    def corner(self, tile):
        T: gl.constexpr = self.tiling
        band, within = tile // (T.sweep * self.columns), tile % (T.sweep * self.columns)
        height = min(self.rows - band * T.sweep, T.sweep)
        row, column = band * T.sweep + within % height, within // height
        if band % 2:  # turning back finds the last columns of B still in L2
            column = self.columns - 1 - column
        return (row * T.cluster + gl.program_id(0) % T.cluster) * T.m, column * T.n


@gluon.jit
def load(ring, schedule, a, b, B_TRANSPOSED: gl.constexpr):
    T: gl.constexpr = schedule.tiling
    SHARE: gl.constexpr = b.block_shape[0]
    for tile in range(schedule.first(), schedule.rows * schedule.columns, schedule.stride()):
        m, n = schedule.corner(tile)
        for k in range(0, schedule.steps * T.k, T.k):
            slot, ring = ring.acquire()
            slot.commit()
            a_tile, b_tile = slot.buffers
            tma.async_load(a, [m, k], slot.full, a_tile)
            row, column = (n, k) if B_TRANSPOSED else (k, n)
            if T.cluster == 1:
                tma.async_load(b, [row, column], slot.full, b_tile)
            else:
                for first in gl.static_range(0, b_tile.shape[0], SHARE):
                    if cluster.rank() == first // SHARE % T.cluster:
                        share = b_tile.slice(first, SHARE)
                        tma.async_load(b, [row + first, column], slot.full, share, multicast=2**T.cluster - 1)


@gluon.jit
def multiply(ring, acc, T: gl.constexpr, HALF: gl.constexpr, B_TRANSPOSED: gl.constexpr, FIRST: gl.constexpr = False):
    """Starts this step's MMA, and frees the operands of the one before."""
    before = ring.previous()
    slot, ring = ring.wait()
    a, b = slot.buffers[0].slice(HALF * ROWS, ROWS), slot.buffers[1]
    if B_TRANSPOSED:
        b = b.permute([1, 0])
    run: gl.constexpr = T.k if T.precise else None
    acc = warpgroup_mma(a, b, acc, use_acc=not FIRST, max_num_imprecise_acc=run, is_async=True)
    if not FIRST:
        acc = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[acc]))
        before.release()
    return ring, acc


@gluon.jit
def store(c, staging, result, m, n, PART: gl.constexpr):
    """Sends PIECE columns of the result on their way."""
    buffer = staging.index(PART % 2)
    tma.store_wait(0 if PART == 0 and result.shape[1] // PIECE % 2 else 1)
    buffer.store(result.slice(PART * PIECE, PIECE, dim=1))
    fence_async_shared()
    tma.async_store(c, [m, n + PART * PIECE], buffer)


@gluon.jit
def compute(ring, schedule, c, HALF: gl.constexpr, B_TRANSPOSED: gl.constexpr):
    """A finished tile stays in registers, and is stored piece by piece while the next one's first MMAs run."""
    T: gl.constexpr = schedule.tiling
    PIECES: gl.constexpr = T.n // PIECE
    layout = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(T.n, 128) if T.precise else T.n, T.k // 4])
    staging = gl.allocate_shared_memory(c.dtype, [2, ROWS, PIECE], c.layout)
    result, m, n = gl.zeros([ROWS, T.n], c.dtype, layout), 0, 0
    for tile in range(schedule.first(), schedule.rows * schedule.columns, schedule.stride()):
        acc = warpgroup_mma_init(gl.zeros([ROWS, T.n], gl.float32, layout))
        for step in gl.static_range(PIECES):
            ring, acc = multiply(ring, acc, T, HALF, B_TRANSPOSED, step == 0)
            if T.defer and tile != schedule.first():
                store(c, staging, result, m + HALF * ROWS, n, step)
        m, n = schedule.corner(tile)
        for _ in range(PIECES, schedule.steps):
            ring, acc = multiply(ring, acc, T, HALF, B_TRANSPOSED)
        total = warpgroup_mma_wait(0, deps=[acc])
        ring.previous().release()
        result = total.to(c.dtype)
        if not T.defer:
            for part in gl.static_range(PIECES):
                store(c, staging, result, m + HALF * ROWS, n, part)
    if T.defer:
        for part in gl.static_range(PIECES):
            store(c, staging, result, m + HALF * ROWS, n, part)
    tma.store_wait(0)


@gluon.jit
def matmul_kernel(a, b, c, T: gl.constexpr, B_TRANSPOSED: gl.constexpr):
    a_tiles = gl.allocate_shared_memory(a.dtype, [T.stages, T.m, T.k], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [T.stages, *T.b_shape(B_TRANSPOSED)], b.layout)
    nbytes: gl.constexpr = (a_tiles.nbytes + b_tiles.nbytes) // T.stages
    ring = Channel.over([a_tiles, b_tiles], consumer_warps=8, nbytes=nbytes, ctas=T.cluster)
    if T.cluster > 1:
        cluster.barrier()
    steps = max(gl.cdiv(a.shape[1], T.k), T.n // PIECE)  # TMA reads zeros past the end of K
    schedule = Schedule(gl.cdiv(c.shape[0], T.m * T.cluster), gl.cdiv(c.shape[1], T.n), steps, T)
    gl.warp_specialize(
        [
            (compute, (ring, schedule, c, 0, B_TRANSPOSED)),
            (compute, (ring, schedule, c, 1, B_TRANSPOSED)),
            (load, (ring, schedule, a, b, B_TRANSPOSED)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@lru_cache
def _layout(block, dtype):
    return gl.NVMMASharedLayout.get_default_for(block, dtype, ragged=any(size & size - 1 for size in block))


def launch(a, b, c, transposed, tiling):
    """`c = a @ b`, where B lies in memory as [N, K] if `transposed`."""
    (m, k), n = a.shape, c.shape[1]
    rows, columns = b_shape = tiling.b_shape(transposed)
    b_block = rows if tiling.cluster == 1 else math.gcd(rows // tiling.cluster, 256), columns
    info = gluon.array_info(b)
    flip = -1 if transposed else 1
    descriptors = (
        TensorDescriptor.from_tensor(a, (tiling.m, tiling.k), _layout((tiling.m, tiling.k), gluon.dtype_of(a))),
        TensorDescriptor(b, info.shape[::flip], info.strides[::flip], b_block, _layout(b_shape, gluon.dtype_of(b))),
        TensorDescriptor.from_tensor(c, (64, 64), _layout((64, 64), gluon.dtype_of(c))),
    )
    clusters = gluon.cdiv(m, tiling.m * tiling.cluster) * gluon.cdiv(n, tiling.n)
    programs = min(clusters, gluon.device_of(a).multiprocessors // tiling.cluster) * tiling.cluster
    return matmul_kernel[(programs,)](*descriptors, tiling, transposed, cluster_size=tiling.cluster)
