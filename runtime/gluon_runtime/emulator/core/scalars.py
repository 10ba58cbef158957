"""Scalar arguments as bytes."""

from __future__ import annotations

import numpy as np

from gluon_runtime.emulator.core.floats import FORMATS, narrow
from gluon_runtime.errors import LaunchError

# From the names in a signature to those of `FORMATS`.
FLOAT_NAMES = {"fp64": "f64", "fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8e4nv": "e4m3", "fp8e5": "e5m2"}


def element_size(dtype: str) -> int:
    if dtype.startswith("fp8"):
        return 1
    return max(int(dtype.lstrip("bfipu")) // 8, 1)


def pack_scalar(dtype: str, value: float) -> bytes:
    if dtype in FLOAT_NAMES:
        with np.errstate(all="ignore"):
            return narrow(np.array([value], np.float64), FORMATS[FLOAT_NAMES[dtype]]).tobytes()
    if dtype[0] not in "iu":
        raise LaunchError(f"the emulator cannot pass a scalar of type {dtype}")
    size = element_size(dtype)
    return (int(value) % (1 << 8 * size)).to_bytes(size, "little")
