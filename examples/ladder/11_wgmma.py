"""Hopper's tensor cores read their operands straight from shared memory, so the tiles never pass through registers."""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from gluon.nvidia.hopper import TensorDescriptor


@gluon.jit
def matmul_kernel(a, b, c):
    m, n = gl.program_id(0) * 64, gl.program_id(1) * 64
    left = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    landed = mbarrier.allocate_mbarrier()
    mbarrier.init(landed, count=1)

    # The 4 warps work as one, on 16 rows each.
    layout: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16])
    acc = gl.zeros([64, 64], gl.float32, layout)
    for step in range(gl.cdiv(a.shape[1], 64)):
        mbarrier.expect(landed, a.block_type.nbytes + b.block_type.nbytes)
        tma.async_load(a, [m, step * 64], landed, left)
        tma.async_load(b, [step * 64, n], landed, right)
        mbarrier.wait(landed, phase=step & 1)  # the phase flips each time that the barrier completes
        acc = warpgroup_mma(left, right, acc)
    mbarrier.invalidate(landed)

    rows, columns = m + gl.arange(0, 64, gl.SliceLayout(1, layout)), n + gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(c + rows[:, None] * b.shape[1] + columns[None, :], acc)


def main():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in ((128, 200), (200, 64)))
    c = np.zeros((128, 64), "float32")
    shared = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)
    matmul_kernel[(2, 1)](*(TensorDescriptor.from_tensor(x, [64, 64], shared) for x in (a, b)), c)
    np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32"))
    print(f"Multiplied {a.shape} by {b.shape}")


if __name__ == "__main__":
    main()
