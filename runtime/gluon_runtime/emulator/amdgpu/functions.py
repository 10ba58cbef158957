"""Intrinsics that work on each lane's own numbers, and the math library where it is not linked in."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import ml_dtypes
import numpy as np

from gluon_runtime.emulator.amdgpu import arithmetic
from gluon_runtime.emulator.amdgpu.arithmetic import float_op, flushing, join, on_sign_bit, resize
from gluon_runtime.emulator.amdgpu.decoder import Decoder
from gluon_runtime.emulator.amdgpu.emitter import Formula
from gluon_runtime.emulator.amdgpu.registry import Call, amdgcn, function, llvm
from gluon_runtime.emulator.amdgpu.types import F32, I1, I32, Unsupported, Value, integer, vector
from gluon_runtime.emulator.core import floats
from gluon_runtime.emulator.core.code import Flow

# Integers


def _each(formula: Callable[..., object], dtype: type = object) -> Formula:
    """For what NumPy lacks: a function of Python numbers."""
    return lambda *args: np.array([formula(*row) for row in zip(*(arg.tolist() for arg in args))], dtype)


def _popcount(x: np.ndarray) -> np.ndarray:
    return _each(int.bit_count)(x) if x.dtype == object else np.bitwise_count(x)


def _bit_length(x: np.ndarray, bits: int) -> np.ndarray:
    for step in range((bits - 1).bit_length()):
        x = x | x >> (1 << step)
    return _popcount(x)


def _reverse(x: np.ndarray, bits: int, step: int) -> np.ndarray:
    return reduce(np.bitwise_or, ((x >> at & (1 << step) - 1) << bits - step - at for at in range(0, bits, step)))


_ON_BITS: dict[str, Callable[..., np.ndarray]] = {
    "ctpop": lambda bits, x: _popcount(x),
    "ctlz": lambda bits, x: bits - _bit_length(x, bits),
    "cttz": lambda bits, x: _popcount(~x & x - 1 & (1 << bits) - 1),
    "bitreverse": lambda bits, x: _reverse(x, bits, 1),
    "bswap": lambda bits, x: _reverse(x, bits, 8),
    "fshl": lambda bits, a, b, n: a << n % bits | b >> bits - n % bits,
    "fshr": lambda bits, a, b, n: b >> n % bits | a << bits - n % bits,
}
_EXTREMES = {"smax": np.maximum, "umax": np.maximum, "smin": np.minimum, "umin": np.minimum}


@llvm(*_ON_BITS)
def _on_bits(d: Decoder, call: Call) -> Value:
    formula, bits = _ON_BITS[call.name], call.type.element.bits
    args, flow = (call.args, Flow.BITS) if call.name.startswith("fsh") else (call.args[:1], Flow.WHOLE)
    return d.map(lambda *words: formula(bits, *words), call.type, args, flow=flow)


@llvm(*_EXTREMES)
def _extreme(d: Decoder, call: Call) -> Value:
    return d.map(_EXTREMES[call.name], call.type, call.args, call.name[0] == "s")


@llvm("abs")
def _absolute(d: Decoder, call: Call) -> Value:
    return d.map(np.abs, call.type, call.args[:1], signed=True)


@llvm("scmp", "ucmp")
def _three_way(d: Decoder, call: Call) -> Value:
    return d.map(lambda a, b: (a > b).astype(np.int8) - (a < b), call.type, call.args, call.name[0] == "s")


_EXACT = [f"{sign}{name}" for sign in "su" for name in ("add", "sub", "mul", "shl")]


@llvm(*(f"{name}.{ending}" for name in _EXACT for ending in ("sat", "with.overflow")))
def _exactly(d: Decoder, call: Call) -> Value:
    type, signed, name = call.args[0].type, call.name[0] == "s", call.name[1:4]
    bits = type.element.bits
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    wide = type.like(integer(max(4 * bits, 64) if name in ("mul", "shl") else max(2 * bits, 64)))
    exact = arithmetic.integer_op(d, name, [resize(d, arg, wide, signed) for arg in call.args])
    clipped = d.map(lambda x: np.clip(x, low, high), wide, [exact], signed=True)
    if call.name.endswith("sat"):
        return resize(d, clipped, type)
    return join(call.type, [resize(d, exact, type), d.map(np.not_equal, type.like(I1), [exact, clipped])])


def _byte_permute(high: np.ndarray, low: np.ndarray, selects: np.ndarray) -> np.ndarray:
    pool = high.astype(np.uint64) << 32 | low
    result = np.zeros(len(pool), np.uint64)
    for at in range(0, 32, 8):
        select = (selects >> at & 0xFF).astype(np.uint64)
        sign = (pool >> (select & 3) * 16 + 15 & 1) * 0xFF
        byte = np.where(select < 8, pool >> (select & 7) * 8 & 0xFF, np.where(select < 12, sign, 0xFF))
        result |= np.where(select == 12, 0, byte) << at
    return result


def _field(x: np.ndarray, start: np.ndarray, width: np.ndarray) -> np.ndarray:
    spare = 8 * x.itemsize - (width & 8 * x.itemsize - 1).astype(x.dtype)
    return x >> (start & 8 * x.itemsize - 1).astype(x.dtype) << spare >> spare


def _low24(x: np.ndarray) -> np.ndarray:
    return (x << 8 >> 8).astype(np.int64)


VECTOR_ALU: dict[str, Formula] = {
    "perm": _byte_permute,
    "ubfe": _field,
    "alignbyte": lambda high, low, n: (high.astype(np.uint64) << 32 | low) >> (n & 3) * 8,
    "mul.u24": lambda a, b: _low24(a) * _low24(b),
    "mulhi.u24": lambda a, b: _low24(a) * _low24(b) >> 32,
}
_SIGNED = {"sbfe": _field, "mul.i24": VECTOR_ALU["mul.u24"], "mulhi.i24": VECTOR_ALU["mulhi.u24"]}


@amdgcn(*VECTOR_ALU, *_SIGNED)
def _vector_alu(d: Decoder, call: Call) -> Value:
    return d.map((VECTOR_ALU | _SIGNED)[call.name], call.type, call.args, call.name in _SIGNED, Flow.BITS)


# Floats


def _in_double(formula: Formula) -> Formula:
    def run(*args: np.ndarray) -> np.ndarray:
        result = formula(*(arg if arg.dtype.kind in "iu" else arg.astype(np.float64) for arg in args))
        return result if args[0].itemsize == 8 else floats.narrow(result, args[0].dtype)

    return run


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    if a.itemsize == 8:
        return floats.fma64(a, b, c)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    # Rounding twice only matters where the first rounding lands halfway between two results.
    if a.itemsize < 4 or np.count_nonzero(total.view(np.uint64) & 0x0FFFFFFF) < len(total):
        total = floats.to_odd(*floats.two_sum(product, addend))
    return floats.narrow(total, a.dtype)


def _with_signed_zeros(extreme: np.ufunc, on_bits: np.ufunc) -> Formula:
    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        bits = f"u{a.itemsize}"
        return np.where(a == b, on_bits(a.view(bits), b.view(bits)).view(a.dtype), extreme(a, b))

    return run


def _guarded(formula: Callable[[float], float], otherwise: float) -> Formula:
    def run(x: float) -> float:
        try:
            return formula(x)
        except (ValueError, OverflowError):
            return otherwise

    return _each(run, float)


_maximum, _minimum = _with_signed_zeros(np.fmax, np.bitwise_and), _with_signed_zeros(np.fmin, np.bitwise_or)
_ROUNDED: dict[str, Formula] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "exp10": lambda x: 10.0**x,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "pow": np.power,
    "powi": np.power,
    "ldexp": lambda x, n: np.ldexp(x, np.clip(n, -5000, 5000).astype(np.int32)),
    "round": lambda x: np.trunc(x + np.copysign(0.49999999999999994, x)),
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
}
FLOAT: dict[str, Formula] = {name: _in_double(formula) for name, formula in _ROUNDED.items()} | {
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "canonicalize": np.positive,
    **dict.fromkeys(("rint", "nearbyint", "roundeven"), np.rint),
    **dict.fromkeys(("fma", "fmuladd"), fma),
    **dict.fromkeys(("maxnum", "maximumnum"), _maximum),
    **dict.fromkeys(("minnum", "minimumnum"), _minimum),
    "maximum": _with_signed_zeros(np.maximum, np.bitwise_and),
    "minimum": _with_signed_zeros(np.minimum, np.bitwise_or),
}


@llvm(*FLOAT)
def _float(d: Decoder, call: Call) -> Value:
    if call.name in ("ldexp", "powi"):
        return d.map(FLOAT[call.name], call.type, call.args, signed=True)
    return float_op(d, FLOAT[call.name], call.args)


@llvm("fabs")
def _magnitude(d: Decoder, call: Call) -> Value:
    return on_sign_bit(d, lambda sign, x: x & sign - 1, call.args)


@llvm("copysign")
def _copy_sign(d: Decoder, call: Call) -> Value:
    return on_sign_bit(d, lambda sign, x, y: x & sign - 1 | y & sign, call.args)


def _mantissa(x: np.ndarray) -> np.ndarray:
    return np.frexp(x)[0]


def _exponent(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), np.frexp(x)[1], 0)


@llvm("frexp")
def _split(d: Decoder, call: Call) -> Value:
    return join(
        call.type, [d.map(part, type, call.args) for part, type in zip((_mantissa, _exponent), call.type.members)]
    )


def _class_bit(x: np.ndarray) -> np.ndarray:
    """LLVM and the hardware number the ten classes alike."""
    info, size = ml_dtypes.finfo(x.dtype), np.abs(x)
    rank = (size > 0).astype(np.uint32) + (size >= info.smallest_normal) + np.isinf(x)
    quiet = x.view(f"u{x.itemsize}") >> info.nmant - 1 & 1
    return 1 << np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - rank, 6 + rank))


@llvm("is.fpclass")
@amdgcn("class")
def _classify(d: Decoder, call: Call) -> Value:
    return d.map(lambda x, mask: _class_bit(x) & mask != 0, call.type, call.args)


@llvm("fptosi.sat", "fptoui.sat", "lrint", "llrint", "lround", "llround")
def _to_integer(d: Decoder, call: Call) -> Value:
    rounding = FLOAT.get(call.name.lstrip("l"), np.trunc)
    bits, signed = call.type.element.bits, "toui" not in call.name
    return d.map(lambda x: arithmetic.to_integer(rounding(x), bits, signed), call.type, call.args)


def _median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(np.isnan(middle), np.fmin(np.fmin(a, b), c), middle)


# The transcendental unit ignores float32 denormals. Its angles are in turns.
TRANSCENDENTAL: dict[str, Formula] = {
    "rcp": np.reciprocal,
    "rsq": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "exp2": np.exp2,
    "log": np.log2,
    "sin": lambda x: np.sin(2 * np.pi * (x - np.rint(x))),
    "cos": lambda x: np.cos(2 * np.pi * (x - np.rint(x))),
    "tanh": np.tanh,
    "fdiv.fast": np.divide,
}
_OTHERS: dict[str, Formula] = {
    "fmed3": _median,
    "frexp.mant": _mantissa,
    "frexp.exp": _exponent,
    "fract": lambda x: np.minimum(x - np.floor(x), np.nextafter(x.dtype.type(1), x.dtype.type(0))),
    "fmul.legacy": lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
}


@amdgcn(*TRANSCENDENTAL)
def _transcendental(d: Decoder, call: Call) -> Value:
    formula = _in_double(TRANSCENDENTAL[call.name])
    return d.map(flushing(formula) if call.type is F32 else formula, call.type, call.args)


@amdgcn(*_OTHERS)
def _other(d: Decoder, call: Call) -> Value:
    return d.map(_OTHERS[call.name], call.type, call.args)


def _two_over_pi() -> int:
    """Its first 1280 bits, by Machin's formula."""

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * ((1 << 1400) // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(320))

    return (2 << 1400 + 1280) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


@amdgcn("trig.preop")
def _segment_of_two_over_pi(d: Decoder, call: Call) -> Value:
    table = _two_over_pi()

    def segment(x: float, number: int) -> float:
        exponent = math.frexp(x)[1] + 1022 if math.isfinite(x) else 2047
        shift = (number & 31) * 53 + max(exponent - 1077, 0)
        bits = (table << shift >> 1280 - 53) & (1 << 53) - 1
        return math.ldexp(bits, -53 - shift + 128 * (exponent >= 1968))

    return d.map(_each(segment, float), call.type, call.args)


@amdgcn("fdot2", "fdot2.f32.bf16", "sdot2", "udot2", "sdot4", "udot4", "sudot4")
def _dot(d: Decoder, call: Call) -> Value:
    *_, total, clamp = call.args
    if d.immediate(clamp):
        raise Unsupported("dot products that clamp")
    mixed = call.name == "sudot4"
    signs = [bool(d.immediate(each)) for each in call.args[0:4:2]] if mixed else [call.name[0] == "s"] * 2
    a, b = call.args[1:4:2] if mixed else call.args[:2]
    if total.type is F32:
        for x, y in zip(a.elements(), b.elements()):
            total = d.map(lambda x, y, c: fma(x.astype(np.float32), y.astype(np.float32), c), F32, [x, y, total])
        return total
    count = int(call.name[-1])
    parts = vector(integer(32 // count), count)
    wide = [resize(d, d.bitcast(each, parts), vector(I32, count), sign) for each, sign in zip((a, b), signs)]
    products = arithmetic.integer_op(d, "mul", wide).elements()
    return reduce(lambda x, y: arithmetic.integer_op(d, "add", [x, y]), products, total)


_REDUCTIONS = arithmetic.INTEGER | arithmetic.FLOAT | _EXTREMES | {"fmax": _maximum, "fmin": _minimum}
_REDUCTIONS |= {"fmaximum": FLOAT["maximum"], "fminimum": FLOAT["minimum"]}


@llvm(*(f"vector.reduce.{name}" for name in _REDUCTIONS))
def _reduce(d: Decoder, call: Call) -> Value:
    name = call.name.rpartition(".")[2]
    elements = [element for arg in call.args for element in arg.elements()]
    return reduce(lambda a, b: d.map(_REDUCTIONS[name], call.type, [a, b], name[0] == "s"), elements)


_LIBRARY: dict[str, Formula] = {
    "rsqrt": TRANSCENDENTAL["rsq"],
    "erf": _each(math.erf, float),
    "erfc": _each(math.erfc, float),
    "tgamma": _guarded(math.gamma, math.nan),
    "lgamma": _guarded(math.lgamma, math.inf),
    "pown": np.power,
    "scalbn": _ROUNDED["ldexp"],
    **{name: getattr(np, name) for name in ("expm1", "log1p", "cbrt", "hypot", "fmod", "fmax", "fmin", "fabs")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "copysign": np.copysign,
}
_PREDICATES = {name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "signbit")} | {
    "nextafter": np.nextafter
}


@function("ocml")
def _library(d: Decoder, call: Call) -> Value:
    name = call.name.removeprefix("__ocml_").rpartition("_")[0]
    formula = _in_double(_LIBRARY[name]) if name in _LIBRARY else FLOAT.get(name) or _PREDICATES.get(name)
    if formula is None:
        raise Unsupported(f"`{call.name}` unless ocml is linked in")
    return d.map(formula, call.type, call.args, signed=True)
