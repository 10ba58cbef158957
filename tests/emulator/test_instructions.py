"""Single instructions against references in Python's own integers and rationals."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from gluon_runtime import LaunchError
from support.ptx import elementwise, run, store

rng = np.random.default_rng(0)


def integers(dtype, count=64):
    info = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 31, 32, 33, info.max, info.min, info.max - 1], dtype)
    return rng.permutation(np.concatenate([edges, rng.integers(info.min, info.max, count - len(edges), dtype)]))


def truncated(a, b):
    return int(Fraction(a, b)) if b else -1


def permuted(a, b, selector):
    picked = [((b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255, selector >> 4 * i & 8) for i in range(4)]
    return sum((255 * (byte >> 7) if sign else byte) << 8 * i for i, (byte, sign) in enumerate(picked))


INTEGER_CASES = [
    ("add.sat.s32 $0, $1, $2", "i4 i4 i4", lambda a, b: max(min(a + b, 2**31 - 1), -(2**31))),
    ("mul.hi.s64 $0, $1, $2", "i8 i8 i8", lambda a, b: a * b >> 64),
    ("mul.hi.u64 $0, $1, $2", "u8 u8 u8", lambda a, b: a * b >> 64),
    ("mul.hi.s16 $0, $1, $2", "i2 i2 i2", lambda a, b: a * b >> 16),
    ("mad.wide.s32 $0, $1, $2, $3", "i8 i4 i4 i8", lambda a, b, c: a * b + c),
    ("mul24.lo.u32 $0, $1, $2", "u4 u4 u4", lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF)),
    ("div.s32 $0, $1, $2", "i4 i4 i4", truncated),
    ("rem.s64 $0, $1, -7", "i8 i8", lambda a: a - truncated(a, 7) * 7),
    ("shl.b16 $0, $1, $2", "u2 u2 u4", lambda a, n: a << min(n, 16)),
    ("shr.s32 $0, $1, $2", "i4 i4 u4", lambda a, n: a >> min(n, 32)),
    ("shr.u64 $0, $1, $2", "u8 u8 u4", lambda a, n: a >> min(n, 64)),
    ("shf.l.wrap.b32 $0, $1, $2, $3", "u4 u4 u4 u4", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    ("shf.r.clamp.b32 $0, $1, $2, $3", "u4 u4 u4 u4", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("bfe.s32 $0, $1, 28, 8", "i4 i4", lambda a: a >> 28),
    ("bfe.s32 $0, $1, 4, 1", "i4 i4", lambda a: -(a >> 4 & 1)),
    ("bfe.u64 $0, $1, $2, $3", "u8 u8 u4 u4", lambda a, p, n: a >> p % 256 & (1 << n % 256) - 1),
    ("bfi.b32 $0, $1, $2, 8, 12", "u4 u4 u4", lambda a, b: b & ~0xFFF00 | a << 8 & 0xFFF00),
    ("lop3.b32 $0, $1, $2, $3, 0x6a", "u4 u4 u4 u4", lambda a, b, c: a & b ^ c),
    ("prmt.b32 $0, $1, $2, $3", "u4 u4 u4 u4", permuted),
    ("prmt.b32 $0, $1, $2, 0x9d70U", "u4 u4 u4", lambda a, b: permuted(a, b, 0x9D70)),
    ("popc.b64 $0, $1", "u4 u8", int.bit_count),
    ("clz.b32 $0, $1", "u4 u4", lambda a: 32 - a.bit_length()),
    ("bfind.s32 $0, $1", "i4 i4", lambda a: max(a, ~a).bit_length() - 1),
    ("brev.b32 $0, $1", "u4 u4", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("cvt.s32.s8 $0, $1", "i4 u2", lambda a: (a & 255 ^ 128) - 128),
    ("cvt.sat.u8.s32 $0, $1", "u2 i4", lambda a: max(min(a, 255), 0)),
    ("cvt.pack.sat.u16.s32 $0, $1, $2", "u4 i4 i4", lambda a, b: max(min(a, 65535), 0) << 16 | max(min(b, 65535), 0)),
    ("add.cc.u32 %r9, $1, $2; addc.u32 $0, $1, 0", "u4 u4 u4", lambda a, b: a + (a + b >> 32)),
    ("sub.cc.u64 %d7, $1, $2; subc.u64 $0, $1, 0", "u8 u8 u8", lambda a, b: a - (a < b)),
    ("mad.lo.cc.u32 %r9, $1, $2, $3; madc.hi.u32 $0, $1, $2, 0", "u4 u4 u4 u4", lambda a, b, c: a * b + c >> 32),
    ("dp4a.u32.u32 $0, $1, 0x01010101, $2", "u4 u4 u4", lambda a, c: c + sum(a.to_bytes(4, "little"))),
    ("mov.b64 {_, %r8}, $1; mov.b64 $0, {%r8, 7}", "u8 u8", lambda a: 7 << 32 | a >> 32),
    ("setp.lt.s32 %p7|%p8, $1, $2; @%p8 mov.b32 $0, 5; @!%p8 mov.b32 $0, 6", "u4 i4 i4", lambda a, b: 5 + (a < b)),
    ("set.gt.u32.u16 $0, $1, $2", "i4 u2 u2", lambda a, b: -(a > b)),
]


@pytest.mark.parametrize("text, dtypes, reference", INTEGER_CASES, ids=[case[0] for case in INTEGER_CASES])
def test_integers(text, dtypes, reference):
    result, *kinds = dtypes.split()
    operands = [integers(kind) for kind in kinds]
    got = elementwise(text, result, *operands)
    want = [reference(*row) % (1 << 8 * got.itemsize) for row in zip(*(each.tolist() for each in operands))]
    assert got.view(f"u{got.itemsize}").tolist() == want


def rounded(exact, dtype, mode):
    """Pick among the neighbours of a first guess by comparing rationals."""
    guess = np.array(float(exact)).astype(dtype)
    options = [guess, *(np.nextafter(guess, np.array(end).astype(dtype)) for end in (-np.inf, np.inf))]
    mode = mode if mode != "rz" else "rm" if exact > 0 else "rp"
    errors = [(Fraction(float(each)) - exact, each) for each in options]
    allowed = [pair for pair in errors if mode == "rn" or (pair[0] <= 0 if mode == "rm" else pair[0] >= 0)]
    return float(min(allowed, key=lambda pair: (abs(pair[0]), pair[1].view(f"u{guess.itemsize}") & 1))[1])


OPERATIONS = {"add": lambda a, b: a + b, "mul": lambda a, b: a * b, "div": lambda a, b: a / b}
OPERATIONS |= {"sub": lambda a, b: a - b, "fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_rounded_arithmetic(name, dtype, mode):
    count = 3 if name == "fma" else 2
    operands = (rng.standard_normal((count, 32)) * 2.0 ** rng.integers(-40, 40, (count, 32))).astype(dtype)
    if name == "fma":
        operands[2, :8] = -operands[0, :8] * operands[1, :8]  # leaves only the product's rounding error
    text = f"{name}.{mode}.f{8 * int(dtype[1])} " + ", ".join(f"${i}" for i in range(count + 1))
    want = [rounded(OPERATIONS[name](*map(Fraction, row)), dtype, mode) for row in operands.T.tolist()]
    assert elementwise(text, dtype, *operands).tolist() == want


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("types", ["f16.f32", "bf16.f32", "bf16.f64", "f32.f64", "f32.s64", "f64.u64", "f32.u32"])
def test_rounded_conversions(types, mode):
    dtypes = {"bf16": ml_dtypes.bfloat16, "f16": "f2", "f32": "f4", "f64": "f8", "s64": "i8", "u64": "u8", "u32": "u4"}
    result, source = (np.dtype(dtypes[name]) for name in types.split("."))
    x = rng.standard_normal(32).astype(source) if source.kind == "f" else integers(source, 32)
    if source.itemsize == 8:
        x[0] = 1 + 2.0**-8 + 2.0**-40 if source.kind == "f" else (1 << 60) + (1 << 36) + 1  # rounding twice fails
    got = elementwise(f"cvt.{mode}.{types} $0, $1", result, x)
    assert got.astype(float).tolist() == [rounded(Fraction(each), result, mode) for each in x.tolist()]


NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    "text, dtype, x, want",
    [
        ("cvt.rzi.s32.f32 $0, $1", "i4", [NAN, INF, -1e20, -2.7], [0, 2**31 - 1, -(2**31), -2]),
        ("cvt.rni.u16.f32 $0, $1", "u2", [-3, 2.5, 3.5, 1e9], [0, 2, 4, 65535]),
        ("cvt.sat.f32.f32 $0, $1", "f4", [NAN, -1, 0.5, 7], [0, 0, 0.5, 1]),
        ("mul.ftz.f32 $0, $1, 0f3F000000", "f4", [1e-40, 2e-38, 1, -4], [0, 0, 0.5, -2]),
        ("max.f32 $0, $1, 0f80000000", "f4", [NAN, 0.0, -1, 3], [-0.0, 0.0, -0.0, 3]),
        ("min.NaN.f32 $0, $1, 0f00000000", "f4", [NAN, -0.0, -1, 3], [NAN, -0.0, -1, 0]),
        (
            "cvt.rn.satfinite.e4m3x2.f32 $0, $1, 0f3F800000",
            "u2",
            [1e9, -INF, NAN, 0.5],
            [0x7E38, 0xFE38, 0x7F38, 0x3038],
        ),
        (
            "cvt.rn.relu.f16x2.f32 $0, 0f3F800000, $1",
            "u4",
            [-1, 2, 0, 1],
            [0x3C000000, 0x3C004000, 0x3C000000, 0x3C003C00],
        ),
        ("cvt.rna.tf32.f32 $0, $1", "f4", [1 + 2**-11, 1 + 2**-12, 3, INF], [1 + 2**-10, 1, 3, INF]),
        ("mov.b16 %h1, 0x4200; sub.rn.f32.f16 $0, %h1, $1", "f4", [1, 2**-20, 3, INF], [2, 3 - 2**-20, 0, -INF]),
        ("mov.b16 %h1, 0x4040; fma.rn.f32.bf16 $0, %h1, %h1, $1", "f4", [1, 2**-9, -9, NAN], [10, 9 + 2**-9, 0, NAN]),
        ("setp.ne.f32 $0, $1, 0f00000000", "?", [NAN, 0, 1, -0.0], [False, False, True, False]),
        ("setp.geu.f32 $0, $1, 0f00000000", "?", [NAN, 0, 1, -1], [True, True, True, False]),
    ],
)
def test_special_values(text, dtype, x, want):
    got, want = elementwise(text, dtype, np.array(x * 8, "f4"))[:4], np.array(want, dtype)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[got == got].all()


LANES = np.arange(32)


@pytest.mark.parametrize(
    "text, reference",
    [
        ("shfl.sync.up.b32 $0, $1, 3, 0, -1", lambda x: x[np.where(LANES < 3, LANES, LANES - 3)]),
        ("shfl.sync.down.b32 $0, $1, 2, 0x181f, -1", lambda x: x[np.where(LANES % 8 > 5, LANES, LANES + 2)]),
        ("shfl.sync.idx.b32 $0, $1, $1, 31, -1", lambda x: x[x]),
        ("redux.sync.max.u32 $0, $1, -1", lambda x: x.max()),
        ("setp.gt.u32 %p1, $1, 3; vote.sync.ballot.b32 $0, !%p1, -1", lambda x: (x <= 3) @ 2**LANES),
        ("match.any.sync.b32 $0, $1, -1", lambda x: (x[:, None] == x) @ 2**LANES),
        ("elect.sync _|%p1, -1; selp.b32 $0, 1, 0, %p1", lambda x: LANES == 0),
        (
            "mov.b32 $0, 0; mov.u32 %r9, %laneid; setp.lt.u32 %p1, %r9, 8; @%p1 redux.sync.add.u32 $0, $1, 255",
            lambda x: (LANES < 8) * x[:8].sum(),
        ),
    ],
)
def test_across_a_warp(text, reference):
    x = rng.integers(0, 9, 32, "u4")
    assert (elementwise(text, "u4", x) == reference(x)).all()


def test_colliding_atomics_each_see_their_own_old_value():
    out, total = np.zeros(128, "u4"), np.zeros(2, "u4")
    run(f"and.b32 %r1, %t, 1; mad.wide.u32 %d1, %r1, 4, %a1; atom.add.u32 %r2, [%d1], 3; {store('%r2')}", out, total)
    assert total.tolist() == [192, 192]
    assert sorted(out[0::2]) == sorted(out[1::2]) == list(range(0, 192, 3))


def test_calls_local_arrays_and_tables():
    top = """
    .const .align 4 .u32 table[4] = {10, 20, 30, 40};
    .func (.param .b32 result) twice(.param .b64 pointer) {
        .reg .b32 %x; .reg .b64 %y;
        ld.param.b64 %y, [pointer]; ld.u32 %x, [%y]; add.u32 %x, %x, %x; st.param.b32 [result], %x; ret;
    }"""
    call = "{ .param .b64 a; .param .b32 b; st.param.b64 [a], %d1; call (b), twice, (a); ld.param.b32 %r1, [b]; }"
    body = f"""
        .local .align 4 .b8 stack[8];
        and.b32 %r1, %t, 3; mov.u64 %d1, table; mad.wide.u32 %d1, %r1, 4, %d1; ld.const.u32 %r1, [%d1];
        st.local.u32 [stack+4], %r1; cvta.local.u64 %d1, stack; add.u64 %d1, %d1, 4;
        {call}
        setp.lt.u32 %p1, %t, 7; @%p1 bra done;
        st.shared.u32 [%own], %r1; cvt.u64.u32 %d1, %own; cvta.shared.u64 %d1, %d1;
        {call}
        done: {store("%r1")}"""
    out, t = np.zeros(128, "u4"), np.arange(128)
    run(body, out, top=top)
    assert (out == (t % 4 + 1) * np.where(t < 7, 20, 40)).all()


def test_a_barrier_that_counts_votes():
    out = np.zeros(128, "u4")
    body = "setp.lt.u32 %p1, %t, 50; setp.eq.u32 %p2, %warp, 1; @%p2 bra other; bar.red.popc.u32 %r1, 1, %p1; bra done;"
    run(f"{body} other: bar.red.popc.u32 %r1, 1, %p1; done: {store('%r1')}", out)
    assert (out == 50).all()


@pytest.mark.parametrize(
    "text, reason",
    [
        ("frob.b32 %r1, %r2", "not among the instructions"),
        ("add.wrap.s32 %r1, %r2, %r3", "does not know `.wrap`"),
        ("add.s32 %r1, %r2", "wrong number of operands"),
        ("add.s64 %d1, %r2, 1", "narrower"),
        ("mov.u32 %r1, %nonsense", "`%nonsense` is not a register"),
        ("bra nowhere", "no label nowhere"),
    ],
)
def test_what_cannot_run_is_named_with_its_line(text, reason):
    with pytest.raises(LaunchError, match="at line 12 of the PTX") as caught:
        run(text + ";")
    assert text in str(caught.value) and reason in str(caught.value)
