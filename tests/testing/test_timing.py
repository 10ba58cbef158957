"""`do_bench`, against a clock that the timed function advances."""

from types import SimpleNamespace

import pytest

import gluon
from gluon.testing import do_bench, timing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, calls=0, flushes=0)

    def work():
        clock.calls += 1
        clock.now += 1.0 if clock.calls == 1 else 2**-9  # the first call compiles

    clock.work = work
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_on_the_emulator(clock):
    tensor = SimpleNamespace(grad=1)
    with gluon.device("emu:sm_90"):
        assert do_bench(clock.work, rep=20, grad_to_none=[tensor], return_mode="all") == [1000 / 512] * 10
        assert do_bench(clock.work, quantiles=[0.5, 1]) == [1000 / 512] * 2
    assert tensor.grad is None


def test_on_a_gpu_the_cache_is_flushed_outside_the_timing(clock, monkeypatch):
    class Event:
        def record(self):
            self.at = clock.now

        def elapsed_time(self, end):
            return (end.at - self.at) * 1e3

    def flush(stream):
        clock.flushes += 1
        clock.now += 2**-8

    cache = SimpleNamespace(zero_=flush)
    gpu = SimpleNamespace(kind="cuda", event=Event, empty=lambda *_: cache, current_stream=int, synchronize=int)
    monkeypatch.setattr(gluon, "device_of", lambda: gpu)
    assert do_bench(clock.work, return_mode="max") == 1000 / 512 and clock.flushes == clock.calls


def test_bad_arguments():
    with pytest.raises(ValueError, match="return_mode"):
        do_bench(int, return_mode="best")
    with pytest.raises(ValueError, match="quantiles"):
        do_bench(int, quantiles=[50])
