"""Operators, promotion, casts and elementwise functions, against NumPy."""

import math

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.extra import libdevice
from support.tiles import FLOATS, FP8, INTEGERS, check, random, some


@gluon.jit
def comparisons(a, b):
    return a < b, a <= b, a > b, a >= b, a == b, a != b


def compared(a, b):
    return [a < b, a <= b, a > b, a >= b, a == b, a != b]


@gluon.jit
def integer_operators(a, b, shift):
    ring = a + b, a - b, a * b, -a, 3 - a, abs(a), a // b, a % b, a // 4, a % 4, a // 7
    bits = a & b, a | b, a ^ b, ~a, a << shift, a >> shift
    return ring + bits + (min(a, b), gl.maximum(a, b), gl.where(a < b, a, 5)) + comparisons(a, b)


@pytest.mark.parametrize("dtype", some(INTEGERS, "int8", "uint16", "int32", "uint64"))
def test_integer_operators(dtype):
    a, b = random(dtype), random(dtype, seed=1) >> 3
    b[np.abs(b.astype(float)) < 2] = 2
    b[:8] = a[:8] | 2
    shift = (np.arange(256) % (8 * a.itemsize)).astype(dtype)

    def quotient(d):
        return (a - np.fmod(a, d)) // d

    ring = [a + b, a - b, a * b, -a, 3 - a, abs(a), quotient(b), np.fmod(a, b), quotient(4), np.fmod(a, 4), quotient(7)]
    bits = [a & b, a | b, a ^ b, ~a, a << shift, a >> shift]
    picked = [np.minimum(a, b), np.maximum(a, b), np.where(a < b, a, 5)]
    check(integer_operators, [a, b, shift], ring + bits + picked + compared(a, b))


@gluon.jit
def float_operators(a, b):
    picked = gl.minimum(a, b), gl.maximum(a, b, gl.PropagateNan.ALL), gl.clamp(a, -1, 2)
    return (a + b, a - b, a * b, -a, gl.abs(a), a * 0.5, gl.where(a < b, a, 1.5)) + picked + comparisons(a, b)


@pytest.mark.parametrize("dtype", some(FLOATS, "bfloat16", "float32"))
def test_float_operators(dtype):
    a, b = random(dtype), random(dtype, seed=1)
    b[:4] = a[0], np.nan, np.inf, -np.inf
    wide = "float32" if dtype == "bfloat16" else dtype
    with np.errstate(invalid="ignore"):
        ring = [x.astype(dtype) for x in (a + b, a - b, a * b, -a, abs(a), a * 0.5, np.where(a < b, a, 1.5))]
        picked = [x.astype(wide) for x in (np.fmin(a, b), np.maximum(a, b), np.clip(a.astype(float), -1, 2))]
        check(float_operators, [a, b], ring + picked + compared(a, b))


@gluon.jit
def fp8_operators(a, b):
    return (a + b, a * b, -a, gl.abs(a), gl.where(a < b, a, 1.5)) + comparisons(a, b)


@pytest.mark.parametrize("dtype", some(FP8, "float8_e4m3fn"))
def test_fp8_operators(dtype):
    a, b = (random(dtype, seed=seed).astype("float32") for seed in (0, 1))
    ring = [x.astype(dtype) for x in (a + b, a * b, -a, abs(a), np.where(a < b, a, 1.5))]
    check(fp8_operators, [a.astype(dtype), b.astype(dtype)], ring + compared(a, b))


@gluon.jit
def division(a, b):
    return a / b, 1 / b, a % b


@pytest.mark.parametrize("dtype", some(FLOATS, "float16"))
def test_float_division_is_at_least_fp32(dtype):
    a, b = random(dtype), random(dtype, seed=1)
    x, y = (v.astype("float64" if dtype == "float64" else "float32") for v in (a, b))
    check(division, [a, b], [x / y, 1 / y, np.fmod(x, y)], tolerance=1e-6)


@gluon.jit
def boolean_operators(a, b, scalar):
    return a & b, a | b, a ^ b, ~a, not a, a and b, a or scalar, a + 1, a.to(gl.float32), a < b, not scalar


def test_boolean_operators():
    a, b = random("bool"), random("bool", seed=1)
    wanted = [a & b, a | b, a ^ b, ~a, ~a, a & b, a | True, a + np.int32(1), a.astype("float32"), a < b, False]
    check(boolean_operators, [a, b, True], wanted)


