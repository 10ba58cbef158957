"""The native launcher sends the bytes that Python sends, and leaves all that is unusual to Python."""

import dataclasses
import gc
import math
import os
import random
import sys
import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import gluon
import gluon.language as gl
import gluon_runtime
from gluon.kernels import matmul, replays
from gluon_runtime import LaunchError, TensorDescriptor, native
from gluon_runtime.native import shortcuts
from gluon_runtime.program import Param, TileSpec
from gluon_runtime.tma import TiledDescriptor
from support.launch_kernels import fresh, put

pytestmark = pytest.mark.parametrize("launcher", ["native"], indirect=True)


@contextmanager
def python_paths():
    """Gives the list of Python's launch paths that were entered inside."""
    entered = []
    sys.setprofile(lambda frame, *_: frame.f_code.co_name in ("launch", "_in_python") and entered.append(frame.f_code))
    try:
        yield entered
    finally:
        sys.setprofile(None)


def outcome(driver, launch, *args, **kwargs):
    driver.launches.clear()
    try:
        launch(*args, **kwargs)
    except LaunchError:
        assert not driver.launches
        return "refused"
    return [*driver.launches]


def assert_paths_agree(driver, kernel, calls):
    """The general path is the judge, and the native launcher must have made many of the launches."""
    made = 0
    for grid, args, kwargs in calls:
        want = outcome(driver, kernel._check_and_run, grid, args, kwargs)  # which teaches the launcher too
        with python_paths() as entered:
            got = outcome(driver, kernel[grid], *args, **kwargs)
        assert got == want, (grid, args, kwargs)
        made += not entered
    assert made > len(calls) / 3


def mostly(chance, usual, unusual):
    return chance.choice(usual if chance.random() < 0.93 else unusual)


def shifted(array, offset):
    view = array.reshape(array.shape)
    view.address += offset
    return view


def test_numbers_arrays_grids_and_streams(driver, cuda, make):
    aligned = Param("x", "pointer", "fp32", divisibility=16), Param("n", "scalar", "i32", divisibility=16)
    kernel = make("i1", "i8", "u16", "i64", "u64", "fp32", "fp64", "*fp16", *aligned, num_ctas=2, cluster_size=4)
    x, half, stream, chance = cuda.empty(64, "fp32"), cuda.empty(8, "fp16"), cuda.stream(), random.Random(0)
    floats = [0.1, -0.0, 1e39, -1e39, 3.4028235e38, 3.4028236e38, 1e-46, math.inf, math.nan]
    choices = [
        ([True, False], [1, 2, None]),
        ([-128, -1, 1, 127], [-129, 256, 0.5]),
        ([0, 65535], [-1, 65536, np.int64(3)]),
        ([-(2**63), -1, 2**63 - 1, 2**31], [2**64, "1"]),
        ([0, 2**63 - 1], [2**63, 2**64 - 1, -1]),
        (floats, [3, True, np.float32(0.1)]),
        (floats, [3]),
        ([half, shifted(half, 2)], [None, x, 0]),
        ([x, shifted(x, 16)], [shifted(x, 4), gluon.device("cuda:1").empty(4, "fp32")]),
        ([0, -16, 2**31 - 16], [1, 8, 2**32]),
    ]
    grids = [(4,), (8, 2), [4, 65535, 2], lambda args: (4, 1 + bool(args["a"]))]
    odd_grids = [
        (),
        (0,),
        (2,),
        (4, 65536),
        (2**30,),
        (2**64,),
        (-4,),
        (4.0,),
        (4, 1, 1, 1),
        4,
        "4",
        (np.int64(4), True),
        len,
    ]
    calls = [
        (
            mostly(chance, grids, odd_grids),
            (*(mostly(chance, *pair) for pair in choices),),
            mostly(chance, [{}, {"stream": stream}, {"stream": None}, {"stream": 48}], [{"stream": -1}, {"z": 1}]),
        )
        for _ in range(300)
    ]
    assert_paths_agree(driver, kernel, calls)


