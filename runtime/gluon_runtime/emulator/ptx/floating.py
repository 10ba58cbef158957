"""Floating-point arithmetic. The approximate instructions give the correctly rounded result, or one next to it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from gluon_runtime.emulator.core.code import Flow
from gluon_runtime.emulator.core.floats import exactly, flush, fma64, narrow, to_odd, two_sum
from gluon_runtime.emulator.core.registers import DTYPES, UNSIGNED
from gluon_runtime.emulator.ptx.decoder import Decoder
from gluon_runtime.emulator.ptx.opcodes import Formula, Opcode, formula, instruction

_FLOATS = r"b?f16(?:x2)?|f32(?:x2)?|f64"
_ROUNDED = _FLOATS + r"|r[nzmp]|ftz|sat|relu"


def clamp_unit(x: np.ndarray) -> np.ndarray:
    """What `.sat` does. NaN becomes zero."""
    return np.where(x > 0, np.minimum(x, x.dtype.type(1)), x.dtype.type(0))


def relu(x: np.ndarray) -> np.ndarray:
    return np.where(x <= 0, x.dtype.type(0), x)


def _finish(op: Opcode, function: Callable, operands: int, flow: Flow = Flow.WHOLE) -> Formula:
    """Apply the modifiers that all arithmetic shares."""
    after = [step for name, step in (("ftz", flush), ("sat", clamp_unit), ("relu", relu)) if name in op]

    def modified(*values: np.ndarray) -> np.ndarray:
        result = function(*(map(flush, values) if "ftz" in op else values))
        for step in after:
            result = step(result)
        return result

    flow = Flow.HALVES if "x" in op.type else flow
    return Formula(modified if after else function, (op.type,), (op.type,) * operands, flow)


def _exact_root(x: Fraction) -> Fraction:
    """The root, or a rational between the same two float64 values."""
    scale = 1 << 1200
    root = math.isqrt(scaled := int(x * scale * scale))
    return Fraction(2 * root + (root * root != scaled), 2 * scale)


def _odd_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return to_odd(*two_sum(a, b))


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    if a.itemsize == 8:
        return fma64(a, b, c)
    exact = a.astype(np.float64)
    exact *= b.astype(np.float64)
    exact += c.astype(np.float64)
    return exact.astype(np.float32) if a.itemsize == 4 else narrow(exact, a.dtype)


# The operands, then the operation: rounded to nearest; in float64, fit for any rounding to float32; and in rationals.
_OPERATIONS: dict[str, tuple[int, Callable, Callable, Callable]] = {
    "add": (2, np.add, _odd_sum, operator.add),
    "sub": (2, np.subtract, lambda a, b: _odd_sum(a, -b), operator.sub),
    "mul": (2, np.multiply, np.multiply, operator.mul),
    "div": (2, np.divide, np.divide, operator.truediv),
    "rcp": (1, np.reciprocal, np.reciprocal, lambda a: 1 / a),
    "sqrt": (1, np.sqrt, np.sqrt, _exact_root),
    "fma": (3, _fma, lambda a, b, c: _odd_sum(a * b, c), lambda a, b, c: a * b + c),
}


@formula("add sub mul div rcp sqrt fma mad", _ROUNDED + "|approx|full")
def _arithmetic(op: Opcode) -> Formula:
    name = "fma" if op.name == "mad" else op.name
    operands, nearest, in_double, in_rationals = _OPERATIONS[name]
    rounding = op.pick("rz", "rm", "rp")

    def directed(*values: np.ndarray) -> np.ndarray:
        if rounding == "rm" and name in ("add", "sub", "fma"):
            # Rounding down is rounding up with the signs turned, which also gives x - x its negative zero.
            return -toward("rp", -values[0], *values[1:-1], -values[-1])
        return toward(rounding, *values)

    def toward(direction: str, *values: np.ndarray) -> np.ndarray:
        if values[0].itemsize == 8:
            return exactly(in_rationals, direction, nearest(*values), *values)
        return narrow(in_double(*(value.astype(np.float64) for value in values)), values[0].dtype, direction)

    function = directed if rounding else nearest
    return _mixed(op, function, operands) if len(op.types) == 2 else _finish(op, function, operands)


def _mixed(op: Opcode, function: Callable, operands: int) -> Formula:
    """As in `fma.rn.f32.f16`: the result and the last operand are float32, and the others are widened first."""

    def widened(*values: np.ndarray) -> np.ndarray:
        result = function(*(value.astype(np.float32, copy=False) for value in values))
        return clamp_unit(result) if "sat" in op else result

    return Formula(widened, ("f32",), (*[op.type] * (operands - 1), "f32"))


_APPROXIMATE: dict[str, Callable] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@formula(" ".join(_APPROXIMATE), _FLOATS + "|approx|ftz")
def _approximate(op: Opcode) -> Formula:
    function = _APPROXIMATE[op.name]
    return _finish(op, lambda x: function(x.astype(np.float64)).astype(x.dtype), 1)


@formula("abs neg", _FLOATS + "|ftz")
def _sign(op: Opcode) -> Formula:
    return _finish(op, np.abs if op.name == "abs" else np.negative, 1, Flow.BITS)


@formula("copysign", "f32|f64")
def _copy_sign(op: Opcode) -> Formula:
    return _finish(op, lambda sign, size: np.copysign(size, sign), 2, Flow.BITS)


def extreme(smallest: bool, keep_nan: bool) -> Callable:
    """A minimum or maximum in which -0 is less than +0."""
    pick = (np.minimum if smallest else np.maximum) if keep_nan else (np.fmin if smallest else np.fmax)
    merge = np.bitwise_or if smallest else np.bitwise_and

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = pick(a, b)
        if np.count_nonzero(tie := a == b):
            bits = UNSIGNED[a.itemsize]
            merge(a.view(bits), b.view(bits), out=result.view(bits), where=tie)
        return result

    return run


@instruction("min max", _FLOATS + "|ftz|NaN|xorsign|abs")
def _extreme(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    pick = extreme(op.name == "min", "NaN" in op)

    def run(*values: np.ndarray) -> np.ndarray:
        result, *rest = map(np.abs, values) if "abs" in op else values
        for value in rest:
            result = pick(result, value)
        return np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result) if "xorsign" in op else result

    decoder.apply(_finish(op, run if "abs" in op or len(args) > 3 else pick, len(args) - 1), args)


@formula("testp", "f32|f64|finite|infinite|number|notanumber|normal|subnormal")
def _classify(op: Opcode) -> Formula:
    tiny = np.finfo(DTYPES[op.type]).smallest_normal
    tests: dict[str, Callable] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= tiny) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < tiny) & (x != 0),
    }
    return Formula(tests[op.pick(*tests)], ("pred",), (op.type,))
