"""The functions of libdevice that activations use need no library on AMD."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.extra import libdevice


@gluon.jit(choose_layouts=True)
def apply(x, out, FN: gl.constexpr):
    at = gl.arange(0, 4096)
    gl.store(out + at, FN(gl.load(x + at)))


@pytest.mark.target("gfx942")
@pytest.mark.parametrize("name", ["tanh", "expm1", "log1p"])
def test_they_are_within_three_units_in_the_last_place(name, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    sizes = [0, np.inf, np.nan, 1, 1e-40, *np.geomspace(1e-12, 3e38, 1019), *np.linspace(0.01, 12, 1024)]
    x, out = np.float32([sizes, np.negative(sizes)]).ravel(), np.zeros(4096, "float32")
    apply[(1,)](x, out, getattr(libdevice, name))
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(out, want, rtol=3 * 2**-23)
    assert (np.signbit(out) == np.signbit(want))[~np.isnan(want)].all()
