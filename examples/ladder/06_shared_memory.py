"""The same transpose through a buffer of your own. A swizzle keeps the lanes of a warp in different banks."""

import numpy as np

import gluon
import gluon.language as gl

ALONG_ROWS = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
DOWN_COLUMNS = gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1])


@gluon.jit
def transpose_kernel(x, SHARED: gl.constexpr):
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, ALONG_ROWS)), gl.arange(0, 32, gl.SliceLayout(0, ALONG_ROWS))
    pointers = x + rows[:, None] * 32 + columns[None, :]
    buffer = gl.allocate_shared_memory(gl.float32, [32, 32], SHARED)
    buffer.store(gl.load(pointers))
    gl.store(pointers, buffer.load(DOWN_COLUMNS).permute(1, 0))  # the compiler puts a barrier before this load


def main():
    original = np.arange(32 * 32, dtype="float32").reshape(32, 32)
    for phases in (1, 32):  # element c of row r lies at c ^ (r % phases)
        shared, x = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=phases, order=[1, 0]), original.copy()
        compiled = transpose_kernel[(1,)](x, shared)
        np.testing.assert_array_equal(x, original.T)
        conflicts = gluon.layouts.bank_conflicts(DOWN_COLUMNS, shared, [32, 32], gl.float32)
        print(f"max_phase={phases}: {conflicts} bank conflicts in each load")
    print("The barrier's reason:", compiled.report()["barriers"][0]["reason"])


if __name__ == "__main__":
    main()
