"""What the property tests share. They pass NumPy arrays, so the same tests run on any device.

GLUON_DEVICE chooses the device (default emu:sm_90), and GLUON_TEST_CASES the number of cases of each test. Each test
comes in GLUON_TEST_SHARDS shards with different seeds, among which the cases are divided, for pytest-xdist.
"""

import os

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import gluon
import gluon.language as gl
from gluon.testing import distributed_layouts

DEVICE = os.environ.get("GLUON_DEVICE", "emu:sm_90")
TARGET = DEVICE.removeprefix("emu:") if DEVICE.startswith("emu:") else gluon.device(DEVICE).target
SHARDS = int(os.environ.get("GLUON_TEST_SHARDS", 1))
CASES = int(os.environ.get("GLUON_TEST_CASES", 5))
UNSIGNED = st.sampled_from(["uint32", "uint16", "uint8", "uint64"])
WARPS = st.sampled_from([4, 1, 2, 8])


def seeded(test):
    """Runs `test(draw)` on the device."""

    @pytest.mark.parametrize("shard", range(SHARDS))
    def run(shard):
        @hypothesis.seed(shard + int(os.environ.get("GLUON_TEST_SEED", 0)))
        @hypothesis.settings(
            max_examples=-(-CASES // SHARDS),
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            phases=["generate", "shrink"] if os.environ.get("GLUON_TEST_SHRINK") else ["generate"],
        )
        @hypothesis.given(st.data())
        def case(data):
            test(data.draw)

        with gluon.device(DEVICE):
            case()

    return run


def layouts(shape, warps=4):
    """Register layouts, but not those with so many copies that each thread holds most of a large tile."""
    return distributed_layouts(shape, TARGET, warps).filter(lambda layout: len(layout.registers(shape)) <= 64)


def noise(shape, dtype, seed=0):
    """Uniform over the whole range of an integer type."""
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min, info.max, shape, dtype, endpoint=True)


@gluon.constexpr_function
def _along(dim, layout):
    for other in reversed(range(layout.rank)):
        if other != dim:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def offsets(SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
    """The row-major index of each element."""
    total = gl.zeros(SHAPE, gl.int32, LAYOUT)
    for dim in gl.static_range(len(SHAPE)):
        total = total * SHAPE[dim] + _spread(gl.arange(0, SHAPE[dim], _along(dim, LAYOUT)), dim, 0, len(SHAPE))
    return total


@gluon.jit
def _spread(index, DIM: gl.constexpr, NEXT: gl.constexpr, RANK: gl.constexpr):
    if NEXT == RANK:
        return index
    else:
        return _spread(index if NEXT == DIM else gl.expand_dims(index, NEXT), DIM, NEXT + 1, RANK)


@gluon.jit
def load(ptr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.load(ptr + offsets(SHAPE, LAYOUT))


@gluon.jit
def store(ptr, tile):
    if len(tile.shape) == 0:
        gl.store(ptr, tile)
    else:
        gl.store(ptr + offsets(tile.shape, tile.type.layout), tile)
