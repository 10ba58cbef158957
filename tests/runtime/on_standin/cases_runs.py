"""In a loop whose lengths grow, the native launcher sends what calls in full would."""

import pytest

import gluon
import gluon.language as gl
from gluon.kernels import arrays, attention, flash_attn_with_kvcache, matmul, replays
from gluon_runtime import Kernel
from gluon_runtime.elements import ITEMSIZE
from gluon_runtime.gpu import DeviceArray

pytestmark = pytest.mark.parametrize("launcher", ["native"], indirect=True)


def sizes_of(param):
    if param.tile:
        return [128, *[4] * param.tile.rank, *[8] * param.tile.rank]
    return [8 if param.kind == "pointer" else ITEMSIZE[param.dtype]]


@pytest.fixture
def loop(driver, cuda, monkeypatch):
    """Compares `call(new, n)` for each n with the call in full, and counts the steps that Python had no part in."""
    made, loaded_on = [], Kernel._loaded_on

    def new(shape, dtype="fp16"):
        """No memory stands behind it, and its address only depends on its place in the step."""
        made.append(array := object.__new__(DeviceArray))
        vars(array).update(device=cuda, shape=(*shape,), dtype=dtype, address=len(made) << 32)
        return array

    def sent(call, n):
        made.clear(), driver.launches.clear()
        shape = call(new, n).shape
        assert all(launch.params for launch in driver.launches)
        return shape, [(x.shape, x.dtype) for x in made], [*driver.launches]

    def sized(kernel, gpu):
        executable = loaded_on(kernel, gpu)
        driver.sizes[executable.function] = [size for param in kernel.metadata.params for size in sizes_of(param)]
        return executable

    def compare(call, lengths):
        read, unread = replays._read, 0
        for n in lengths:
            with monkeypatch.context() as patch:
                patch.setattr(replays, "_read", lambda args: reads.append(1) or read(args))  # noqa: B023
                reads = []
                got = sent(call, n)
                patch.setattr(replays.Replayed, "__call__", lambda self, *args: self.function(*args))
                assert got == sent(call, n), n
            unread += not reads
        return unread

    monkeypatch.setattr(cuda, "empty", new)
    monkeypatch.setattr(Kernel, "_loaded_on", sized)
    return compare


@gluon.jit(do_not_specialize=["n"])
def fill(x, out, n, m, LAST: gl.constexpr):
    gl.store(out + n + m, gl.load(x + LAST))


def toy(decide):
    @replays.Replayed
    def function(options, x):
        n, out = x.shape[0], arrays.empty(x, (2 * x.shape[0] + 1, 3), "fp16")
        replays.launch(fill, (n, gluon.cdiv(n, 20)), x, out, min(n, 30) - options[0], *decide(n))
        return out

    return lambda new, n: function((n + 2,), new((n, 8)))


def test_steps_are_served_until_a_decision_changes(loop):
    assert loop(toy(lambda n: (32 * n, n > 50)), [*range(2, 70), 45, 3, 100, 25]) >= 60


@pytest.mark.parametrize(
    "decide",
    [lambda n: (0, n), lambda n: (int(n**0.5) + 2, 0), lambda n: (3 if isinstance(n, int) else 5, 0)],
    ids=["a constant", "a root", "a type"],
)
def test_lengths_that_cannot_be_followed(loop, decide):
    assert loop(toy(decide), range(7, 11)) == 0


def test_a_kernel_for_multiples_of_16_gets_no_others(loop, driver):
    loop(toy(lambda n: (n, 0)), [31, 32, 33])
    functions = [call[1] for call in driver.called("cuLaunchKernelEx")[::2]]
    assert functions[0] == functions[2] != functions[1]


def decoding(new, n):
    return attention(new((1, 8, 1, 64)), new((1, 2, n, 64)), new((1, 2, n, 64)))


def appending(new, n):
    q, *rest = (new((2, length, heads, 64)) for length, heads in ((1, 8), (4096, 2), (4096, 2), (1, 2), (1, 2)))
    return flash_attn_with_kvcache(q, *rest, cache_seqlens=n)


def projecting(new, n):
    return matmul(new((n, 512)), new((512, 256)))


@pytest.mark.slow
@pytest.mark.parametrize("call", [decoding, appending, projecting])
def test_the_library(loop, call):
    loop(call, range(2030, 2060))