@gluon.jit
def mixed(i8, u8, i32, u32, f16, bf16):
    tensors = i8 + u8, u8 + i32, i32 + u32, i32 >> (u32 & 7), i8 + f16, f16 + bf16, i8 + bf16, i8 / (i8 | 1)
    scale = 0.5  # an assignment makes it an fp32 scalar
    return tensors + (i8 + 1, i8 * 0.5, f16 * scale, u8 < 300, gl.maximum(i8, 1), i32.to(gl.int64) + 2**40)


def test_promotion_between_dtypes():
    i8, u8, i32, u32, f16, bf16 = inputs = [random(t) for t in ("int8", "uint8", "int32", "uint32", *FLOATS[:2])]
    single = np.float32
    tensors = [i8.view("u1") + u8, u8 + i32, i32.view("u4") + u32, (i32 >> (u32 & 7)).astype("u4"), i8 + f16]
    tensors += [f16 + bf16.astype("f2"), i8 + bf16.astype(single), single(i8) / (i8 | 1)]
    numbers = [i8 + 1, single(i8) * 0.5, single(f16) * 0.5, np.ones(256, bool), np.maximum(i8, 1).astype("i4")]
    check(mixed, inputs, [*tensors, *numbers, i32.astype("i8") + 2**40], tolerance=1e-6)


@gluon.jit
def precise_constants(x):
    return x * 0.1, x < 0.1, gl.full_like(x, 0.1), gl.full_like(x, 1e5, dtype=gl.float16)


def test_constants_are_rounded_once_to_their_dtype():
    x = np.full(256, 0.1)
    check(precise_constants, [x], [x * 0.1, x < 0.1, x, np.full(256, np.inf, "float16")])


ALL = ["bool", *INTEGERS, *FLOATS, *FP8]


@gluon.jit
def casts(x, DTYPES: gl.constexpr):
    return [x.to(dtype) for dtype in DTYPES]


@pytest.mark.parametrize("source", some(ALL, "bool", "int8", "uint32", "bfloat16", "float64", "float8_e5m2"))
def test_casts_to_every_dtype(source):
    x = np.linspace(0, 110, 256).astype("float32").astype(source)
    exact = x.astype("float64")
    check(casts, [x], [exact.astype(dtype) for dtype in ALL], tuple(gluon.dtype_of(np.zeros(1, t)) for t in ALL))


@pytest.mark.parametrize("source", some(["int8", "int16", "int64", *FLOATS], "int16", "float32"))
def test_casts_of_negative_values(source):
    x, targets = np.linspace(-110, 0, 256).astype(source), ["bool", "int8", "int32", "int64", *FLOATS, *FP8]
    wanted = [x.astype("float64").astype(dtype) for dtype in targets]
    check(casts, [x], wanted, tuple(map(gluon.dtype_of, wanted)))


@gluon.jit
def special_casts(x):
    toward_zero = x.to(gl.float16, "rtz"), x.to(gl.bfloat16, fp_downcast_rounding="rtz")
    saturated = (x * 1e6).to(gl.float8e4nv), (x * 1e9).to(gl.float8e5)
    bits = x.to(gl.uint32, bitcast=True), gl.cast(x, gl.int32, bitcast=True).to(gl.float32, bitcast=True)
    return toward_zero + saturated + bits


def test_rounding_saturation_and_bitcasts():
    x = random("float32")
    x += np.sign(x)
    half, bfloat = ((x.view("u4") & mask).view("f4") for mask in (0xFFFFE000, 0xFFFF0000))
    saturated = [(np.sign(x) * 448).astype(FP8[0]), (np.sign(x) * 57344).astype(FP8[1])]
    check(special_casts, [x], [half.astype("float16"), bfloat.astype("bfloat16"), *saturated, x.view("u4"), x])


@gluon.jit
def through_e4b15(byte):
    value = byte.to(gl.float8e4b15, bitcast=True).to(gl.float32)
    return value, value.to(gl.float8e4b15).to(gl.uint8, bitcast=True)


def test_fp8_with_bias_15():
    byte = np.arange(256, dtype="uint8")
    exponent, mantissa = (byte >> 3 & 15).astype(int), (byte & 7) / 8
    value = np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 15), mantissa * 2.0**-14) * np.where(
        byte > 127, -1, 1
    )
    check(through_e4b15, [byte], [value.astype("float32"), np.minimum(byte & 127, 126) | byte & 128])


@gluon.jit
def unpack_fp4(x, AXIS: gl.constexpr):
    return gl.fp4_to_fp(x, gl.float16, AXIS), gl.fp4_to_fp(x, gl.bfloat16, AXIS)


