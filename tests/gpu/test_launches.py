"""Launches on a real GPU, with no array library but NumPy."""

import multiprocessing
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import gluon
import gluon.language as gl
from support.launch_kernels import axpy, describe, double_in_worker, double_tiles, indices, put


@pytest.fixture(autouse=True)
def gpu():
    try:
        device = gluon.device("cuda")
    except gluon.LaunchError:
        pytest.skip("needs a CUDA GPU")
    with device:
        yield device


def test_host_views_keep_their_aliasing_and_alignment():
    whole = np.arange(1000, dtype="float32")
    want = whole.copy()
    want[501:901] = 2 * whole[1:401] + whole[501:901]
    axpy[(4,)](whole[1:], whole[501:], whole[501:], 400, 2.0)
    assert (whole == want).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.int32])
def test_descriptors_of_host_arrays(gpu, dtype):
    if gpu.target != "sm_90":
        pytest.skip("needs Hopper")
    x = (np.arange(70 * 200).reshape(70, 200) % 97).astype(dtype)
    out = np.zeros((80, 208), dtype)
    double_tiles[(3, 4)](describe(x), describe(out[:70, :200]))
    assert (out[:70, :200] == x + x).all() and not out[70:].any() and not out[:, 200:].any()


@pytest.mark.parametrize(
    "value, dtype", [(-7, "int32"), (2**40, "int64"), (2**63, "uint64"), (0.1, "float32"), (True, "bool")]
)
def test_scalars_on_both_paths(gpu, value, dtype):
    for _ in range(2):
        out = gpu.empty(1, dtype).zero_()
        put[(1,)](out, value)
        assert out.numpy()[0] == np.array(value, dtype)


def test_own_streams_and_events(gpu):
    x = gpu.array(np.ones(1 << 20, "float32"))
    stream, start, end = gpu.stream(), gpu.event(), gpu.event()
    start.record(stream)
    for _ in range(3):
        axpy[(1 << 13,)](x, x, x, 1 << 20, stream=stream)
    end.record(stream)
    assert start.elapsed_time(end) > 0 and (x.numpy() == 8).all()


def test_threads_that_have_no_context(gpu):
    arrays = [gpu.array(np.zeros(128, "float32")) for _ in range(4)]
    one = gpu.array(np.ones(128, "float32"))

    def work(total, step):
        for _ in range(200):
            axpy[(1,)](one, total, total, 128, step)

    threads = [threading.Thread(target=work, args=(total, 1.0 + i)) for i, total in enumerate(arrays)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(total.numpy()) for total in arrays] == [{200}, {400}, {600}, {800}]


def test_a_spawned_worker_gets_a_kernel_by_pickle(monkeypatch):
    monkeypatch.setenv("GLUON_DEVICE", "cuda")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(double_in_worker, (axpy,)).get(120) == ("cuda:0", [2.0] * 128)


def test_a_saved_kernel_runs_without_the_compiler(gpu, tmp_path):
    x = np.ones(128, "float32")
    axpy.warmup(x, x, x, 128, 3.0).save(tmp_path / "axpy.gluon")
    script = f"""
import sys, numpy, gluon_runtime
x = numpy.ones(128, "float32")
with gluon_runtime.device("cuda"):
    gluon_runtime.load({str(tmp_path / "axpy.gluon")!r})[(1,)](x, x, x, 128, 3.0)
assert (x == 4).all() and "gluon" not in sys.modules and "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_autotuning_changes_the_arrays_once(gpu):
    @gluon.autotune([gluon.Config({"BLOCK": block}) for block in (128, 1024, 100)], key=["n"])
    @gluon.jit
    def increment(x, n, BLOCK: gl.constexpr):
        i = indices(BLOCK)
        gl.store(x + i, gl.load(x + i, i < n) + 1, i < n)

    x = gpu.array(np.zeros(1 << 24, "int32"))
    increment[lambda args: (gluon.cdiv(args["n"], args["BLOCK"]),)](x, 1 << 24)
    assert (x.numpy() == 1).all() and len(increment.skipped) == 1
    assert increment.best_config.kwargs == {"BLOCK": 1024}


def test_errors_leave_the_device_usable(gpu):
    x = gpu.array(np.ones(128, "float32"))
    axpy[(1,)](x, x, x, 128)
    with pytest.raises(gluon.LaunchError, match="grid"):
        axpy[(1, 70000)](x, x, x, 128)
    with pytest.raises(gluon.LaunchError, match="COOPERATIVE"):
        axpy[(1 << 20,)](x, x, x, 128, launch_cooperative_grid=True)
    axpy[(1,)](x, x, x, 128, launch_cooperative_grid=True)
    assert (x.numpy() == 4).all()
