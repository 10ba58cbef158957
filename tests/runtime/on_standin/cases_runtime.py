"""What reaches the driver when hand-made programs are launched."""

import ctypes
import gc
import struct
import threading
import tracemalloc

import numpy as np
import pytest

import gluon_runtime
from gluon_runtime import LaunchError, TensorDescriptor
from gluon_runtime.program import Param, TileSpec


def address(param):
    return struct.unpack("Q", param)[0]


def floats(param, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address(param)))


def test_device_properties(gpu):
    want = {"cuda": ("cuda:0", "sm_90", 132, 32), "hip": ("hip:0", "gfx942", 304, 64)}[gpu.kind]
    assert (gpu.name, gpu.target, gpu.multiprocessors, gpu.warp_size) == want
    assert gpu.model == "Stand-in" and gluon_runtime.device_of(np.zeros(3)) is gpu
    with pytest.raises(LaunchError, match="sees 2 GPUs"):
        gluon_runtime.device(f"{gpu.kind}:2")


def test_every_scalar_type_on_the_general_and_the_fast_path(driver, gpu, make):
    kernel = make("i1", "*fp32", "i8", "i16", "fp16", "u32", "i64", "bf16", "fp32", "fp64", "u64", "fp32", shared=512)
    x = gpu.empty(4, "float32")
    for _ in range(2):
        kernel[(3, 2)](True, x, -3, 300, 1.5, 2**32 - 1, -(2**40), -2.0, 0.1, 0.1, 2**63, 1e300)
    want = [b"\1", struct.pack("Q", x.address), b"\xfd", struct.pack("h", 300), struct.pack("e", 1.5), b"\xff" * 4]
    want += [struct.pack("q", -(2**40)), b"\0\xc0", struct.pack("f", 0.1), struct.pack("d", 0.1)]
    want += [struct.pack("Q", 2**63), struct.pack("f", np.inf)]
    first, second = driver.launches
    assert first == second and first.params == want
    assert (first.grid, first.block, first.shared) == ((3, 2, 1), (4 * gpu.warp_size, 1, 1), 512)


def test_none_is_a_null_pointer_on_both_paths(driver, gpu, make):
    kernel, x = make("*fp32", "*fp32"), gpu.empty(4, "float32")
    for _ in range(3):
        kernel[(1,)](None, x)
        assert [*map(address, driver.launches[-1].params)] == [0, x.address]


def test_a_repeated_launch_is_one_call(driver, cuda, make):
    kernel, x = make("*fp32", "i32"), cuda.empty(4, "float32")
    kernel[(1,)](x, 5)
    driver.calls.clear()
    assert kernel[lambda args: (args["b"], 1, 2)](x, 7) is kernel
    assert [call[0] for call in driver.calls] == ["cuLaunchKernelEx"] and driver.launches[-1].grid == (7, 1, 2)


@pytest.mark.parametrize(
    "grid", [(), (1, 2, 3, 4), (-1,), (1.5,), 4, None, "12", (1, 2**31), (2**31,), (2**40,), ("1",)]
)
def test_bad_grids_are_refused_on_both_paths(driver, gpu, make, grid):
    kernel, x = make("*fp32"), gpu.empty(4, "float32")
    for _ in range(2):
        with pytest.raises(LaunchError, match="grid"):
            kernel[grid](x)
        kernel[[np.int64(2)]](x)
        kernel[(0,)](x)
    assert [launch.grid for launch in driver.launches] == [(2, 1, 1)] * 2


def test_gfx12_takes_no_grid_past_its_16_bit_ids(driver, gpu, make, monkeypatch):
    if gpu.kind != "hip":
        pytest.skip("is about HIP")
    x = gpu.empty(4, "float32")
    make("*fp32")[(1, 65536)](x)
    monkeypatch.setattr(gpu, "target", "gfx1200")
    kernel = make("*fp32")
    for grid in (1, 65536), (1, 65536), (1, 1, 65536):
        with pytest.raises(LaunchError, match="from 0 to 65535 on gfx1200"):
            kernel[grid](x)
        kernel[(1, 65535, 65535)](x)
    assert [launch.grid for launch in driver.launches] == [(1, 65536, 1), *[(1, 65535, 65535)] * 3]


def test_the_fast_path_refuses_what_the_general_path_does(driver, gpu, make):
    kernel, x = make("*fp32", "i8", Param("c", "scalar", "i32", divisibility=8)), gpu.empty(4, "float32")
    kernel[(1,)](x, 5, 8)
    for args, words in [
        ((x, 500, 8), "does not fit in i8"),
        ((x, 5, 12), "multiple of 8"),
        ((x, 5.0, 8), "expected a number of dtype i8"),
        ((gpu.empty(4, "int32"), 5, 8), "expected the dtype fp32"),
        ((x, 5), "missing the argument 'c'"),
        ((x, 5, 8, 1), "takes 3 arguments"),
    ]:
        with pytest.raises(LaunchError, match=words):
            kernel[(1,)](*args)
    assert len(driver.launches) == 1


