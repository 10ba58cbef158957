"""The host's side of `sanitize` and `profile`. The stand-in plays the kernel, through the parameters that it gets."""

import ctypes
import struct

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.compiler.function import JITFunction
from gluon_runtime.probes import formats


@gluon.jit
def mark(out):
    with gl.scope("mark"):
        gl.store(out, 1)


@pytest.fixture(autouse=True)
def on_the_gpu(driver, gpu, monkeypatch):
    driver.sizes.pop("mark", None)
    monkeypatch.delenv("GLUON_DEVICE", raising=False)
    with gpu:
        yield


def play(driver, compiled, kernel):
    """`kernel` gets the parameters by name."""
    names = ["out", *compiled.program.probes.params]
    driver.sizes["mark"] = [8] * len(names)
    driver.on_launch = lambda launch: kernel({n: struct.unpack("q", p)[0] for n, p in zip(names, launch.params)})


def write(address, layout, *values):
    ctypes.memmove(address, layout.pack(*values), layout.size)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_report_becomes_a_fault_and_the_next_launch_starts_clean(driver, gpu, on_host):
    out = np.zeros(16, "i4")[4:] if on_host else gpu.empty(16, "i32")
    compiled, stream, seen = mark.warmup(out, sanitize=True), gpu.stream(), []
    probe = [each.kind for each in compiled.program.probes.table].index("global")

    def kernel(given):
        seen.append((given["before 0"], given["size 0"]))
        assert not any(ctypes.string_at(given[formats.REPORT], formats.WORDS_AT))
        if len(seen) == 1:
            write(given[formats.REPORT] + formats.FAULT_AT, formats.FAULT, probe + 1, 5, 64, 2, 1, 0, 0)

    play(driver, compiled, kernel)
    with pytest.raises(gluon.KernelFault, match=r"(?s)element 16\) of `out`.*thread 5 of CTA \(2, 1, 0\).*gl.store"):
        mark[(3, 2)](out, sanitize=True, stream=stream)
    for _ in range(2):
        mark[(3, 2)](out, sanitize=True, stream=stream)
    assert seen == [(16 * on_host, 64)] * 3
    assert {launch.stream for launch in driver.launches} == {stream.ptr}
    assert {call[1] for call in driver.calls if "StreamSynchronize" in call[0]} == {stream.ptr}


def test_a_timeline_is_read_across_a_wrap_of_the_clock_and_launches_return_to_the_fast_path(driver, gpu, monkeypatch):
    out, start = gpu.empty(1, "i32"), (7 << 32) - 100
    timed = mark[(1,)](out)._with_timeline()

    def kernel(given):
        assert (given[formats.STEP], given[formats.CLUSTERS], given[formats.CAPACITY]) == (1, 1, 20)
        write(given[formats.TIMELINE], formats.HEADER, start, 5000, start + 1000, 5500, 2)
        clocks = [time & 0xFFFFFFFF for time in (start + 50, start + 250)]
        write(given[formats.TIMELINE] + formats.HEADER.size, struct.Struct("<3I"), 0, *clocks)

    play(driver, timed, kernel)
    driver.calls.clear()
    with gluon.profile(events=10) as profile:
        mark[(1,)](out)
    assert not [call for call in driver.calls if "Synchronize" in call[0] or "Free" in call[0]]
    (row,) = profile.rows()
    assert (row.name, row.events, row.time, row.share) == ("mark", 1, 200, 0.2)
    assert "times in cycles of 0.5 ns" in str(profile) and "steps" not in str(profile)
    driver.sizes["mark"], driver.on_launch = [8], None
    mark[(1,)](out)
    monkeypatch.setattr(JITFunction, "request", None)
    driver.calls.clear()
    mark[(1,)](out)
    assert [call[0] for call in driver.calls if "Mem" in call[0] or "Synchronize" in call[0]] == []


def test_a_crash_leaves_a_note_in_place_of_the_timelines_that_were_not_read(driver, gpu):
    out = gpu.empty(1, "i32")
    play(driver, mark.warmup(out)._with_timeline(), lambda given: None)
    with gluon.profile() as profile:
        mark[(1,)](out)
    driver.failures.update(dict.fromkeys(["cuCtxSynchronize", "hipDeviceSynchronize"], 700))
    assert "1 launch of mark not recorded: a kernel crashed" in str(profile) and not profile.launches


def test_nothing_waits_during_a_capture(driver, gpu, monkeypatch):
    out, seen = gpu.empty(1, "i32"), []
    play(driver, mark.warmup(out)._with_timeline(), lambda given: seen.append(given[formats.CLUSTERS]))
    monkeypatch.setattr(driver, "is_capturing", True)
    with gluon.profile() as profile:
        mark[(1,)](out)
    assert seen == [0] and "captured in a graph" in str(profile)
    with pytest.raises(gluon.LaunchError, match="cannot be captured"):
        mark[(1,)](out, sanitize=True)
    assert not [call for call in driver.calls if "Synchronize" in call[0]]