def test_descriptors(driver, cuda, make):
    kernel = make("i8", Param("d", "descriptor", "fp32", TileSpec((1, 8, 32), (1, 8, 32), 128)), launch_pdl=True)
    base, chance, calls = cuda.empty(64, "fp32"), random.Random(1), []
    for _ in range(200):
        descriptor = chance.choice([TensorDescriptor, TiledDescriptor])(base, [1, 1, 1], [4, 4, 1], [1, 8, 32])
        descriptor.base = mostly(chance, [base, shifted(base, 16)], [shifted(base, 4), cuda.empty(4, "fp16")])
        descriptor.shape = [mostly(chance, [1, 2, 128, 255, 256, 2**31 - 1], [0, -1, 2**31]) for _ in range(3)]
        descriptor.strides = [mostly(chance, [0, 4, 128, 2**38 - 4], [2, -4, 2**38]) for _ in range(2)]
        descriptor.strides += mostly(chance, [[1]], [[2], [], [1, 1]])
        descriptor.block_shape = mostly(chance, [[1, 8, 32], (1, 8, 32)], [[1, 8, 16]])
        descriptor.padding = mostly(chance, ["zero", "nan"], ["one"])
        descriptor.round_f32_to_tf32 = chance.random() < 0.5
        calls.append(((1,), (1, descriptor), {}))
    assert_paths_agree(driver, kernel, calls)


@gluon.jit
def configured(out, nested, A: gl.constexpr, B: gl.constexpr = (1, "b"), last=0.5):
    gl.store(out, nested[1][0] + last)


@dataclasses.dataclass
class Config:
    size: int


def test_constants_are_told_apart_and_noticed_when_they_change(driver, cuda):
    kernel, x, config = fresh(configured), cuda.empty(1, "fp32"), Config(1)
    layout = lambda warps: gl.BlockedLayout([1], [32], [warps], [0])  # noqa: E731
    makers = [lambda value=value: value for value in (1, 1.0, True, None, gl.float16, ((1,), 2), ((1, 2),), config)]
    makers += [lambda: layout(4), lambda: layout(2), lambda: "".join("ab"), lambda: [gl.constexpr(3)]]
    first = [kernel[(1,)](x, (None, (5,)), make()) for make in makers]
    assert len({*first}) == len(makers)
    driver.sizes["configured"] = [8, 4, 4]
    with python_paths() as entered:
        assert [kernel[(1,)](x, (None, (7,)), make()) for make in makers] == first and not entered
    assert driver.launches[-1].params[1:] == [np.int32(7).tobytes(), np.float32(0.5).tobytes()]
    config.size = 2
    assert kernel[(1,)](x, (None, (5,)), config) not in first


def test_it_is_loaded_only_once_a_kernel_is_launched_again(driver, cuda, make, monkeypatch):
    loads, load, x = [], shortcuts.load, cuda.empty((16, 16), "fp16")
    monkeypatch.setattr(shortcuts, "load", lambda: loads.append(1) or load())
    monkeypatch.setattr(native, "_launched_once", set())
    kernel = make("*fp16")
    kernel[(1,)](x), make("*fp16")[(1,)](x), matmul(x, x)
    assert not loads
    kernel[(1,)](x), matmul(x, x)
    with python_paths() as entered:
        kernel[(1,)](x), matmul(x, x)
    assert not entered and len(driver.launches) == 7


def test_python_takes_over_where_it_cannot_be_loaded(driver, cuda, make, monkeypatch):
    monkeypatch.setattr(shortcuts, "load", lambda: None)
    kernel, x = make("*fp16"), cuda.empty(4, "fp16")
    kernel[(1,)](x)
    kernel._dispatcher._namespace["general"] = None  # the next must not come here
    kernel[(1,)](x)
    assert driver.launches[0] == driver.launches[1]


def test_calls_that_are_all_new_are_recorded_when_they_come_again(driver, cuda):
    kernel, x, in_full = fresh(put), cuda.empty(4, "i32"), []
    replayed = replays.Replayed(lambda value, x: in_full.append(value) or replays.launch(kernel, (1,), x, value) and x)
    for value in [*range(20, 140, 10)] * 3:
        assert replayed(value, x) is x
    assert in_full == [*range(20, 140, 10), *range(110, 140, 10)] and len(driver.launches) == 36


def test_a_launch_that_was_held_becomes_native_too(driver, cuda, make):
    kernel, x, seen = make("*fp32"), cuda.empty(4, "fp32"), []
    launch = kernel[lambda args: seen.append(args) or (1,)]
    for _ in range(3):
        assert launch(a=x) is kernel
    assert seen == [{"a": x}] * 3 and len(driver.launches) == 3 and not kernel._dispatcher._blocks


