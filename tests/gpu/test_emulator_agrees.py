"""Single PTX instructions give the same bits on the emulator as on a GPU."""

import ml_dtypes
import numpy as np
import pytest

from gluon_runtime import LaunchError, device
from support.ptx import elementwise

DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": "f2", "f32": "f4", "f64": "f8", "pred": "?"}
DTYPES |= {f"{kind}{8 * size}": f"{code}{size}" for kind, code in zip("sub", "iuu") for size in (2, 4, 8)}
ROUNDINGS = ("rn", "rz", "rm", "rp")

# An opcode, then the types of its result and operands.
CASES = [
    *(
        f"{name}.{t} {t} {t} {t}"
        for name in ("div", "rem", "mul.hi", "min")
        for t in ("s16", "s32", "u32", "s64", "u64")
    ),
    *(f"{name}.{t} {t} {t} u32" for name, t in (("shl", "b16"), ("shl", "b64"), ("shr", "s16"), ("shr", "s32"))),
    *(f"{name} u32 u32 u32 u32" for name in ("bfe.u32", "bfe.s32", "prmt.b32", "prmt.b32.b4e", "prmt.b32.ecr")),
    *(f"{name} u32 u32 u32 u32" for name in ("shf.l.clamp.b32", "shf.r.wrap.b32", "dp4a.s32.u32", "dp2a.hi.s32.s32")),
    *(f"{name} u32 u32 u32 u32" for name in ("sad.s32", "mad24.lo.s32", "cvt.pack.sat.s8.s32.b32")),
    *(f"{name} u32 u32 u32" for name in ("bmsk.clamp.b32", "szext.clamp.s32", "mul24.hi.s32", "max.relu.s16x2")),
    *(f"{name} u32 u64" for name in ("bfind.s64", "bfind.shiftamt.u64", "clz.b64", "cvt.sat.u32.s64")),
    "bfi.b32 u32 u32 u32 u32 u32",
    *(f"{name}.{r}.{t} {t} {t} {t}" for name in ("add", "mul", "div") for r in ROUNDINGS for t in ("f32", "f64")),
    *(f"{name}.{r}.{t} {t} {t}" for name in ("sqrt", "rcp") for r in ROUNDINGS for t in ("f32", "f64")),
    *(f"fma.{r}.{t} {t} {t} {t} {t}" for r in ROUNDINGS for t in ("f32", "f64")),
    *(f"fma.rn.{m}{t} {t} {t} {t} {t}" for m, t in (("", "f16"), ("relu.", "bf16"), ("sat.", "f32"), ("ftz.", "f16"))),
    *(
        f"{name}.{t} {t} {t} {t}"
        for name in ("add", "min", "max.NaN", "max.xorsign.abs")
        for t in ("f16", "bf16", "f32")
    ),
    *(f"cvt.{r}.{a}.{b} {a} {b}" for r in ROUNDINGS for a, b in (("f16", "f32"), ("bf16", "f64"), ("f32", "s64"))),
    *(f"cvt.rzi.{a}.{b} {a} {b}" for a in ("s16", "s32", "u32", "s64", "u64") for b in ("f16", "f32", "f64")),
    *(f"cvt.{name}.tf32.f32 f32 f32" for name in ("rna", "rn", "rz")),
    *(f"cvt.rn.satfinite.{t}x2.f32 u16 f32 f32" for t in ("e4m3", "e5m2")),
    *(f"{name}.f32 pred f32" for name in ("testp.normal", "testp.subnormal")),
    *(f"setp.{name}.{t} pred {t} {t}" for name in ("ne", "equ", "ltu", "num") for t in ("f32", "bf16")),
    "copysign.f32 f32 f32 f32",
]


def sample(rng, dtype):
    """Edge values against one another, then values of like size, then any bits."""
    dtype = np.dtype(dtype)
    values = rng.integers(0, 256, 512 * dtype.itemsize, "u1").view(dtype)
    if dtype.kind in "iu":
        edges = np.array([0, 1, -1, 16, 31, 32, 64, np.iinfo(f"i{dtype.itemsize}").min]).astype(dtype)
        values[256:384] = rng.integers(0, 40, 128)
    else:
        info = ml_dtypes.finfo(dtype)
        edges = np.array([0.0, -0.0, 1, -np.inf, np.inf, np.nan, info.max, info.smallest_subnormal]).astype(dtype)
        values[256:384] = rng.standard_normal(128) * 100
    values[:256] = rng.choice(edges, 256)
    return values


@pytest.mark.parametrize("case", CASES, ids=[case.split()[0] for case in CASES])
def test_same_bits(case):
    try:
        if device("cuda").target != "sm_90":
            pytest.skip("needs Hopper")
    except LaunchError:
        pytest.skip("needs a CUDA GPU")
    opcode, result, *kinds = case.split()
    rng = np.random.default_rng(0)
    operands = [sample(rng, DTYPES[kind]) for kind in kinds]
    text = f"{opcode} " + ", ".join(f"${index}" for index in range(len(kinds) + 1))
    emulated, real = (elementwise(text, DTYPES[result], *operands, on=on) for on in (None, "cuda"))
    bits = f"u{real.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero((emulated.view(bits) != real.view(bits)) & ((emulated == emulated) | (real == real)))
    rows = [([each[i] for each in operands], emulated[i], real[i]) for i in wrong[:4]]
    assert not rows, f"{len(wrong)} differ; operands, emulator, GPU: {rows}"
