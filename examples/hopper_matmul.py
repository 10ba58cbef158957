"""A persistent, warp-specialized matmul for Hopper.

One warp feeds a ring of operand tiles by TMA, and each warpgroup multiplies 64 rows of the output tile.
The CTAs of a cluster take tiles that lie one above the other, so each loads a part of B and multicasts it to all.
"""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import (
    cluster,
    fence_async_shared,
    grid_dependency_wait,
    launch_dependents,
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
    cluster: int = 1
    precise: bool = False  # whether sums of fp8 products move to a true float32 accumulator after each step
    sweep: int = 16  # rows of tiles that walk along N together, so that their operands meet in L2

    @property
    def stages(self):
        """As many as fit beside the buffers for C. A step is always 128 bytes deep."""
        return min((226 * 1024 - self.m * 256) // ((self.m + self.n) * 128), 8)

    @property
    def defers(self):
        """Whether the registers hold a finished tile beside the next one."""
        return not (self.precise and self.n > 128)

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
        SWEEP: gl.constexpr = T.sweep // T.cluster
        band, within = tile // (SWEEP * self.columns), tile % (SWEEP * self.columns)
        height = min(self.rows - band * SWEEP, SWEEP)
        row, column = band * SWEEP + within % height, within // height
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
def multiply(ring, acc, T: gl.constexpr, TOP: gl.constexpr, B_TRANSPOSED: gl.constexpr, FIRST: gl.constexpr = False):
    """Starts this step's MMA, and frees the operands of the one before."""
    before = ring.previous()
    slot, ring = ring.wait()
    a, b = slot.buffers[0].slice(TOP, ROWS), slot.buffers[1]
    if B_TRANSPOSED:
        b = b.permute([1, 0])
    if T.precise:  # the additions need the product, so nothing stays in flight
        acc = warpgroup_mma_init(warpgroup_mma(a, b, acc, use_acc=not FIRST, max_num_imprecise_acc=T.k))
        slot.release()
    else:
        acc = warpgroup_mma(a, b, acc, use_acc=not FIRST, is_async=True)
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
def compute(ring, schedule, c, TOP: gl.constexpr, B_TRANSPOSED: gl.constexpr):
    """A finished tile stays in registers, and is stored piece by piece while the next one's first MMAs run."""
    T: gl.constexpr = schedule.tiling
    PIECES: gl.constexpr = T.n // PIECE
    layout = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128 if T.precise and T.n > 192 else T.n, T.k // 4])
    staging = gl.allocate_shared_memory(c.dtype, [2, ROWS, PIECE], c.layout)
    result, m, n = gl.zeros([ROWS, T.n], c.dtype, layout), 0, 0
    for tile in range(schedule.first(), schedule.rows * schedule.columns, schedule.stride()):
        acc = warpgroup_mma_init(gl.zeros([ROWS, T.n], gl.float32, layout))
        for step in gl.static_range(PIECES):
            ring, acc = multiply(ring, acc, T, TOP, B_TRANSPOSED, step == 0)
            if T.defers and tile != schedule.first():
                store(c, staging, result, m + TOP, n, step)
        m, n = schedule.corner(tile)
        for _ in range(PIECES, schedule.steps):
            ring, acc = multiply(ring, acc, T, TOP, B_TRANSPOSED)
        total = warpgroup_mma_wait(0, deps=[acc])
        if not T.precise:
            ring.previous().release()
        result = total.to(c.dtype)
        if not T.defers:
            for part in gl.static_range(PIECES):
                store(c, staging, result, m + TOP, n, part)
    if T.defers:
        for part in gl.static_range(PIECES):
            store(c, staging, result, m + TOP, n, part)
    tma.store_wait(0)


@gluon.jit
def matmul_kernel(a, b, c, T: gl.constexpr, B_TRANSPOSED: gl.constexpr):
    a_tiles = gl.allocate_shared_memory(a.dtype, [T.stages, T.m, T.k], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [T.stages, *T.b_shape(B_TRANSPOSED)], b.layout)
    nbytes: gl.constexpr = (a_tiles.nbytes + b_tiles.nbytes) // T.stages
    ring = Channel.over([a_tiles, b_tiles], consumer_warps=T.m // 16, nbytes=nbytes, ctas=T.cluster)
    if T.cluster > 1:
        cluster.barrier()
    steps = max(gl.cdiv(a.shape[1], T.k), T.n // PIECE)  # TMA reads zeros past the end of K
    schedule = Schedule(gl.cdiv(c.shape[0], T.m * T.cluster), gl.cdiv(c.shape[1], T.n), steps, T)
    grid_dependency_wait()  # all above overlaps the end of the kernel before
    launch_dependents()
    gl.warp_specialize(
        [
            *[(compute, (ring, schedule, c, top, B_TRANSPOSED)) for top in gl.static_range(0, T.m, ROWS)],
            (load, (ring, schedule, a, b, B_TRANSPOSED)),
        ],
        worker_num_warps=[4, 1][-T.m // ROWS :],
        worker_num_regs=[232, 40][-T.m // ROWS :],
    )


def choose_tiling(m, n, itemsize, aligned, precise, multiprocessors):
    """The tile with which the busiest multiprocessor is done first."""

    def time(tile):
        rows, columns = tile
        waves = gluon.cdiv(gluon.cdiv(m, rows) * gluon.cdiv(n, columns), multiprocessors)
        # A step waits for the tensor cores or for L2, where rows that straddle cache lines take twice the requests.
        step = max(rows * columns, (68 if aligned else 136) * (rows + columns))
        return waves * (step + (0 if precise else 20) * (rows + columns))  # moving operands costs power, so clock rate

    rows, columns = min(product((128, 64), (256, 192, 128, 64)), key=time)
    shares = (precise or not aligned) and m > rows  # multicast saves a third of the requests
    return Tiling(rows, columns, 128 // itemsize, 2 if shares else 1, precise)


@lru_cache(maxsize=1024)
def plan(m, n, dtype, result_dtype, aligned, transposed, precise, multiprocessors, tiling):
    """The tiling, the grid, and the block and layout of each descriptor."""

    def layout(tile, dtype):
        return gl.NVMMASharedLayout.get_default_for(tile, dtype, ragged=192 in tile)

    tiling = tiling or choose_tiling(m, n, dtype.itemsize, aligned, precise, multiprocessors)
    tiles = gluon.cdiv(m, tiling.m * tiling.cluster) * gluon.cdiv(n, tiling.n)
    waves = gluon.cdiv(tiles, multiprocessors // tiling.cluster)
    grid = (gluon.cdiv(tiles, waves) * tiling.cluster,)  # no more than it takes: idle ones leave power to the rest
    a_tile, b_tile, c_tile = (tiling.m, tiling.k), tiling.b_shape(transposed), (ROWS.value, PIECE.value)
    b_share = b_tile if tiling.cluster == 1 else (math.gcd(b_tile[0] // tiling.cluster, 256), b_tile[1])
    blocks = (a_tile, layout(a_tile, dtype)), (b_share, layout(b_tile, dtype)), (c_tile, layout(c_tile, result_dtype))
    return tiling, grid, blocks


def launch(a, b, c, transposed=False, precise=False, tiling=None):
    """`c = a @ b`, where B lies in memory as [N, K] if `transposed`."""
    left, right, flip = gluon.array_info(a), gluon.array_info(b), -1 if transposed else 1
    aligned = (left.strides[0] | right.strides[transposed]) * left.itemsize % 128 == 0
    dtypes, multiprocessors = map(gluon.dtype_of, (a, c)), gluon.device_of(a).multiprocessors
    tiling, grid, blocks = plan(*c.shape, *dtypes, aligned, transposed, precise, multiprocessors, tiling)
    descriptors = (
        TensorDescriptor.from_tensor(a, *blocks[0]),
        TensorDescriptor(b, right.shape[::flip], right.strides[::flip], *blocks[1]),
        TensorDescriptor.from_tensor(c, *blocks[2]),
    )
    return matmul_kernel[grid](*descriptors, tiling, transposed, cluster_size=tiling.cluster, launch_pdl=True)
