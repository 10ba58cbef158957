"""An access that is known to straddle its vectors is not tested for them at run time."""

import numpy as np
import pytest

import gluon
import gluon.language as gl


@gluon.jit
def shifted(x, out, n, SHIFT: gl.constexpr):
    at = gl.program_id(0) * 512 + gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    gl.store(out + at, gl.load(x + 8 + at + SHIFT, at + SHIFT < n, 0))


@pytest.mark.target("sm_80")
@pytest.mark.parametrize("shift", [-4, -1, 0, 1, 2])
def test_only_a_whole_shift_is_tried(shift):
    x, out = np.arange(1040, dtype="float32"), np.zeros(1024, "float32")
    compiled = shifted[(2,)](x, out, 1001, shift)
    at = np.arange(1024) + shift
    np.testing.assert_array_equal(out, np.where(at < 1001, at + 8, 0))
    assert ("hoped_bits" in compiled.report()["accesses"][0]) == (shift % 4 == 0)
