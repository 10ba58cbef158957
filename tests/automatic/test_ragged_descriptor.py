"""One descriptor can bound each group of rows by itself, through strides whose sum wraps around the address space."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon_runtime import TensorDescriptor

FAR = gl.constexpr(1 << 30)


@gluon.jit(choose_layouts=True)
def fill_group(desc, start, rows):
    desc.store([FAR, start + rows, FAR - rows, 0], gl.full([1, 1, 8, 16], 1, gl.float32))


@pytest.mark.target("sm_90")
def test_a_store_stops_at_its_groups_end():
    x, far = np.zeros((16, 16), "float32"), FAR.value
    desc = TensorDescriptor(x, [2 * far - 1, 2 * far - 1, far, 16], [2**34 - 16, 16, 16, 1], [1, 1, 8, 16], None)
    fill_group[(1,)](desc, 3, 5)
    assert x.sum(1).tolist() == [0] * 3 + [16] * 5 + [0] * 8
