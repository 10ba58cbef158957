"""Element types, spelled as in a signature ("fp16"), and the names that array libraries give them."""

from __future__ import annotations

import math
import struct
from typing import Any

from gluon_runtime.errors import LaunchError

# NumPy, ml_dtypes, torch, CuPy and JAX agree on these names.
LIBRARY_NAMES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}
# Kernels take microscaling factors and packed fp4 pairs as bytes.
_BY_LIBRARY_NAME = {name: dtype for dtype, name in LIBRARY_NAMES.items()} | {
    "float8_e8m0fnu": "u8",
    "float4_e2m1fn_x2": "u8",
}

ITEMSIZE = {
    **dict.fromkeys(("i1", "i8", "u8", "fp8e4nv", "fp8e4b8", "fp8e4b15", "fp8e5", "fp8e5b16"), 1),
    **dict.fromkeys(("i16", "u16", "fp16", "bf16"), 2),
    **dict.fromkeys(("i32", "u32", "fp32"), 4),
    **dict.fromkeys(("i64", "u64", "fp64"), 8),
}

FP32_MAX = 3.4028234663852886e38


def element_type(dtype: Any) -> str:
    """The signature spelling of a dtype of the language or of any array library, or of its name."""
    name = getattr(dtype, "short_name", None) or getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name in ITEMSIZE:
        return name
    if name not in _BY_LIBRARY_NAME:
        raise LaunchError(f"kernels cannot take the dtype {name}; they take {', '.join(LIBRARY_NAMES.values())}")
    return _BY_LIBRARY_NAME[name]


def library_name(dtype: str) -> str:
    if dtype not in LIBRARY_NAMES:
        raise LaunchError(f"no array library has the dtype {dtype}: reinterpret an array of uint8")
    return LIBRARY_NAMES[dtype]


def numpy_dtype(dtype: str) -> Any:
    import numpy as np

    if dtype.startswith(("bf", "fp8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, library_name(dtype)))
    return np.dtype(library_name(dtype))


def is_float(dtype: str) -> bool:
    return dtype[0] in "fb"


def integer_range(dtype: str) -> range:
    bits = int(dtype[1:])
    return range(1 << bits) if dtype[0] == "u" or bits == 1 else range(-1 << bits - 1, 1 << bits - 1)


def integer_type(value: int) -> str | None:
    """The type that a Python int has in a kernel, or None if it needs over 64 bits."""
    if -(1 << 31) <= value < 1 << 31:
        return "i32"
    if -(1 << 63) <= value < 1 << 63:
        return "i64"
    return "u64" if 0 <= value < 1 << 64 else None


def float_bytes(value: float, dtype: str) -> bytes:
    """`value` rounded to the nearest `dtype`, with infinity on overflow."""
    if code := {"fp16": "<e", "fp32": "<f", "fp64": "<d"}.get(dtype):
        try:
            return struct.pack(code, value)
        except OverflowError:
            return struct.pack(code, math.inf if value > 0 else -math.inf)
    return numpy_dtype(dtype).type(value).tobytes()
