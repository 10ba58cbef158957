"""Integer arithmetic, comparisons and selects."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gluon_runtime.emulator.core.code import Flow
from gluon_runtime.emulator.core.floats import flush
from gluon_runtime.emulator.core.registers import DTYPES, UNSIGNED
from gluon_runtime.emulator.ptx.opcodes import INTEGERS, SCALARS, Formula, Opcode, Unsupported, formula, size_of_type

_PACKED = r"|[su]16x2"
_LOW = np.uint64(0xFFFFFFFF)


def _doubled(kind: str) -> str:
    return f"{kind[0]}{2 * int(kind[1:])}"


def saturate(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    own, target = np.iinfo(x.dtype), np.iinfo(dtype)
    return np.minimum(np.maximum(x, max(own.min, target.min)), min(own.max, target.max)).astype(dtype)


def _add_with_carry(a: np.ndarray, b: np.ndarray, carry: np.ndarray | bool = False) -> tuple[np.ndarray, np.ndarray]:
    a, b = a.view(UNSIGNED[a.itemsize]), b.view(UNSIGNED[b.itemsize])
    partial = a + b
    total = partial + carry
    return total, (partial < a) | (total < partial)


def _subtract_with_borrow(
    a: np.ndarray, b: np.ndarray, borrow: np.ndarray | bool = False
) -> tuple[np.ndarray, np.ndarray]:
    a, b = a.view(UNSIGNED[a.itemsize]), b.view(UNSIGNED[b.itemsize])
    return a - b - borrow, (a < b) | ((a == b) & borrow)


def _chained(op: Opcode, function: Callable, operands: int) -> Formula:
    """An instruction of a carry chain."""
    carry_in = op.name.endswith("c")
    kinds = (op.type,) * operands + ("pred",) * carry_in
    return Formula(function, (op.type, "pred"), kinds, carry_in=carry_in, carry_out="cc" in op)


@formula("add sub addc subc", INTEGERS + _PACKED + "|sat|cc")
def _add(op: Opcode) -> Formula:
    kind, adding = op.type, op.name.startswith("add")
    if "cc" in op or op.name.endswith("c"):
        return _chained(op, _add_with_carry if adding else _subtract_with_borrow, 2)
    operation = np.add if adding else np.subtract
    if "sat" in op:
        return Formula(lambda a, b: saturate(operation(a, b, dtype=np.int64), DTYPES[kind]), (kind,), (kind, kind))
    return Formula(operation, (kind,), (kind, kind), Flow.BITS)


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    middle = (x >> 32) * (y & _LOW) + ((x & _LOW) * (y & _LOW) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & _LOW) * (y >> 32) + (middle & _LOW) >> 32)
    return (high - (a < 0) * y - (b < 0) * x).view(a.dtype)


def _product(op: Opcode) -> tuple[Callable, str]:
    if op.name.endswith("24"):
        shift = 16 if "hi" in op else 0
        return lambda a, b: (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64) >> shift).astype(a.dtype), op.type
    if "wide" in op:
        wide = DTYPES[_doubled(op.type)]
        return lambda a, b: a.astype(wide) * b.astype(wide), _doubled(op.type)
    return _high_product if "hi" in op else np.multiply, op.type


@formula("mul mul24", INTEGERS + "|lo|hi|wide")
def _multiply(op: Opcode) -> Formula:
    product, result = _product(op)
    return Formula(product, (result,), (op.type, op.type), Flow.WHOLE if "hi" in op else Flow.BITS)


@formula("mad madc mad24", INTEGERS + "|lo|hi|wide|cc|sat")
def _multiply_add(op: Opcode) -> Formula:
    product, result = _product(op)
    kinds = (op.type, op.type, result)
    if "cc" in op or op.name == "madc":
        return _chained(op, lambda a, b, *rest: _add_with_carry(product(a, b), *rest), 3)
    if "sat" in op:
        return Formula(lambda a, b, c: saturate(product(a, b) + c.astype(np.int64), c.dtype), (result,), kinds)
    return Formula(lambda a, b, c: product(a, b) + c, (result,), kinds, Flow.WHOLE if "hi" in op else Flow.BITS)


@formula("div rem", INTEGERS)
def _divide(op: Opcode) -> Formula:
    def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = np.fmod(a, b) if op.name == "rem" else (a - np.fmod(a, b)) // b
        # Dividing by zero does not trap. It gives all ones.
        return result if np.count_nonzero(b) == len(b) else np.where(b == 0, ~np.zeros_like(a), result)

    return Formula(divide, (op.type,), (op.type, op.type))


@formula("abs neg", INTEGERS)
def _sign(op: Opcode) -> Formula:
    return Formula(np.abs if op.name == "abs" else np.negative, (op.type,), (op.type,))


@formula("min max", INTEGERS + _PACKED + "|relu")
def _extreme(op: Opcode) -> Formula:
    pick = np.minimum if op.name == "min" else np.maximum
    function = (lambda a, b: np.maximum(pick(a, b), 0)) if "relu" in op else pick
    return Formula(function, (op.type,), (op.type, op.type), Flow.HALVES if "x" in op.type else Flow.WHOLE)


@formula("sad", INTEGERS)
def _sum_of_difference(op: Opcode) -> Formula:
    return Formula(lambda a, b, c: c + (np.maximum(a, b) - np.minimum(a, b)), (op.type,), (op.type,) * 3)


@formula("dp4a dp2a", "[su]32|lo|hi")
def _dot(op: Opcode) -> Formula:
    left, right = (kind[0] for kind in op.types)
    count = 4 if op.name == "dp4a" else 2
    chosen = slice(2, 4) if "hi" in op else slice(0, count)

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return (a.reshape(-1, count).astype(np.int64) * b.reshape(-1, 4)[:, chosen]).sum(1) + c

    return Formula(dot, ("u32",), (f"{left}{32 // count}x{count}", f"{right}8x4", "u32"))


def _either_nan(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a != a) | (b != b)


_COMPARISONS: dict[str, Callable] = {
    **dict(eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    **dict(lo=np.less, ls=np.less_equal, hi=np.greater, hs=np.greater_equal, neu=np.not_equal, nan=_either_nan),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~_either_nan(a, b),
}
_COMBINERS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_COMPARING = "|".join([*_COMPARISONS, *_COMBINERS, SCALARS, "b?f16x2|ftz"])


def _comparison(op: Opcode) -> Callable:
    name = op.pick(*_COMPARISONS)
    compare = (lambda a, b: (a < b) | (a > b)) if name == "ne" and "f" in op.type else _COMPARISONS[name]
    return (lambda a, b: compare(flush(a), flush(b))) if "ftz" in op else compare


@formula("setp", _COMPARING)
def _set_predicate(op: Opcode) -> Formula:
    compare, combine = _comparison(op), _COMBINERS.get(op.pick(*_COMBINERS))

    def both(a: np.ndarray, b: np.ndarray, *other: np.ndarray) -> tuple[np.ndarray, ...]:
        truth = compare(a, b)
        pair = (truth[0::2], truth[1::2]) if "x" in op.type else (truth, ~truth)
        return tuple(combine(each, *other) for each in pair) if combine else pair

    operands = (op.type, op.type) + ("pred",) * bool(combine)
    simple = None if combine or "x" in op.type else Formula(compare, ("pred",), operands)
    return Formula(both, ("pred", "pred"), operands, Flow.SPLIT if "x" in op.type else Flow.WHOLE, alone=simple)


@formula("set", _COMPARING)
def _set(op: Opcode) -> Formula:
    result, source = op.types
    compare, combine = _comparison(op), _COMBINERS.get(op.pick(*_COMBINERS))
    parts = 2 if "x" in source else 1
    if "f" not in result:
        result = "s16x2" if parts == 2 else f"s{result[1:]}"

    def run(a: np.ndarray, b: np.ndarray, *other: np.ndarray) -> np.ndarray:
        truth = combine(compare(a, b), other[0].repeat(parts)) if combine else compare(a, b)
        return truth.astype(np.float32) if "f" in result else -truth.astype(np.int8)

    flow = Flow.HALVES if parts == 2 and not combine else Flow.WHOLE
    return Formula(run, (result,), (source, source) + ("pred",) * bool(combine), flow)


@formula("selp", SCALARS)
def _select(op: Opcode) -> Formula:
    return Formula(lambda a, b, p: np.where(p, a, b), (op.type,), (op.type, op.type, "pred"), Flow.COPY)


@formula("slct", SCALARS)
def _select_by_sign(op: Opcode) -> Formula:
    kind, selector = op.types
    if size_of_type(selector) != 4:
        raise Unsupported("its selector must be s32 or f32")
    return Formula(lambda a, b, c: np.where(c >= 0, a, b), (kind,), (kind, kind, selector), Flow.BITS)