@pytest.mark.parametrize("axis", [0, 1])
def test_fp4(axis):
    x = random("uint8", (16, 32))
    pairs = np.stack([x & 15, x >> 4], axis + 1).reshape(16 << (axis == 0), -1).view("float4_e2m1fn").astype(float)
    check(unpack_fp4, [x], [pairs.astype("float16"), pairs.astype("bfloat16")], axis)


@gluon.jit
def functions(x):
    positive = x.abs() + 0.5
    powers = gl.exp(x), x.exp2(), gl.log(positive), gl.log2(positive), gl.sqrt(positive), gl.rsqrt(positive)
    others = gl.sin(x), gl.cos(x), gl.erf(x), gl.floor(x), gl.ceil(x), gl.sigmoid(x)
    return powers + others + (gl.fma(x, x, positive), gl.fdiv(x, positive))


@pytest.mark.parametrize(
    "dtype, tolerance", [("float32", 4e-6), pytest.param("float64", 1e-14, marks=pytest.mark.slow)]
)
def test_math_functions(dtype, tolerance):
    x = random(dtype).astype(float)
    positive = abs(x) + 0.5
    powers = [np.exp(x), np.exp2(x), np.log(positive), np.log2(positive), np.sqrt(positive), positive**-0.5]
    others = [np.sin(x), np.cos(x), np.vectorize(math.erf)(x), np.floor(x), np.ceil(x), 1 / (1 + np.exp(-x))]
    wanted = [*powers, *others, x * x + positive, x / positive]
    check(functions, [x.astype(dtype)], [y.astype(dtype) for y in wanted], tolerance=tolerance)


@gluon.jit
def exact_functions(x, y, a, b):
    return gl.div_rn(x, y), gl.sqrt_rn(gl.abs(x)), gl.umulhi(a, a), gl.umulhi(b, b), gl.cdiv(a >> 1, 7)


def test_exact_functions():
    x, y, a, b = random("float32"), random("float32", seed=1), random("uint32"), random("uint64")
    high = [np.array([int(v) ** 2 >> 8 * n.itemsize for v in n], n.dtype) for n in (a, b)]
    check(exact_functions, [x, y, a, b], [x / y, np.sqrt(abs(x)), *high, ((a >> 1) + 6) // 7])


@gluon.jit
def library_calls(x, d, i):
    floats = libdevice.tanh(x), libdevice.atan2(x, 2.0), libdevice.pow(gl.abs(x), 3), libdevice.ldexp(d, 2)
    return floats + (libdevice.isinf(x), libdevice.popc(i), libdevice.float2int_rd(gl.clamp(x, -9.5, 9.5)))


@pytest.mark.target("sm_90")
def test_libdevice():
    x, d, i = random("float32"), random("float64"), random("int64")
    x[0] = np.inf
    counts = np.array([int(v).bit_count() for v in i.view("u8")], "int32")
    floats = [np.tanh(x), np.arctan2(x, np.float32(2)), abs(x) ** 3, d * 4]
    wanted = [*floats, np.isinf(x), counts, np.floor(x.clip(-9.5, 9.5)).astype("int32")]
    check(library_calls, [x, d, i], wanted, tolerance=2e-6)


@gluon.jit
def every_overload(p, CALLS: gl.constexpr):
    for k, (name, dtypes) in enumerate(CALLS):
        result = getattr(libdevice, name)(*[gl.load(p + j).to(dtype) for j, dtype in enumerate(dtypes)])
        gl.store(p + 4 + k, result)


@pytest.mark.slow
def test_every_libdevice_overload_links_and_assembles():
    calls = tuple((name, dtypes) for name, overloads in libdevice.OVERLOADS.items() for dtypes in overloads)
    compiled = gluon.compile(every_overload, {"p": "*fp64"}, {"CALLS": calls}, target="sm_90")
    assert compiled.asm["ttgir"].count("__nv_") == len(calls) > 290
    assert compiled.asm["cubin"]


@gluon.jit
def assembly(a, x):
    reversed_bits = gl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [a], gl.uint32, True, 1)
    doubled = gl.inline_asm_elementwise("add.f16x2 $0, $1, $1;", "=r,r", [x], gl.float16, is_pure=True, pack=2)
    pair = gl.inline_asm_elementwise(
        "add.u32 $0, $2, $3; sub.u32 $1, $2, $3;", "=&r,=r,r,r", [a, 5], (gl.uint32, gl.uint32), True, 1
    )
    return reversed_bits, doubled, *pair


@pytest.mark.target("sm_90")
def test_inline_assembly():
    a, x = random("uint32"), random("float16")
    check(assembly, [a, x], [np.array([int(f"{v:032b}"[::-1], 2) for v in a], "uint32"), x + x, a + 5, a - 5])