def test_host_views_keep_their_aliasing_and_alignment(driver, gpu, make):
    whole, frozen = np.arange(64, dtype="float32"), np.ones(4, "float32")
    frozen.flags.writeable = False

    def kernel(launch):
        a, b, c = launch.params
        assert address(b) - address(a) == 4 * 8 and (address(a) - whole[1:].ctypes.data) % 256 == 0
        floats(b, 4)[:] += floats(a, 4) + floats(c, 4)
        floats(c, 4)[:] = 0
        whole[63] = -1  # as another thread might

    driver.on_launch = kernel
    held = len(driver.memory)
    make("*fp32", "*fp32", "*fp32")[(1,)](whole[1:5], whole[9:20], frozen)
    assert whole[9:14].tolist() == [11, 13, 15, 17, 13] and whole[63] == -1 and frozen.tolist() == [1] * 4
    assert len(driver.memory) == held


def test_device_arrays_round_trip_and_free_themselves(driver, gpu):
    gc.collect()
    held, x = len(driver.memory), np.arange(12, dtype="int16").reshape(3, 4).T
    copy = gpu.array(x)
    assert (np.asarray(copy) == x).all() and not copy.zero_().numpy().any()
    view = copy.reshape((2, 6))
    del copy
    assert view.numpy().shape == (2, 6) and len(driver.memory) == held + 1
    del view
    assert len(driver.memory) == held


def test_streams_and_events(driver, gpu, make):
    kernel, x, stream, other = make("*fp32"), gpu.empty(4, "float32"), gpu.stream(), gpu.stream()
    start, end = gpu.event(), gpu.event()
    start.record(stream)
    for choice in (stream, other, None, stream.ptr):
        kernel[(1,)](x, stream=choice)
    end.record(stream)
    other.wait_event(end)
    other.synchronize()
    assert [launch.stream for launch in driver.launches] == [stream.ptr, other.ptr, 0, stream.ptr]
    assert start.elapsed_time(end) == 0.25
    with pytest.raises(LaunchError, match="stream must be"):
        kernel[(1,)](x, stream="side")


def test_launches_follow_their_arrays(driver, gpu, make):
    second = gluon_runtime.device(f"{gpu.kind}:1")
    kernel, here, there = make("*fp32", "*fp32"), gpu.empty(4, "float32"), second.empty(4, "float32")
    for x in (here, there, here, there):
        kernel[(1,)](x, x)
    assert [launch.device for launch in driver.launches] == [0, 1, 0, 1] and driver.current == 0
    with pytest.raises(LaunchError, match="different devices"):
        kernel[(1,)](here, there)
    with second, pytest.raises(LaunchError, match=f"sent to {second.name}"):
        kernel[(1,)](here, here)


def test_threads_do_not_share_buffers(driver, gpu, make):
    kernel, x = make("*fp32", "i32"), gpu.empty(4, "float32")

    def work(number):
        for _ in range(100):
            kernel[(number,)](x, number)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2, 8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(driver.launches) == 600
    assert all(launch.params[1] == struct.pack("i", launch.grid[0]) for launch in driver.launches)


def test_launch_attributes(driver, cuda, make):
    kernel = make("*fp32", num_ctas=2, cluster_size=2, launch_pdl=True, launch_cooperative_grid=True)
    kernel[(6,)](cuda.empty(4, "float32"))
    want = {"CLUSTER_DIMENSION": (4, 1, 1), "COOPERATIVE": (1, 0, 0), "PROGRAMMATIC_STREAM_SERIALIZATION": (1, 0, 0)}
    assert driver.launches[0].attributes == want and driver.launches[0].grid == (12, 1, 1)
    with pytest.raises(LaunchError, match="multiple of the cluster"):
        kernel[(3,)](np.zeros(4, "float32"))


def test_clusters_on_amd(driver, gpu, make):
    if gpu.kind != "hip":
        pytest.skip("is about HIP")
    make("*fp32", num_ctas=4, launch_cooperative_grid=True)[(3, 2)](gpu.empty(4, "float32"))
    assert driver.launches[0].attributes == {"ClusterDimension": (4, 1, 1), "Cooperative": (1, 0, 0)}
    assert driver.launches[0].grid == (12, 2, 1)


