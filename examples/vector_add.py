"""Adds two vectors at the speed of memory.

python examples/vector_add.py
"""

import numpy as np

import gluon
import gluon.language as gl

BLOCK, WARPS = 1024, 8


@gluon.jit
def add_kernel(x, y, out, n, BLOCK: gl.constexpr):
    layout = gl.blocked_layout_for([BLOCK], x.dtype.element_ty)  # 16 bytes a thread, side by side
    i = gl.program_id(0).to(n.dtype) * BLOCK + gl.arange(0, BLOCK, layout)
    inside = i < n
    gl.store(out + i, gl.load(x + i, inside) + gl.load(y + i, inside), inside)


def vector_add(x, y):
    """`x + y`, for contiguous vectors of one length."""
    first, second = gluon.array_info(x), gluon.array_info(y)
    if len(first.shape) != 1 or first.shape != second.shape or {*first.strides, *second.strides} != {1}:
        raise ValueError(f"vector_add takes contiguous vectors of one length, not {first.shape} and {second.shape}")
    out, n = gluon.empty_like(x), first.shape[0]
    add_kernel[(gluon.cdiv(n, BLOCK),)](x, y, out, n, BLOCK, num_warps=WARPS)
    return out


def main():
    x, y = np.random.default_rng(0).standard_normal((2, 100_003), dtype="float32")
    np.testing.assert_array_equal(vector_add(x, y), x + y)
    print(f"vector_add agrees with NumPy on {gluon.device_of(x).name}")


if __name__ == "__main__":
    main()
