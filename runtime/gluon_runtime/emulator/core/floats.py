"""Floating-point formats and roundings that NumPy lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np

from gluon_runtime.emulator.core.registers import UNSIGNED

FORMATS: dict[str, np.dtype] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "ue8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
# Roundings are "rn" (to nearest even), "rz" (toward zero), "rm" (down) and "rp" (up).


@cache
def values_of(name: str) -> np.ndarray:
    """The float32 value of every code of a narrow format. A lookup is several times faster than NumPy's cast."""
    dtype = FORMATS[name]
    codes = np.arange(1 << 8 * dtype.itemsize) % (1 << ml_dtypes.finfo(dtype).bits)
    with np.errstate(invalid="ignore"):
        return codes.astype(UNSIGNED[dtype.itemsize]).view(dtype).astype(np.float32)


def largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def flush(x: np.ndarray) -> np.ndarray:
    """Replace subnormals by zeros of the same sign."""
    tiny = np.abs(x) < _smallest_normal(x.dtype)
    return np.where(tiny, x * x.dtype.type(0), x) if np.count_nonzero(tiny) else x


@cache
def _smallest_normal(dtype: np.dtype) -> np.generic:
    return ml_dtypes.finfo(dtype).smallest_normal


def two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded sum, and its exact error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def to_odd(rounded: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Round `rounded + error` to odd, after which rounding to a narrower format is as good as rounding once."""
    bits = rounded.view(f"i{rounded.itemsize}")
    nudge = ((error > 0) | (error < 0)) & (bits & 1 == 0) & np.isfinite(rounded)
    return (bits + nudge * np.where((error < 0) == (bits < 0), 1, -1).astype(bits.dtype)).view(rounded.dtype)


def narrow(x: np.ndarray, dtype: np.dtype, rounding: str = "rn") -> np.ndarray:
    """Round float32 or float64 values once to a narrower format."""
    if x.itemsize == 8 and dtype not in (np.float64, np.float32, np.float16):
        single = x.astype(np.float32)  # ml_dtypes goes through float32, which would round twice
        nearest = to_odd(single, x - single).astype(dtype)
    else:
        nearest = x.astype(dtype)
    if rounding == "rn":
        return nearest
    size, rounded = np.abs(x), np.abs(nearest.astype(x.dtype))
    outward = {"rz": np.zeros(x.shape, bool), "rm": x < 0, "rp": x > 0}[rounding]
    bits = nearest.view(UNSIGNED[dtype.itemsize])
    return (bits + (outward & (rounded < size)) - (~outward & (rounded > size))).view(dtype)


def exactly(
    operation: Callable[..., Fraction], rounding: str, nearest: np.ndarray, *operands: np.ndarray
) -> np.ndarray:
    """Redo a float64 operation in rationals, lane by lane. `nearest` has the answers for infinities and NaNs."""
    result = nearest.copy()
    for lane in np.flatnonzero(np.isfinite(operands).all(0)).tolist():
        try:
            exact = operation(*(Fraction(operand.item(lane)) for operand in operands))
        except (ZeroDivisionError, ValueError):
            continue
        if exact:
            result[lane] = _round_fraction(exact, rounding)
    return result


def _round_fraction(exact: Fraction, rounding: str) -> float:
    sign = 1 if exact > 0 else -1
    try:
        value = float(exact)
    except OverflowError:
        value = sign * math.inf
    direction = {"rn": 0, "rz": -sign, "rm": -1, "rp": 1}[rounding]
    if (direction > 0 and value < exact) or (direction < 0 and value > exact):
        return math.nextafter(value, direction * math.inf)
    return value


def _split(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * float((1 << 27) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """A float64 multiply-add with one rounding, after Boldo and Melquiond. Math libraries depend on that."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product_error = a_low * b_low - (((product - a_high * b_high) - a_low * b_high) - a_high * b_low)
    total, total_error = two_sum(c, product)
    rest = to_odd(*two_sum(total_error, product_error))
    result = np.where(rest == 0, total, total + rest)
    extreme = ~np.isfinite(result) | ((np.abs(product) < 1e-280) & (a != 0) & (b != 0))
    if np.count_nonzero(extreme):
        a, b, c = a[extreme], b[extreme], c[extreme]
        plain = np.where(np.isfinite(a) & np.isfinite(b) & np.isinf(c), c, a * b + c)
        result[extreme] = exactly(lambda a, b, c: a * b + c, "rn", plain, a, b, c)
    return result