def test_launches_take_turns_in_their_streams_scratch(driver, gpu, make, monkeypatch):
    x, other = gpu.empty(4, "float32"), gpu.stream()
    monkeypatch.setattr(gpu.scratch, "_arenas", {})
    kernel = make("*fp32", global_scratch=128, launch_cooperative_grid=True)
    for grid, stream in ((3,), None), ((5, 2), None), ((3,), other), ((1 << 14,), None):
        kernel[grid](x, stream=stream)
    first, second, beside, large = (address(launch.params[1]) for launch in driver.launches)
    assert first == second != beside and len(driver.memory[large]) >= 128 << 14 and first not in driver.memory
    assert "COOPERATIVE" in driver.launches[0].attributes
    held, driver.is_capturing = set(driver.memory), True
    try:
        kernel[(3,)](x)
    finally:
        driver.is_capturing = False
    assert address(driver.launches[-1].params[1]) not in held and set(driver.memory) == held


def test_overlapping_launches_get_scratch_of_their_own(driver, gpu, make):
    if gpu.kind == "hip":
        pytest.skip("HIP has no overlapping launches")
    x, stream, kernel = gpu.empty(4, "float32"), gpu.stream(), make("*fp32", global_scratch=128, launch_pdl=True)
    for _ in range(5):
        kernel[(2048,)](x, stream=stream)
    starts = [address(launch.params[1]) for launch in driver.launches]
    assert [(start - starts[0]) // (128 * 2048) for start in starts] == [0, 1, 2, 3, 0]


def test_descriptor_arguments(driver, gpu, make, launcher):
    kernel = make("i8", Param("d", "descriptor", "bf16", TileSpec((2, 32, 128), (2, 32, 64), 128)), "i16")
    base = gpu.empty((3, 40, 200), "bfloat16")
    for rows in (40, 30, 40):
        kernel[(1,)](1, TensorDescriptor(base, [3, rows, 200], [8000, 200, 1], [2, 32, 128], padding="nan"), 2)
        _, handle, *rest = driver.launches[-1].params
        assert b"".join(rest) == struct.pack("<3i3qh", 3, rows, 200, 8000, 200, 1, 2)
        if gpu.kind == "hip":
            assert address(handle) == base.address
            continue
        want = {"shape": (200, rows, 3), "strides": (400, 16000), "box": (64, 32, 2), "swizzle": "128B", "nan": True}
        assert driver.map_of(handle) == {"type": "BFLOAT16", "address": base.address, **want}
    assert len(driver.called("cuTensorMapEncodeTiled")) == (2 + (launcher == "native")) * (gpu.kind == "cuda")


def test_a_changed_descriptor_is_checked_again(driver, cuda, make):
    kernel = make(Param("d", "descriptor", "u8", TileSpec((32, 64), (32, 64), 128, fp4_padded=True)))
    descriptor = TensorDescriptor.from_tensor(cuda.empty((32, 64), "uint8"), [32, 64])
    kernel[(1,)](descriptor)
    encoded = driver.map_of(driver.launches[0].params[0])
    assert (encoded["type"], encoded["shape"], encoded["box"]) == ("16U4_ALIGN16B", (128, 32), (128, 32))
    descriptor.strides[0] = 72
    with pytest.raises(LaunchError, match="aligned"):
        kernel[(1,)](descriptor)
    descriptor.strides[0], descriptor.block_shape[0] = 64, 16
    with pytest.raises(LaunchError, match="block shape"):
        kernel[(1,)](descriptor)


def test_driver_errors_name_the_kernel(driver, gpu, make):
    kernel, x = make("*fp32"), gpu.empty(4, "float32")
    driver.failures.update(cuLaunchKernelEx=701, hipModuleLaunchKernel=701)
    with pytest.raises(LaunchError, match=f"launching {kernel.name} failed with (CUDA_ERROR|hipErrorLaunchOutOf)"):
        kernel[(1,)](x)
    with pytest.raises(LaunchError, match="bytes of shared memory"):
        make("*fp32", shared=1 << 20)[(1,)](x)
    with pytest.raises(LaunchError, match="failed"):
        gpu.empty(1 << 40, "uint8")


def test_memory_stays_flat(driver, cuda, make):
    kernel = make(Param("d", "descriptor", "fp16", TileSpec((32, 64), (32, 64), 128)), "i64")
    descriptor = TensorDescriptor.from_tensor(cuda.empty((32, 64), "float16"), [32, 64])
    kernel[(1,)](descriptor, 1 << 40)
    kernel[(1,)](descriptor, 1 + (1 << 40))

    def launch(numbers):
        for number in numbers:
            descriptor.shape[0] = number
            kernel[(number,)](descriptor, (number << 35) + number)
        return tracemalloc.get_traced_memory()[0]

    driver.connect(False)
    tracemalloc.start()
    try:
        before, after = launch(range(1, 3000)), launch(range(3000, 6000))
    finally:
        tracemalloc.stop()
        driver.connect(True)
    assert after - before < 20_000
