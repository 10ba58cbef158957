"""A persistent, warp-specialized matmul for Blackwell, in fp16, bf16 or fp8.

One warp feeds a ring of operand tiles by TMA, and a second starts the MMAs. Tensor memory holds two accumulators, so
the kernel's own four warps write one tile of C out while the tensor core is at the next.
"""

import os
from functools import lru_cache

import ml_dtypes
import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.blackwell import (
    TensorMemoryLayout,
    allocate_tensor_memory,
    fence_async_shared,
    mbarrier,
    tcgen05_commit,
    tcgen05_mma,
    tma,
)
from gluon.nvidia.blackwell import TensorDescriptor
from gluon.pipeline import Channel

ROWS = 128  # of a tile: one for each lane of tensor memory
ROW_BYTES = 128  # of all blocks in shared memory: the widest swizzle
RING_BYTES = 192 << 10
SWEEP = gl.constexpr(16)  # rows of tiles that walk along N together, so that their operands meet in L2


@gluon.aggregate
class Schedule:
    """The tiles of C, each of M by N. A program takes every `num_programs`-th."""

    rows: gl.tensor
    columns: gl.tensor
    M: gl.constexpr
    N: gl.constexpr

    @staticmethod
    @gluon.jit
    def over(c, M: gl.constexpr, N: gl.constexpr):
        return Schedule(gl.cdiv(c.shape[0], M), gl.cdiv(c.shape[1], N), M, N)

    @gluon.jit
    def count(self):
        return gl.cdiv(self.rows * self.columns - gl.program_id(0), gl.num_programs(0))

    @gluon.jit
    def corner(self, turn):
        tile = gl.program_id(0) + turn * gl.num_programs(0)
        top, within = tile // (SWEEP * self.columns) * SWEEP, tile % (SWEEP * self.columns)
        height = min(self.rows - top, SWEEP)
        return (top + within % height) * self.M, within // height * self.N

    @gluon.jit
    def accumulators(self):
        layout: gl.constexpr = TensorMemoryLayout((self.M, self.N), col_stride=1)
        return Channel.over([allocate_tensor_memory(gl.float32, [2, self.M, self.N], layout)], consumer_warps=1)


@gluon.jit
def load(schedule, operands, a, b, B_TRANSPOSED: gl.constexpr):
    for turn in range(schedule.count()):
        m, n = schedule.corner(turn)
        for k in range(0, a.shape[1], a.block_shape[1]):
            slot, operands = operands.acquire()
            slot.commit()
            tma.async_load(a, [m, k], slot.full, slot.buffers[0])
            tma.async_load(b, [n, k] if B_TRANSPOSED else [k, n], slot.full, slot.buffers[1])


@gluon.jit
def multiply(schedule, operands, results, steps, B_TRANSPOSED: gl.constexpr):
    """Never waits for an MMA: the tensor core itself hands back the operands, and hands on the result."""
    for _ in range(schedule.count()):
        acc, results = results.acquire()
        for step in range(steps):
            slot, operands = operands.wait()
            a, b = slot.buffers
            if B_TRANSPOSED:
                b = b.permute([1, 0])
            tcgen05_mma(a, b, acc.buffer, use_acc=step > 0, mbarriers=[slot.empty])
        tcgen05_commit(acc.full)


@gluon.jit
def store(schedule, results, c):
    """A tile goes out in pieces of a few columns, through two buffers that take turns."""
    PIECE: gl.constexpr = c.block_shape[1]
    staging = gl.allocate_shared_memory(c.dtype, [2, schedule.M, PIECE], c.layout)
    for turn in range(schedule.count()):
        m, n = schedule.corner(turn)
        acc, results = results.wait()
        for column in gl.static_range(0, schedule.N, PIECE):
            piece = acc.buffer.slice(column, PIECE).load()
            if column + PIECE == schedule.N:
                mbarrier.arrive(acc.empty)
            buffer = staging.index(column // PIECE % 2)
            tma.store_wait(1)
            buffer.store(piece.to(c.dtype))
            fence_async_shared()
            tma.async_store(c, [m, n + column], buffer)
    tma.store_wait(0)


@gluon.jit
def matmul_kernel(a, b, c, STAGES: gl.constexpr, B_TRANSPOSED: gl.constexpr):
    schedule = Schedule.over(c, a.block_shape[0], b.block_shape[0 if B_TRANSPOSED else 1])
    operands, results = Channel.allocate(STAGES, [a, b], consumer_warps=1), schedule.accumulators()
    gl.warp_specialize(
        [
            (store, (schedule, results, c)),
            (multiply, (schedule, operands, results, gl.cdiv(a.shape[1], a.block_shape[1]), B_TRANSPOSED)),
            (load, (schedule, operands, a, b, B_TRANSPOSED)),
        ],
        worker_num_warps=[1, 1],
        worker_num_regs=[40, 40],
    )


@lru_cache
def _layout(block, dtype):
    return gl.NVMMASharedLayout.get_default_for(block, dtype)


def describe(array, block, transposed=False):
    info, flip = gluon.array_info(array), -1 if transposed else 1
    shape, strides, block = info.shape[::flip], info.strides[::flip], block[::flip]
    return TensorDescriptor(array, shape, strides, block, _layout(block, gluon.dtype_of(array)))


def describe_result(c):
    return describe(c, (ROWS, min(ROW_BYTES // gluon.dtype_of(c).itemsize, 64)))


def grid(c, columns):
    tiles = gluon.cdiv(c.shape[0], ROWS) * gluon.cdiv(c.shape[1], columns)
    return (min(tiles, gluon.device_of(c).multiprocessors),)


def launch(a, b, c, transposed=False):
    """`c = a @ b`. B has the shape [K, N], and lies in memory as [N, K] if `transposed`.

    Sizes are free, but rows start at multiples of 16 bytes.
    """
    (m, k), n = a.shape, c.shape[1]
    if tuple(b.shape) != (k, n) or c.shape[0] != m:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(c.shape)}")
    fills_the_gpu = gluon.cdiv(m, ROWS) * gluon.cdiv(n, 256) >= gluon.device_of(c).multiprocessors
    columns, depth = 256 if fills_the_gpu and n > 128 else 128, ROW_BYTES // gluon.dtype_of(a).itemsize
    stages = RING_BYTES // ((ROWS + columns) * ROW_BYTES)
    descriptors = describe(a, (ROWS, depth)), describe(b, (depth, columns), transposed), describe_result(c)
    return matmul_kernel[grid(c, columns)](*descriptors, stages, transposed)


def main():
    rng = np.random.default_rng(0)
    for dtype, transposed in (np.float16, False), (ml_dtypes.float8_e4m3fn, True):
        a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((300, 208), (208, 336)))
        c = np.empty((300, 336), np.float16)
        launch(a, np.asfortranarray(b) if transposed else b, c, transposed)
        np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32"))
    print("blackwell_matmul agrees with NumPy")


if __name__ == "__main__":
    with gluon.device(os.environ.get("GLUON_DEVICE") or "emu:sm_100"):
        main()
