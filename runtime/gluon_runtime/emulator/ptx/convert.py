"""`cvt`, between every pair of integer and floating-point types."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from gluon_runtime.emulator.core.code import Flow
from gluon_runtime.emulator.core.floats import FORMATS, flush, largest, narrow, to_odd, two_sum, values_of
from gluon_runtime.emulator.core.registers import DTYPES, UNSIGNED
from gluon_runtime.emulator.ptx.floating import clamp_unit, relu
from gluon_runtime.emulator.ptx.integer import saturate
from gluon_runtime.emulator.ptx.opcodes import INTEGERS, Formula, Opcode, Unsupported, formula

_STEPS: dict[str, Callable] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil, "relu": relu}


@formula("cvt", INTEGERS + "|sat")
def _between_integers(op: Opcode) -> Formula:
    target, source = op.types
    dtype = DTYPES[target]
    if "sat" in op:
        return Formula(lambda x: saturate(x, dtype), (target,), (source,))
    return Formula(lambda x: x.astype(dtype), (target,), (source,), Flow.BITS)


@formula("cvt.pack", "sat|[su](?:2|4|8|16)|s32|b32")
def _pack(op: Opcode) -> Formula:
    width, signed = int(op.types[0][1:]), op.types[0][0] == "s"
    low, high = (-(1 << width - 1), (1 << width - 1) - 1) if signed else (0, (1 << width) - 1)

    def run(a: np.ndarray, b: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        first, second = (np.clip(each, low, high) & (1 << width) - 1 for each in (a, b))
        return first << width | second | (rest[0] << 2 * width if rest else 0)

    return Formula(run, ("s32",), ("s32",) * len(op.types))


def _storage(kind: str) -> str:
    """The register type of a format. Those that NumPy cannot view are handled as their codes."""
    element, packed, _ = kind.partition("x")
    if element == "e2m1":
        return "u8"
    if element in ("f32", "f64") or element not in (*FORMATS, "tf32"):
        return kind
    return "u32" if element == "tf32" else f"u{8 * FORMATS[element].itemsize}" + "x2" * bool(packed)


def _reader(op: Opcode, element: str) -> Callable:
    """From a register to float32 or float64 values that round as the true ones do."""
    if element in ("f32", "f64"):
        return flush if "ftz" in op and element == "f32" else lambda x: x
    if element == "e2m1":
        return lambda x: values_of(element).take(np.stack([x & 15, x >> 4], 1).ravel())
    if element in FORMATS:
        return lambda x: values_of(element).take(x)
    if DTYPES[element].itemsize < 8:
        return lambda x: x.astype(np.float64)
    if op.types[0] == "f64":
        return lambda x: _directed(*_in_two_parts(x), op.pick("rz", "rm", "rp"))
    return lambda x: to_odd(*_in_two_parts(x))


def _in_two_parts(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The float64 nearest to a 64-bit integer, and the rest."""
    return two_sum((x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64))


def _directed(nearest: np.ndarray, error: np.ndarray, rounding: str) -> np.ndarray:
    if not rounding:
        return nearest
    goal = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}[rounding]
    return np.where(np.sign(error) == np.sign(goal - nearest), np.nextafter(nearest, goal), nearest)


def _to_integer(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    # NaN gives zero, except that conversions from float64 or to 64 bits give the sign bit alone.
    nan = np.array(1 << limits.bits - 1 if 8 in (x.itemsize, dtype.itemsize) else 0, np.uint64).astype(dtype)
    x = x.astype(np.float64)
    inside = np.maximum(x, limits.min).astype(dtype)
    return np.where(x != x, nan, np.where(x >= limits.max, dtype.type(limits.max), inside))


def _to_tf32(op: Opcode, x: np.ndarray) -> np.ndarray:
    bits = x.view(np.uint32)
    half = 0x1000 if "rna" in op else 0 if "rz" in op else 0xFFF + (bits >> 13 & 1)
    rounded = np.where(x != x, np.uint32(0x7FFFFFFF), bits + half) & np.uint32(0xFFFFE000)
    return np.where(np.isinf(rounded.view(np.float32)), rounded - 0x2000, rounded) if "satfinite" in op else rounded


def _to_scale(op: Opcode, x: np.ndarray) -> np.ndarray:
    bits = np.abs(x).view(np.uint32)
    code = (bits >> 23) + ((bits & 0x7FFFFF != 0) & ("rp" in op) & (bits > 0x400000))
    return np.where(x != x, 255, np.minimum(code, 254 if "satfinite" in op else 255)).astype(np.uint8)


def _writer(op: Opcode, element: str) -> Callable:
    if element in ("tf32", "ue8m0"):
        return lambda x: (_to_tf32 if element == "tf32" else _to_scale)(op, x)
    if element not in FORMATS:
        return lambda x: _to_integer(x, DTYPES[element])
    dtype, rounding = FORMATS[element], op.pick("rz", "rm", "rp", default="rn")
    limit, codes = largest(dtype), UNSIGNED[dtype.itemsize]
    nan_code = (1 << ml_dtypes.finfo(dtype).bits - 1) - 1

    def write(x: np.ndarray) -> np.ndarray:
        if "satfinite" in op:
            x = np.minimum(np.maximum(x, -limit), limit)
        if dtype.itemsize >= 4:
            result = narrow(x, dtype, rounding) if dtype.itemsize < x.itemsize else x.astype(dtype)
            return flush(result) if "ftz" in op and element == "f32" else result
        bits = narrow(x, dtype, rounding).view(codes)
        if np.count_nonzero(nan := x != x):
            bits[nan] = nan_code
        return bits[0::2] | bits[1::2] << 4 if element == "e2m1" else bits

    return write


@formula("cvt", INTEGERS + r"|b?f16(?:x2)?|f32|f64|tf32|u?e\dm\dx2|r[nzmp]i?|rna|ftz|sat|satfinite|relu")
def _with_floats(op: Opcode) -> Formula:
    target, source = op.types
    element = target.partition("x")[0]
    if "rna" in op and element != "tf32":
        raise Unsupported("only tf32 rounds ties away from zero")
    steps = [_reader(op, source.partition("x")[0])]
    steps += [step for name, step in _STEPS.items() if name in op]
    steps += [clamp_unit] * ("sat" in op and element in FORMATS) + [_writer(op, element)]

    def convert(x: np.ndarray) -> np.ndarray:
        for step in steps:
            x = step(x)
        return x

    def convert_pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        both = np.empty(2 * len(low), low.dtype)
        both[0::2], both[1::2] = low, high
        return convert(both)

    if "x" in target and "x" not in source:
        return Formula(convert_pair, (_storage(target),), (source, source), Flow.PAIR)
    return Formula(convert, (_storage(target),), (_storage(source),), Flow.HALVES if "x" in target else Flow.WHOLE)
