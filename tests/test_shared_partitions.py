"""Partitions that do the same thing run one copy of the machine code."""

import numpy as np
import pytest

import gluon
import gluon.language as gl

pytestmark = pytest.mark.target("sm_90")
LAYOUT = gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def reverse(x, buffers, count, ADDED: gl.constexpr, SUMS: gl.constexpr):
    """Goes through shared memory, so each warpgroup needs a barrier of its own."""
    index = gl.inline_asm("mov.u32 $0, %tid.x; shr.u32 $0, $0, 7;", ("=r",), [], gl.int32)
    buffer, places = buffers.index(index), gl.arange(0, 128, LAYOUT)
    for _ in range(count + 2 * index):
        buffer.store(gl.load(x + index * 128 + places))
        values = buffer.gather(127 - places, 0)
        gl.store(x + index * 128 + places, gl.sqrt(values * values) + (gl.min(values) * 0 if SUMS else ADDED))


@gluon.jit
def mark(x):
    gl.store(x + 384, -1.0)


@gluon.jit
def reverse_thrice(x, counts, LAST: gl.constexpr, SUMS: gl.constexpr):
    buffers = gl.allocate_shared_memory(gl.float32, [3, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    count = gl.load(counts)  # which reaches the workers through shared memory
    args = x, buffers, count
    gl.warp_specialize(
        [(reverse, (*args, 0.0, SUMS)), (mark, (x,)), (reverse, (*args, 0.0, SUMS)), (reverse, (*args, LAST, SUMS))],
        [1, 4, 4],
        [32, 160, 160],
    )


@pytest.mark.parametrize("last, sums, copies", [(0.0, False, 1), (1.0, False, 2), (-0.0, False, 2), (0.0, True, 3)])
def test_only_equal_partitions_without_scratch_memory_share_their_code(last, sums, copies):
    x = np.arange(385, dtype="float32")
    want = x[:384].reshape(3, 128)[:, ::-1] + np.array([[0], [0], [5 * last]])
    compiled = reverse_thrice[(1,)](x, np.int32([1]), last, sums)
    np.testing.assert_allclose(x, [*want.ravel(), -1], rtol=1e-6)
    assert compiled.asm["ptx"].count("%tid.x; shr") == copies
