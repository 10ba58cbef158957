"""Integers become the nearest floats, also where NVIDIA's lowering avoids the conversion unit."""

import ml_dtypes
import numpy as np
import pytest

import gluon
import gluon.language as gl


@gluon.jit
def convert(x, halves, bfloats, floats):
    at = gl.arange(0, 1024, gl.blocked_layout_for([1024], gl.int8))
    values = gl.load(x + at)
    for out in halves, bfloats, floats:
        gl.store(out + at, values.to(out.dtype.element_ty))


@pytest.mark.target("sm_80")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_integers_round_once(dtype):
    edges = np.array([0, 2048, 4098, 32768, 65504, 65520, 1 << 24, 1 << 31])[:, None] + np.arange(-16, 16)
    x = np.concatenate([np.arange(512), edges.ravel(), -edges.ravel()]).astype(dtype)
    outs = [np.ones(1024, each) for each in ("float16", ml_dtypes.bfloat16, "float32")]
    convert[(1,)](x, *outs)
    for out in outs:
        with np.errstate(over="ignore"):
            assert out.tobytes() == x.astype("float64").astype(out.dtype).tobytes()
