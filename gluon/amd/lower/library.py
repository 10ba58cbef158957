"""The functions of `libdevice`, whose symbols are NVIDIA's: by our own code where that is short, else by AMD's ocml."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from gluon.amd.lower.emitter import AmdEmitter, amd_lowers
from gluon.codegen.values import FALSE, Reg, Tile, bit_width, const, llvm_type, mangled
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.nodes import Op

Function = Callable[..., Reg]
_ONE = const("float", 1)
_IN_OCML = """acos acosh asin asinh atan atan2 atanh cbrt cosh cospi erfc erfcinv erfcx erfinv exp10 expm1 fdim hypot
ilogb j0 j1 lgamma log10 log1p logb nextafter pow rcbrt remainder rhypot sinh sinpi tan tanh tgamma y0 y1"""
_OCML = {name: name for name in _IN_OCML.split()} | {
    **{"cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1", "normcdf": "ncdf", "normcdfinv": "ncdfinv", "powi": "pown"},
    **{"norm3d": "len3", "norm4d": "len4", "rnorm3d": "rlen3", "rnorm4d": "rlen4", "fast_tan": "tan"},
}


def _intrinsic(name: str, *more: Reg) -> Function:
    return lambda e, *args: e.intrinsic(name, *args, *more)


def _math(name: str) -> Function:
    return lambda e, *args: e.math(name, *args)


def _instruction(opcode: str) -> Function:
    return lambda e, a, b: e.binary(opcode, a, b)


def _size_is(predicate: str) -> Function:
    return lambda e, x: e.fcompare(predicate, e.intrinsic("fabs", x), const(x.type, math.inf))


def _to_integer(rounding: str, type: str, is_signed: bool = True) -> Function:
    name = f"llvm.fpto{'s' if is_signed else 'u'}i.sat.{type}"
    return lambda e, x: e.call(type, f"{name}.{mangled(x.type)}", e.intrinsic(rounding, x))


def _multiply_high(is_signed: bool) -> Function:
    def function(e: AmdEmitter, a: Reg, b: Reg) -> Reg:
        bits = bit_width(a.type)
        x, y = (e.cast("sext" if is_signed else "zext", value, f"i{2 * bits}") for value in (a, b))
        return e.cast("trunc", e.binary("lshr", e.binary("mul", x, y), const(x.type, bits)), a.type)

    return function


def _first_set(e: AmdEmitter, x: Reg) -> Reg:
    return e.select(e.compare("eq", x, 0), const(x.type, 0), e.add(e.intrinsic("cttz", x, FALSE), 1))


def _expm1(e: AmdEmitter, x: Reg) -> Reg:
    """Near zero, where exp(x) - 1 would cancel, the Taylor series has converged after nine terms."""
    series = const("float", 1 / math.factorial(9))
    for power in range(8, 0, -1):
        series = e.intrinsic("fma", series, x, const("float", 1 / math.factorial(power)))
    is_small = e.fcompare("olt", e.intrinsic("fabs", x), const("float", 0.625))
    return e.select(is_small, e.binary("fmul", series, x), e.binary("fsub", e.intrinsic("exp", x), _ONE))


def _tanh(e: AmdEmitter, x: Reg) -> Reg:
    size = e.intrinsic("fabs", x)
    grown = _expm1(e, e.binary("fadd", size, size))
    ratio = e.binary("fdiv", grown, e.binary("fadd", grown, const("float", 2)))
    return e.intrinsic("copysign", e.select(e.fcompare("ogt", size, const("float", 10)), _ONE, ratio), x)


def _log1p(e: AmdEmitter, x: Reg) -> Reg:
    """The quotient makes up for what 1 + x has rounded away."""
    total = e.binary("fadd", x, _ONE)
    kept, logarithm = e.binary("fsub", total, _ONE), e.intrinsic("log", total)
    scaled = e.binary("fmul", logarithm, e.select(e.fcompare("oeq", kept, x), _ONE, e.binary("fdiv", x, kept)))
    return e.select(e.fcompare("oeq", total, _ONE), x, scaled)


# Activations use these, and so should run where ROCm is not installed.
_OWN_IN_FP32: dict[str, Function] = {"expm1f": _expm1, "tanhf": _tanh, "log1pf": _log1p}
_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}
_INTEGERS = {"int": ("i32", True), "uint": ("i32", False), "ll": ("i64", True), "ull": ("i64", False)}
# By the symbol, without the prefix and the letters that name a type
_OWN: dict[str, Function] = {
    **{name: _math(name) for name in ("sin", "cos", "erf", "log", "log2", "fmod")},
    **{
        name: _intrinsic(name)
        for name in ("ceil", "floor", "trunc", "rint", "round", "fabs", "copysign", "fma", "sqrt")
    },
    **{f"fast_{name}": _math(name) for name in ("exp", "log", "log2")},
    **{f"fast_{name}": _intrinsic(name) for name in ("sin", "cos", "pow", "exp10", "log10")},
    **{f"{p}{name}_rn": _instruction(f"f{name}") for p in "fd" for name in ("add", "sub", "mul", "div")},
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), _intrinsic("sqrt")),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), lambda e, x: e.binary("fdiv", const(x.type, 1), x)),
    **dict.fromkeys(("fmaf_rn", "fma_rn"), _intrinsic("fma")),
    **dict.fromkeys(("ldexp", "scalbn"), lambda e, x, n: e.call(x.type, f"llvm.ldexp.{mangled(x.type)}.i32", x, n)),
    **dict.fromkeys(("abs", "llabs"), _intrinsic("abs", FALSE)),
    **dict.fromkeys(("finite", "isfinite"), _size_is("olt")),
    **dict.fromkeys(("mulhi", "mul64hi"), _multiply_high(True)),
    **dict.fromkeys(("umulhi", "umul64hi"), _multiply_high(False)),
    **dict.fromkeys(("float_as_int", "float_as_uint", "int_as_float", "uint_as_float"), lambda e, x: x),
    **dict.fromkeys(("double_as_longlong", "longlong_as_double", "double2loint"), lambda e, x: x),
    **{
        f"{source}2{name}_{mode}": _to_integer(rounding, *integer)
        for source in ("float", "double")
        for name, integer in _INTEGERS.items()
        for mode, rounding in _ROUNDINGS.items()
    },
    **{
        f"{name}2{type}_rn": lambda e, x, opcode="sitofp" if is_signed else "uitofp", to=type: e.cast(opcode, x, to)
        for type in ("float", "double")
        for name, (_, is_signed) in _INTEGERS.items()
    },
    "exp": lambda e, x: e.intrinsic("exp", x) if x.type == "float" else e.math("exp", x),
    "exp2": lambda e, x: e.intrinsic("exp2", x) if x.type == "float" else e.math("exp2", x),
    "rsqrt": lambda e, x: e.binary("fdiv", const(x.type, 1), e.intrinsic("sqrt", x)),
    "nearbyint": _intrinsic("rint"),
    "llrint": _to_integer("rint", "i64"),
    "llround": _to_integer("round", "i64"),
    "isinf": _size_is("oeq"),
    "isnan": _size_is("uno"),
    "signbit": lambda e, x: e.compare("slt", e.bitcast(x, f"i{bit_width(x.type)}"), 0),
    "saturate": lambda e, x: e.intrinsic("minnum", e.intrinsic("maxnum", x, const(x.type, 0)), const(x.type, 1)),
    "fast_fdivide": lambda e, a, b: e.binary("fmul", a, e.amdgcn("float", "rcp.f32", b)),
    "double2float_rn": lambda e, x: e.cast("fptrunc", x, "float"),
    "double2hiint": lambda e, x: e.pack([x])[1],
    "hiloint2double": lambda e, high, low: e.unpack([low, high], "double")[0],
    "brev": _intrinsic("bitreverse"),
    "clz": _intrinsic("ctlz", FALSE),
    "popc": _intrinsic("ctpop"),
    "ffs": _first_set,
}


def _function(symbol: str, type: str) -> Function:
    name = symbol.removeprefix("__nv_")
    if name in _OWN_IN_FP32:
        return _OWN_IN_FP32[name]
    for stem in (name, re.sub("(f|d|ll)$", "", name)):
        if stem in _OWN:
            return _OWN[stem]
        if stem in _OCML:
            return lambda e, *args: e.external(type, f"__ocml_{_OCML[stem]}_{mangled(args[0].type)}", *args)
    raise CompilationError(f"libdevice's {name} is not supported on AMD GPUs: their math library has no such function")


def _as(e: AmdEmitter, value: Reg, type: str) -> Reg:
    """The bits of a result, cut or filled with zeros."""
    if value.type == type:
        return value
    return e.bitcast(e.resize(e.bitcast(value, f"i{bit_width(value.type)}"), f"i{bit_width(type)}"), type)


@amd_lowers(ops.extern_elementwise)
def _external(e: AmdEmitter, op: Op, args: list[Tile]) -> Tile:
    type, symbol, rows = llvm_type(op.attrs["to"]), op.attrs["symbol"], zip(*args) if args else [()]
    if not symbol.startswith("__nv_"):
        return [e.external(type, symbol, *regs, pure=op.attrs["pure"]) for regs in rows]
    function = _function(symbol, type)
    return [_as(e, function(e, *regs), type) for regs in rows]
