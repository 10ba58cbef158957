"""A repeated call of the library hands the driver what a first call would."""

import struct
import weakref

import pytest

import gluon
import gluon.language as gl
from gluon.kernels import grouped_matmul, matmul, replays
from gluon.kernels.gemm import routes
from gluon_runtime.dispatch import forget_all


@pytest.fixture
def routed(monkeypatch):
    """The problems that took the long way."""
    found, run = [], routes.run
    monkeypatch.setattr(routes, "run", lambda problem: found.append(problem.sizes) or run(problem))
    forget_all()
    return found


def test_a_replay_takes_the_new_addresses(driver, cuda, routed):
    driver.sizes["matmul_kernel"] = [128, 4, 4, 8, 8] * 3 + [4] * 3
    calls = [(cuda.empty((3, 512), "fp16"), cuda.empty((512, 256), "fp16")) for _ in range(2)]
    results = [matmul(*call) for call in calls]
    assert len(routed) == 1 and results[1].shape == (3, 256)
    first, second = driver.launches
    assert (first.grid, first.attributes, first.params[15:]) == (second.grid, second.attributes, second.params[15:])
    for at, array in zip((0, 5, 10), (calls[1][1], calls[1][0], results[1])):
        assert driver.map_of(second.params[at]) == driver.map_of(first.params[at]) | {"address": array.address}


@pytest.mark.parametrize("instrument", [gluon.profile, lambda: gluon.settings.using(sanitize=True)])
def test_an_instrumented_replay_takes_the_new_arrays_and_keeps_none(driver, cuda, routed, instrument):
    driver.sizes["matmul_kernel"] = [128, 4, 4, 8, 8] * 2
    b = cuda.empty((16, 16), "fp16")
    matmul(cuda.empty((16, 16), "fp16"), b)
    with instrument() as profile:
        for _ in range(3):
            driver.calls.clear()
            matmul(a := cuda.empty((16, 16), "fp16"), b)
            assert driver.map_of(driver.launches[-1].params[5])["address"] == a.address
            assert any("IsCapturing" in call[0] for call in driver.calls)
            gone, a = weakref.ref(a), None
            assert gone() is None
    assert len(routed) == 2 and (not isinstance(profile, gluon.Profile) or len(profile.launches) == 3)
    driver.calls.clear()
    matmul(cuda.empty((16, 16), "fp16"), b)
    assert not any("IsCapturing" in call[0] for call in driver.calls)


def test_what_changes_the_launch_is_not_replayed(cuda, routed):
    a, b = cuda.empty((3, 512), "fp16"), cuda.empty((512, 256), "fp16")
    matmul(a, b)
    matmul(cuda.empty((13, 512), "fp16"), b)
    with gluon.settings.using(strict_constexprs=True):
        matmul(a, b)
    with pytest.raises(TypeError):
        matmul(a, cuda.empty((512, 256), "bf16"))
    with pytest.raises(gluon.LaunchError, match="different devices"):
        matmul(a, gluon.device("cuda:1").empty((512, 256), "fp16"))
    assert len(routed) == 4


def test_each_replay_has_a_workspace_of_its_own(driver, cuda, routed, monkeypatch):
    driver.sizes["list_rows"] = [8, 4, 8, 8]
    kept, allocate = [], cuda.empty
    monkeypatch.setattr(cuda, "empty", lambda *args: kept.append(allocate(*args)) or kept[-1])
    a, b, ends = allocate((64, 64), "fp16"), allocate((2, 64, 64), "fp16"), allocate(2, "i32")
    for _ in range(2):
        grouped_matmul(a, b, ends)
    assert len(routed) == 1 and [launch.name for launch in driver.launches] == ["list_rows", "matmul_kernel"] * 2
    assert struct.unpack("QiQQ", struct.pack("8s8s8s8s", *driver.launches[2].params)) == (
        *(ends.address, 2, kept[3].address, kept[2].address),
    )


def test_a_call_on_one_array_twice_is_not_taken_for_others(driver, cuda, routed):
    driver.sizes["matmul_kernel"] = [128, 4, 4, 8, 8] * 2
    a, b = (cuda.empty((16, 16), "fp16") for _ in range(2))
    for pair in (a, a), (a, b), (b, b), (b, a):
        matmul(*pair)
        assert [driver.map_of(driver.launches[-1].params[at])["address"] for at in (5, 0)] == [x.address for x in pair]
    assert len(routed) == 2 and replays.current_tape.get() is None


FACTOR = gl.constexpr(2.0)


@gluon.jit
def scaled(acc, rows, columns, shift):
    return acc * FACTOR + shift


def test_an_epilogue_is_replayed_until_it_changes(driver, cuda, routed, monkeypatch):
    a, b, c = (cuda.empty((16, 16), "fp16") for _ in range(3))
    for shift in 0.0, 0.0, -0.0:
        assert matmul(a, b, epilogue=scaled, epilogue_args=(shift,), out=c) is c
    assert len(routed) == 2
    monkeypatch.setitem(globals(), "FACTOR", gl.constexpr(3.0))
    matmul(a, b, epilogue=scaled, epilogue_args=(0.0,), out=c)
    assert len(routed) == 3 and len(driver.launches) == 4
    with pytest.raises(ValueError, match="overlap"):
        matmul(a, b, epilogue=scaled, epilogue_args=(0.0,), out=a)
