"""Saves what `tl.rand` and its relatives give on the emulator: from Triton, or under `gluon run` from us."""

import sys

import numpy as np
import pytest
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def draw(offsets, integers, floats, seed):
    i = gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    offset = gl.load(offsets + i)
    words, uniform, normal = tl.randint4x(seed, offset), tl.rand4x(seed, offset, 7), tl.randn4x(seed, offset)
    for k in gl.static_range(4):
        gl.store(integers + 512 * k + i, words[k])
        gl.store(floats + 512 * k + i, uniform[k])
        gl.store(floats + 512 * (4 + k) + i, normal[k])


def main(file):
    put = get = np.copy
    if gluon.__name__ != "gluon":
        from support.triton_emulated import Device

        device = Device("sm_90", pytest.MonkeyPatch())
        put, get = device.put, device.get
    results = []
    for seed, dtype in [(-5, "int32"), (3 << 40, "int64")]:
        offsets = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 512, dtype)
        arrays = put(offsets), put(np.zeros((4, 512), "int64")), put(np.zeros((8, 512), "float32"))
        draw[(1,)](*arrays, seed)
        results.append(np.concatenate([get(arrays[1]), get(arrays[2])]))
    np.save(file, results)


if __name__ == "__main__":
    main(sys.argv[1])
