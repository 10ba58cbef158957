"""A persistent Hopper matmul, written as a plain loop. The compiler gives its loads to a warp of their own.

Without the call of `gl.pipeline` it is still a correct kernel, which waits for each load. See docs/pipelining.md.
"""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma
from gluon.nvidia.hopper import TensorDescriptor

BM, BN, BK = 128, 256, 64
GROUP = gl.constexpr(16)  # rows of tiles that programs sweep together, so that they share operands in L2


@gluon.jit
def matmul_kernel(a, b, c, STAGES: gl.constexpr):
    gl.pipeline(STAGES)
    M: gl.constexpr = a.block_shape[0]
    N: gl.constexpr = b.block_shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, N, 16])
    rows, columns = gl.cdiv(c.shape[0], M), gl.cdiv(c.shape[1], N)
    staging = gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout)
    for tile in range(gl.program_id(0), rows * columns, gl.num_programs(0)):
        first, within = tile // (GROUP * columns) * GROUP, tile % (GROUP * columns)
        height = min(rows - first, GROUP)
        m, n = (first + within % height) * M, within // height * N
        acc = gl.zeros([M, N], gl.float32, layout)
        for k in range(0, a.shape[1], a.block_shape[1]):
            with gl.agent("load"):
                a_tile = gl.fetch(a, [m, k])
                b_tile = gl.fetch(b, [k, n])
            acc = warpgroup_mma(a_tile, b_tile, acc)
        # Four stages leave room for half a tile of C.
        halves = acc.to(c.dtype).reshape([M, 2, N // 2]).permute([0, 2, 1]).split()
        for half in gl.static_range(2):
            tma.store_wait(0)
            staging.store(halves[half])
            fence_async_shared()
            tma.async_copy_shared_to_global(c, [m, n + half * (N // 2)], staging)
    tma.store_wait(0)


def describe(array, block):
    return TensorDescriptor.from_tensor(array, block, gl.NVMMASharedLayout.get_default_for(block, gl.float16))


def matmul(a, b, stages=4, programs=132):
    """The product of two fp16 matrices. An H100 has 132 multiprocessors, each of which takes one program."""
    shape = a.shape[0], b.shape[1]
    c = a.new_empty(shape) if hasattr(a, "new_empty") else np.empty_like(a, shape=shape)
    tiles = gluon.cdiv(shape[0], BM) * gluon.cdiv(shape[1], BN)
    blocks = describe(a, [BM, BK]), describe(b, [BK, BN]), describe(c, [BM, BN // 2])
    matmul_kernel[(min(tiles, programs),)](*blocks, stages, num_warps=8)
    return c


def main():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in ((300, 320), (320, 264)))
    np.testing.assert_array_equal(matmul(a, b, programs=2), a.astype("float32") @ b.astype("float32"))
    print("split_matmul agrees with NumPy")


if __name__ == "__main__":
    main()
