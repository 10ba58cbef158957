"""A kernel works on tiles, and a layout says which thread holds each element of a tile."""

import numpy as np

import gluon
import gluon.language as gl


@gluon.jit
def copy_kernel(source, destination, n, BLOCK: gl.constexpr):
    # Each thread holds 4 neighbouring elements, a warp has 32 threads, and a program has 4 warps.
    layout: gl.constexpr = gl.BlockedLayout(size_per_thread=[4], threads_per_warp=[32], warps_per_cta=[4], order=[0])
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout)
    inside = i < n  # the last program's tile reaches past the arrays
    gl.store(destination + i, gl.load(source + i, mask=inside), mask=inside)


def main():
    x = np.arange(1000, dtype="float32")
    y = np.zeros_like(x)
    grid = (gluon.cdiv(x.size, 512),)
    copy_kernel[grid](x, y, x.size, BLOCK=512, num_warps=4)
    np.testing.assert_array_equal(y, x)
    print(f"{grid[0]} programs copied {x.size} floats on {gluon.device_of(x).name}")


if __name__ == "__main__":
    main()
