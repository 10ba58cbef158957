"""Real kernels on the stand-in drivers: the generated fast path must decide as the general path does."""

import random
import re
import struct

import numpy as np
import pytest

import gluon
import gluon.language as gl
import gluon_runtime
from gluon.compiler.function import JITFunction
from gluon.nvidia.hopper import TensorDescriptor, TensorDescriptorIm2Col
from gluon_runtime.elements import ITEMSIZE
from support.launch_kernels import axpy, describe, double_tiles, fresh, put

SCALE = gl.constexpr(2)


@pytest.fixture(autouse=True)
def compiler_for_the_target(gpu, monkeypatch):
    monkeypatch.delenv("GLUON_DEVICE", raising=False)
    with gpu:
        yield


@pytest.fixture
def general(monkeypatch):
    """The calls that took the general path."""
    calls, real = [], JITFunction.request
    monkeypatch.setattr(JITFunction, "request", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    return calls


def expect(driver, compiled):
    sizes = [8 if param.kind == "pointer" else ITEMSIZE[param.dtype] for param in compiled.metadata.params]
    driver.sizes[compiled.name] = sizes


def shifted(array, offset):
    view = object.__new__(type(array))
    vars(view).update(vars(array), address=array.address + offset, keeps=array)
    return view


def test_both_paths_pick_the_same_kernel_and_send_the_same_bytes(driver, gpu, general):
    kernel, choose = fresh(put), random.Random(0).choice
    whole = gpu.empty(8, "int64")
    outs = [whole, shifted(whole, 8), shifted(whole, 16), gpu.empty(8, "float32")]
    numpy_scalars = [np.int64(1), np.int64(32), np.float64(0.5), np.bool_(False)]
    calls = [
        (choose(outs), choose([0, 1, 2, 16, -16, 2**31, 2**31 + 1, 2**63, 1.0, True, *numpy_scalars]))
        for _ in range(300)
    ]
    for out, value in calls:
        want = kernel.warmup(out, value)
        expect(driver, want)
        assert (kernel[(1,)](out, value) if choose([0, 1]) else kernel[(1,)](value=value, out=out)) is want
        sent, *rest = driver.launches[-1].params
        codes = [
            {"i1": "?", "i32": "i", "i64": "q", "u64": "Q", "fp32": "f"}[p.dtype] for p in want.metadata.params[1:]
        ]
        assert sent == struct.pack("Q", out.address) and rest == [struct.pack(code, value) for code in codes]
    assert len(general) - len(calls) <= 2 * 3 * 12  # spellings of the call, kinds of array, kinds of value


def test_constexprs_options_tuples_and_defaults_are_in_the_key(driver, gpu, general):
    @gluon.jit
    def kernel(pair, K: gl.constexpr, last=7):
        gl.store(pair[0], pair[1][0] + K[0] + last)

    x = gpu.empty(1, "float32")
    calls = [(((x, (n,)), k), options) for n in (1, 5) for k in ([0.0], [-0.0]) for options in ({}, {"num_warps": 2})]
    first = [kernel[(1,)](*args, **options) for args, options in calls]
    assert len(set(first)) == len(general) == 8
    assert [kernel[(1,)](*args, **options) for args, options in calls] == first and len(general) == 8
    expect(driver, first[-1])
    kernel[lambda args: (args["last"], args["pair"][1][0])]((x, (9,)), [-0.0], num_warps=2)
    assert driver.launches[-1].grid == (7, 9, 1) and driver.launches[-1].params[1:] == [b"\x09\0\0\0", b"\x07\0\0\0"]


def test_the_fast_path_notices_globals_devices_and_settings(driver, gpu, monkeypatch):
    @gluon.jit
    def kernel(out):
        gl.store(out, SCALE)

    x, launch = gpu.empty(1, "int32"), kernel[(1,)]
    first = launch(x)
    assert launch(x) is first
    monkeypatch.setitem(globals(), "SCALE", gl.constexpr(3))
    assert launch(x) is not first
    stages = []
    with gluon.settings.using(hooks=[lambda stage, product: stages.append(stage)]):
        launch(x)
    assert stages and len(driver.launches) == 4
    with gluon.device("emu:sm_90"):
        launch(x)
    assert len(driver.launches) == 4 and x.numpy()[0] == 3


def test_descriptors_take_the_fast_path(driver, cuda, general, launcher):
    kernel, x = fresh(double_tiles), cuda.empty((64, 128), "float16")
    for _ in range(3):
        kernel[(2, 2)](describe(x), describe(x))
    assert len(general) == 1 and len(driver.called("cuTensorMapEncodeTiled")) <= (4 if launcher == "python" else 6)
    assert kernel[(1, 1)](describe(x, (64, 64)), describe(x, (64, 64))).metadata.params[0].tile.box == (64, 64)


def test_im2col_and_tf32_reach_the_driver_on_the_fast_path(driver, cuda, general):
    @gluon.jit
    def kernel(images, matrix, out):
        gl.store(out, images.shape[2] + matrix.shape[0])

    x, layout = cuda.empty((2, 5, 7, 32), "float32"), gl.NVMMASharedLayout(128, 32)
    images = TensorDescriptorIm2Col.from_tensor(x, [512, 32], layout, "zero", False, [1, 2, 3, 1], [-1, -2], [0, -3])
    matrix = TensorDescriptor(x, [70, 32], [32, 1], [8, 32], layout)
    driver.sizes["kernel"] = [128, *[4] * 4, *[8] * 4, 128, 4, 4, 8, 8, 8]
    for lower, rounds in ([-1, -2], False), ([0, 1], True):
        images.pixel_box_lower_corner, matrix.round_f32_to_tf32 = lower, rounds
        kernel[(1,)](images, matrix, x)
        first, second = (driver.map_of(param) for param in driver.launches[-1].params if len(param) == 128)
        assert (first["shape"], first["box"], first["steps"]) == ((32, 7, 5, 2), (32, 512), (1, 3, 2, 1))
        assert first["corners"] == (tuple(lower[::-1]), (-3, 0))
        assert second["type"] == ("TFLOAT32" if rounds else "FLOAT32")
    assert len(general) == 1


def test_argument_bytes_match_the_code_objects_metadata(driver, gpu):
    if gpu.kind != "hip":
        pytest.skip("is about HIP")

    @gluon.jit
    def kernel(flag, out, small: gl.int8, wide, half: gl.float16, n, exact: gl.float64):
        gl.store(out, flag + small + wide + half + n + exact)

    out = gpu.empty(1, "float64")
    args = True, out, -3, 1 << 40, 1.5, 7, 0.1
    compiled = kernel.warmup(*args)
    entries = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", compiled.asm["amdgcn"])
    declared = [(int(offset), int(size)) for offset, size, kind in entries if not kind.startswith("hidden")]
    driver.sizes[compiled.name] = [size for _, size in declared]
    want = struct.pack("?Qbqeid", True, out.address, *args[2:])
    for _ in range(2):
        kernel[(1,)](*args)
        assert driver.launches[-1].params == [want[offset : offset + size] for offset, size in declared]
    assert len(declared) == len(args) and driver.called("hipModuleLoadData")


def test_tuning_times_copies(driver, gpu):
    configs = [gluon.Config({"BLOCK": block}) for block in (256, 512)]
    kernel = gluon.autotune(configs, ["n"], rep=1, cache_results=False)(fresh(axpy))
    x, out = gpu.empty(256, "float32"), np.zeros(256, "float32")
    driver.sizes["axpy"] = [8, 8, 8]
    kernel[(1,)](x, x, out, 256, LANES=gpu.warp_size)
    *trials, last = [launch.params for launch in driver.launches]
    assert len(trials) == 8 and last[0] == struct.pack("Q", x.address)
    assert all(a == b != last[0] for a, b, _ in trials)


def test_a_descriptor_without_a_layout_is_taken_apart_on_the_fast_path(driver, cuda):
    @gluon.jit(choose_layouts=True)
    def double(desc):
        desc.store([0, 0], desc.load([0, 0]) * 2)

    arrays = [cuda.empty((rows, 64), "float32") for rows in (32, 48)]
    descriptors = [gluon_runtime.TensorDescriptor.from_tensor(x, [16, 32]) for x in arrays]
    driver.sizes["double"] = [8, 4, 4, 4, 128, 4, 4, 8, 8]
    for descriptor, x in zip(descriptors, arrays):
        double[(1,)](descriptor)
        encoded = driver.map_of(driver.launches[-1].params[4])
        assert (encoded["address"], encoded["shape"], encoded["box"]) == (x.address, x.shape[::-1], (32, 16))
        double._dispatcher._namespace["general"] = None  # the next must not come here