def test_arguments_that_are_too_many_or_too_deep_go_to_python(driver, cuda):
    kernel, x, endless = fresh(configured), cuda.empty(1, "fp32"), []
    endless.append(endless)
    kernel[(1,)](x, (0, (5,)), 0)
    for nested, constant in ((0, (5,) * 300), 0), ((0, (5,)), (0,) * 600):
        assert kernel[(1,)](x, nested, constant) is kernel[(1,)](x, nested, constant)
    with pytest.raises(RecursionError):
        kernel[(1,)](x, (0, (5,)), endless)
    assert len(driver.launches) == 5


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_exceptions_of_a_grid_function_reach_the_caller(driver, cuda, make, error):
    def grid(args):
        calls.append(args)
        raise error("mine")

    kernel, x, calls = make("*fp32"), cuda.empty(4, "fp32"), []
    kernel[(1,)](x)
    with pytest.raises(error, match="mine"):
        kernel[grid](x)
    assert len(driver.launches) == len(calls) == 1


def test_a_grid_function_that_launches_without_end_does_not_overflow_the_stack(cuda, make):
    def grid(args):
        return kernel[grid](x)

    kernel, x = make("*fp32"), cuda.empty(4, "fp32")
    kernel[(1,)](x)
    with pytest.raises(RecursionError):
        grid({})


def test_a_thread_without_a_context_and_a_forked_child_launch(driver, cuda, make):
    kernel, x = make("*fp32"), cuda.empty(4, "fp32")
    kernel[(1,)](x)
    thread = threading.Thread(target=kernel[(2,)], args=[x])
    thread.start()
    thread.join()
    if not (child := os.fork()):
        kernel[(3,)](x)
        os._exit(driver.launches[-1].grid[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert [launch.grid[0] for launch in driver.launches] == [1, 2] and not kernel._dispatcher._blocks


def test_no_reference_is_kept_or_lost(driver, cuda, make):
    kernel = make("*fp32", "i64", Param("d", "descriptor", "fp32", TileSpec((32,), (32,))))
    x, number, stream, extents = cuda.empty(64, "fp32"), 1 << 40, cuda.stream(), [2]
    descriptor = TensorDescriptor.from_tensor(x, [32])
    a = cuda.empty((16, 16), "fp16")
    watched = kernel, x, number, stream, extents, descriptor, descriptor.shape, descriptor.block_shape, a, a.shape

    def work():
        for grid in extents, lambda args: extents, (0,):
            kernel[grid](x, number, d=descriptor, stream=stream)
        with pytest.raises(LaunchError):
            kernel[extents](x, 0.5, d=descriptor, stream=stream)
        return weakref.ref(matmul(a, a))

    def counts():
        driver.launches.clear(), driver.calls.clear(), driver.maps.clear(), gc.collect()
        return [*map(sys.getrefcount, watched)], sys.getallocatedblocks()

    for _ in range(200):  # Python's own caches fill meanwhile
        work()
    references, blocks = counts()
    assert not any(work()() for _ in range(200))
    assert counts()[0] == references and counts()[1] - blocks < 150


def test_a_kernel_is_freed_with_its_recipes(cuda, make):
    kernel = make("*fp32")
    kernel[(1,)](cuda.empty(4, "fp32"))
    kernel = weakref.ref(kernel)
    gc.collect()
    assert kernel() is None


def test_a_replay_of_several_results_and_launches(driver, cuda):
    kernel = fresh(put)
    driver.sizes["put"] = [8, 4]

    def function(value, x, nothing):
        results = [replays.allocated(gluon_runtime.empty_like(x, size)) for size in (2, 3)]
        for array in x, *results:
            replays.launch(kernel, (1,), array, value)
        return results[1], nothing, x, results[0]

    replayed, x = replays.Replayed(function), cuda.empty(4, "i32")
    replayed(5, cuda.empty(4, "i32"), None)
    with python_paths() as entered:
        three, nothing, same, two = replayed(5, x, None)
    assert not entered and (three.shape, nothing, same, two.shape) == ((3,), None, x, (2,))
    sent = [[np.uint64(each.address).tobytes(), np.int32(5).tobytes()] for each in (x, two, three)]
    assert [launch.params for launch in driver.launches[3:]] == sent
    driver.failures["cuLaunchKernelEx"] = 700
    with pytest.raises(LaunchError, match="launching put failed.*has faulted"):
        replayed(5, x, None)
    assert len(driver.called("cuLaunchKernelEx")) == 7
