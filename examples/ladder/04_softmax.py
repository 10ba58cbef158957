"""A reduction costs what the layout makes it cost: shuffles within a warp, and shared memory between warps."""

import numpy as np

import gluon
import gluon.language as gl


@gluon.jit
def softmax_kernel(x, out, LAYOUT: gl.constexpr):
    row = gl.program_id(0) * 4 + gl.arange(0, 4, gl.SliceLayout(1, LAYOUT))
    offsets = row[:, None] * 512 + gl.arange(0, 512, gl.SliceLayout(0, LAYOUT))[None, :]
    values = gl.load(x + offsets)
    weights = gl.exp(values - gl.max(values, axis=1)[:, None])
    gl.store(out + offsets, weights / gl.sum(weights, axis=1)[:, None])


def main():
    x = np.random.default_rng(0).standard_normal((8, 512), dtype="float32")
    for name, warps in [("A warp for each row", [4, 1]), ("All warps on every row", [1, 4])]:
        out = np.zeros_like(x)
        compiled = softmax_kernel[(2,)](x, out, gl.BlockedLayout([1, 4], [1, 32], warps, [1, 0]))
        np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
        print(f"{name}: {compiled.metadata.shared} bytes of shared memory")


if __name__ == "__main__":
    main()
