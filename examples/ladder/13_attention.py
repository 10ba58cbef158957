"""Attention is two matmuls with a running softmax between them. The scores stay in registers all the way.

examples/attention.py is the fast one: it overlaps the loads, the softmax and the matmuls.
"""

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from gluon.nvidia.hopper import TensorDescriptor

BLOCK = gl.constexpr(64)  # the queries of a program, the keys of a step, and the size of a head


@gluon.jit
def load_tile(descriptor, row):
    tile = gl.allocate_shared_memory(descriptor.dtype, descriptor.block_shape, descriptor.layout)
    landed = mbarrier.allocate_mbarrier()
    mbarrier.init(landed, count=1)
    mbarrier.expect(landed, descriptor.block_type.nbytes)
    tma.async_load(descriptor, [row, 0], landed, tile)
    mbarrier.wait(landed, phase=0)
    mbarrier.invalidate(landed)
    return tile


@gluon.jit
def attention_kernel(q, k, v, out, scale):
    layout: gl.constexpr = gl.mma_layout_for([BLOCK, BLOCK], gl.float16)
    per_row: gl.constexpr = gl.SliceLayout(1, layout)
    first, columns = gl.program_id(0) * BLOCK, gl.arange(0, BLOCK, gl.SliceLayout(0, layout))
    queries = load_tile(q, first)

    acc = gl.zeros([BLOCK, BLOCK], gl.float32, layout)
    peak, total = gl.full([BLOCK], -float("inf"), gl.float32, per_row), gl.zeros([BLOCK], gl.float32, per_row)
    for start in range(0, k.shape[0], BLOCK):
        scores = warpgroup_mma(queries, load_tile(k, start).permute([1, 0]), gl.zeros_like(acc))
        scores = gl.where((start + columns < k.shape[0])[None, :], scores * scale, -float("inf"))

        # Weights are relative to the highest score so far. When that rises, the earlier sums shrink to match.
        new_peak = gl.maximum(peak, gl.max(scores, axis=1))
        weights, shrink = gl.exp(scores - new_peak[:, None]), gl.exp(peak - new_peak)
        peak, total = new_peak, total * shrink + gl.sum(weights, axis=1)

        # An accumulator's registers are already where the next MMA wants its left operand.
        left = gl.convert_layout(weights.to(gl.float16), gl.DotOperandLayout(0, layout, 2), assert_trivial=True)
        acc = warpgroup_mma(left, load_tile(v, start), acc * shrink[:, None])

    rows = (first + gl.arange(0, BLOCK, per_row))[:, None]
    gl.store(out + rows * BLOCK + columns[None, :], acc / total[:, None], mask=rows < q.shape[0])


def main():
    q, k, v = np.random.default_rng(0).standard_normal((3, 150, 64)).astype("float16")
    out = np.zeros((150, 64), "float32")
    shared = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)
    descriptors = (TensorDescriptor.from_tensor(x, [64, 64], shared) for x in (q, k, v))
    attention_kernel[(gluon.cdiv(150, 64),)](*descriptors, out, 64**-0.5)

    weights = np.exp(q.astype("float64") @ k.T * 64**-0.5)
    expected = weights / weights.sum(1, keepdims=True) @ v
    np.testing.assert_allclose(out, expected, atol=1e-3)
    print(f"The largest error is {abs(out - expected).max():.1e}")


if __name__ == "__main__":
    main()
