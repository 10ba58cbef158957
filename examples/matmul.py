"""Matrix multiplication, by the kernel that suits the device.

    python examples/matmul.py

checks it and, on a GPU, times it. The kernels are in hopper_matmul.py, blackwell_matmul.py, ampere_matmul.py and
amd_matmul.py.
"""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import gluon

sys.path.append(str(Path(__file__).parent))  # finds the kernels, however this file was imported

RESULT_DTYPES = {"fp16": "fp16", "bf16": "bf16", "fp8e4nv": "bf16", "fp8e5": "bf16"}
FAMILIES = {"sm_90": "hopper", "sm_100": "blackwell", "sm_103": "blackwell"}


@cache
def kernels_for(target):
    return import_module(f"{FAMILIES.get(target, 'amd' if target.startswith('gfx') else 'ampere')}_matmul")


def is_transposed(left, right):
    """Whether B is stored column by column. Raises an error for operands that no kernel takes."""
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0] or not left.shape[1]:
        raise ValueError(f"matmul takes shapes [M, K] and [K, N] with K > 0, not {left.shape} and {right.shape}")
    if left.dtype != right.dtype or left.dtype not in RESULT_DTYPES:
        raise TypeError(f"matmul takes two arrays of fp16, bf16 or fp8, not {left.dtype} and {right.dtype}")
    if left.strides[1] != 1 or 1 not in right.strides:
        raise ValueError(
            f"matmul needs contiguous rows in A, and rows or columns in B, but the strides are {left.strides} and "
            f"{right.strides}"
        )
    transposed = right.strides[1] != 1
    if left.itemsize == 1 and not transposed:
        raise ValueError("tensor cores need an fp8 B with contiguous columns: pass the transpose of an [N, K] array")
    for name, nbytes in (
        ("A's rows are", left.strides[0] * left.itemsize),
        ("B's columns are" if transposed else "B's rows are", right.strides[transposed] * right.itemsize),
        ("the result's rows would be", right.shape[1] * 2),
    ):
        if nbytes % 16:
            raise ValueError(f"matmul needs strides aligned to 16 bytes, but {name} {nbytes} bytes apart")
    return transposed


def matmul(a, b, precise=False):
    """`a @ b` for torch, CuPy, JAX or NumPy matrices, summed in float32. B may be a transposed view.

    fp8 operands give a bf16 result. Hopper's tensor cores sum their products with fewer bits than a float32 has;
    `precise` limits that to runs of 128, as `torch._scaled_mm` does unless it is given `use_fast_accum`.
    """
    left, right = gluon.array_info(a), gluon.array_info(b)
    transposed, target = is_transposed(left, right), gluon.device_of(a).target
    if left.itemsize == 1 and target not in FAMILIES:
        raise TypeError(f"this example multiplies fp8 on {', '.join(FAMILIES)}, not on {target}")
    c = gluon.empty_like(a, (left.shape[0], right.shape[1]), RESULT_DTYPES[left.dtype])
    options = {"precise": True} if precise and left.itemsize == 1 and target == "sm_90" else {}
    if 0 not in c.shape:
        kernels_for(target).launch(a, b, c, transposed, **options)
    return c


def main():
    import numpy as np

    from gluon.testing import do_bench

    device = gluon.device_of()
    m, n, k = (300, 520, 328) if device.kind == "emu" else (4096, 4096, 4096)
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, "float32").astype("float16") for shape in ((m, k), (k, n)))
    expected = a.astype("float64") @ b.astype("float64")
    np.testing.assert_allclose(matmul(a, b), expected, rtol=1e-3, atol=1e-3 * k**0.5)
    print(f"A {m} x {n} x {k} fp16 matmul on {device.name} ({device.model}) agrees with NumPy's float64.")
    if device.kind == "emu":
        print("The emulator found no race, deadlock or bad access. It gives no timings: those need a GPU.")
    else:
        a, b = device.array(a), device.array(b)
        c, launch = device.empty((m, n), "float16"), kernels_for(device.target).launch
        print(f"{2 * m * n * k / do_bench(lambda: launch(a, b, c), return_mode='median') / 1e9:.0f} TFLOP/s")


if __name__ == "__main__":
    main()
