"""Copies into shared memory run in the background, so a ring of buffers hides the latency of global memory."""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.ampere import async_copy


@gluon.jit
def start_copy(ring, pointers, row, rows):
    async_copy.async_load(ring.index(row % ring.shape[0]), pointers + row * 512, mask=row < rows)
    async_copy.commit_group()  # also past the last row, so that the waits below count right


@gluon.jit
def sum_rows_kernel(x, out, rows, STAGES: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    i = gl.arange(0, 512, layout)
    ring = gl.allocate_shared_memory(gl.float32, [STAGES, 512], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for row in gl.static_range(STAGES - 1):
        start_copy(ring, x + i, row, rows)
    total = gl.zeros([512], gl.float32, layout)
    for row in range(rows):
        start_copy(ring, x + i, row + STAGES - 1, rows)
        async_copy.wait_group(STAGES - 1)  # all but the newest copies have landed, so this row has
        total += ring.index(row % STAGES).load(layout)
    async_copy.wait_group(0)
    gl.store(out + i, total)


def main():
    x, out = np.arange(10 * 512, dtype="float32").reshape(10, 512), np.zeros(512, "float32")
    sum_rows_kernel[(1,)](x, out, 10, STAGES=3)
    np.testing.assert_array_equal(out, x.sum(0))
    print("Summed 10 rows through a ring of 3 buffers")


if __name__ == "__main__":
    main()
