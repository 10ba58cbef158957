"""Tensor cores dictate their layouts: one for the accumulator, and one for each operand that follows from it."""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.ampere import mma_v2

ACCUMULATOR = gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[2, 2], instr_shape=[16, 8])
LEFT = gl.DotOperandLayout(operand_index=0, parent=ACCUMULATOR, k_width=2)
RIGHT = gl.DotOperandLayout(operand_index=1, parent=ACCUMULATOR, k_width=2)
COALESCED = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def tile_at(base, row, column, stride):
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, COALESCED))
    columns = column + gl.arange(0, 64, gl.SliceLayout(0, COALESCED))
    return base + rows[:, None] * stride + columns[None, :]


@gluon.jit
def matmul_kernel(a, b, c, N, K):
    m, n = gl.program_id(0) * 64, gl.program_id(1) * 64
    acc = gl.zeros([64, 64], gl.float32, ACCUMULATOR)
    for k in range(0, K, 64):
        left = gl.convert_layout(gl.load(tile_at(a, m, k, K)), LEFT)
        right = gl.convert_layout(gl.load(tile_at(b, k, n, N)), RIGHT)
        acc = mma_v2(left, right, acc)
    gl.store(tile_at(c, m, n, N), gl.convert_layout(acc, COALESCED))


def main():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype("float16") for shape in ((128, 192), (192, 64)))
    c = np.zeros((128, 64), "float32")
    compiled = matmul_kernel[(2, 1)](a, b, c, 64, 192)
    np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32"))
    print(f"Each warp issues {compiled.asm['ptx'].count('mma.sync')} MMA instructions")


if __name__ == "__main__":
    main()
