"""The instructions that move data, and the barriers and fences between them."""

import re

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import mbarrier, tma
from gluon.nvidia.hopper import TensorDescriptor
from support.tiles import random, some

pytestmark = pytest.mark.target("sm_90")
LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


def instructions(compiled, pattern):
    return re.findall(rf"\b({pattern})[.\s;]", compiled.asm["ptx"])


@gluon.jit
def accumulate(sums, after, ORDER: gl.constexpr, GOES_ON: gl.constexpr):
    i = gl.arange(0, 256, LINE)
    gl.atomic_add(sums + i, i, sem=ORDER)
    if GOES_ON:
        gl.store(after + i, i)


@pytest.mark.parametrize(
    ("order", "goes_on", "wanted"),
    [
        ("relaxed", True, "red red"),
        ("release", True, "fence.release red red"),
        ("acquire", True, "atom atom fence.acquire"),
        ("acq_rel", True, "fence.release atom atom fence.acquire"),
        ("acq_rel", False, "fence.release red red"),
    ],
)
def test_a_tiles_atomics_share_their_fences(order, goes_on, wanted):
    sums = np.zeros(256, "int32")
    compiled = accumulate[(1,)](sums, np.zeros_like(sums), order, goes_on)
    np.testing.assert_array_equal(sums, np.arange(256))
    assert instructions(compiled, r"red|atom|fence\.\w+") == wanted.split()


@gluon.jit
def delay_line(x, out, n, AHEAD: gl.constexpr, STAGES: gl.constexpr):
    """Each trip writes one stage and reads the one that was written `AHEAD` trips before."""
    i = gl.arange(0, 128, LINE)
    ring = gl.allocate_shared_memory(gl.int32, [STAGES, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for stage in gl.static_range(STAGES):
        ring.index(stage).store(gl.zeros_like(i))
    written = AHEAD
    for step in range(n):
        ring.index(written % STAGES).store(gl.load(x + step * 128 + i))
        other: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
        gl.store(out + step * 128 + gl.arange(0, 128, other), ring.index(step % STAGES).load(other))
        written += 1


@pytest.mark.parametrize(("ahead", "stages", "barriers"), [(1, 2, 1), (2, 3, 1), (3, 3, 2), (0, 2, 2)])
def test_different_stages_of_a_ring_need_no_barrier_between_them(ahead, stages, barriers):
    x = np.arange(1, 769, dtype="int32").reshape(6, 128)
    out = np.ones_like(x)
    compiled = delay_line[(1,)](x, out, 6, ahead, stages)
    lag = ahead % stages
    np.testing.assert_array_equal(out, np.vstack([np.zeros((lag, 128)), x[: 6 - lag]]))
    assert compiled.asm["barriers"].partition("scf.for")[2].count("gpu.barrier") == barriers


@gluon.jit
def epilogue(x, out):
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8])
    rows: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    at = gl.arange(0, 128, gl.SliceLayout(1, mma))[:, None] * 128 + gl.arange(0, 128, gl.SliceLayout(0, mma))[None, :]
    gl.store(out + gl.convert_layout(at, rows), gl.convert_layout(gl.load(x + at), rows))


def test_a_conversion_keeps_the_vectors_that_its_registers_form():
    compiled = gluon.compile(epilogue, ["*fp16:16", "*fp16:16"], target="sm_90")
    assert len(instructions(compiled, "stmatrix")) >= 16


@gluon.jit
def fetch(desc):
    buffer = gl.allocate_shared_memory(desc.dtype, desc.block_shape, desc.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.expect(full, desc.block_type.nbytes)
    tma.async_copy_global_to_shared(desc, [0, 0], full, buffer)
    mbarrier.wait(full, 0)


def test_a_tma_copy_stands_behind_a_branch():
    desc = TensorDescriptor.from_tensor(np.zeros((64, 64), "float16"), [64, 64], gl.NVMMASharedLayout(128, 16))
    assert re.search(r"bra others;\s+cp\.async\.bulk\.tensor", fetch[(1,)](desc).asm["ptx"])


@gluon.jit
def copy_rows(x, out, first, n, stride, MASK: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    rows = gl.arange(0, 8, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 256, gl.SliceLayout(0, layout))[None, :]
    if MASK == "below":
        inside = (rows < 7) & (columns < n)
    elif MASK == "above":
        inside = columns + 3 >= first + 3
    elif MASK == "between":
        inside = (columns >= first) & (columns < n)
    else:
        inside = (columns - first).to(gl.uint32) < (n - first).to(gl.uint32)
    tile = gl.load(x + rows * stride + columns, inside, 1)
    gl.store(out + rows * stride + columns, tile, inside)
    gl.store(out + (8 + rows) * stride + columns, tile)


@pytest.mark.parametrize("dtype", some(["int8", "float16", "float32", "int64"], "float16"))
@pytest.mark.parametrize("mask", ["below", "above", "between", "unsigned"])
def test_vectors_that_prove_whole_only_at_run_time(dtype, mask):
    for first, n, stride, skip in (8, 200, 264, 0), (9, 14, 264, 0), (3, 201, 257, 0), (24, 40, 264, 1):
        x, out = random(dtype, 8 * stride + skip)[skip:].reshape(8, stride), np.zeros((16, stride), dtype)
        compiled = copy_rows[(1,)](x, out, first, n, stride, mask)
        rows, columns = np.ogrid[:8, :256]
        inside = {"below": (rows < 7) & (columns < n), "above": columns >= first}.get(mask)
        inside = (columns >= first) & (columns < n) if inside is None else inside
        np.testing.assert_array_equal(out[:, :256], np.vstack([np.where(inside, x[:, :256], rest) for rest in (0, 1)]))
        assert not out[:, 256:].any()
        assert ("hoped_bits" in compiled.report()["accesses"][1]) == (mask in ("below", "above"))
