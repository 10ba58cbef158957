"""Kernels against the same source run as plain Python."""

import collections
import random as randomness

import numpy as np
import pytest

import gluon
import gluon.language as gl
from support.sources import load_source
from support.tiles import check, random


@gluon.jit
def each_program(FN: gl.constexpr, values, out):
    k = gl.program_id(0)
    gl.store(out + k, FN(gl.load(values + k)))


def check_like_python(fn, values=range(-3, 9)):
    out = np.zeros(len(values), "int64")
    each_program[(len(values),)](fn, np.int32(values), out)
    assert out.tolist() == [fn.fn(value) for value in values]


@gluon.jit
def ranges(n):
    total = 0
    for i in range(n):
        total = total * 3 + i & 0xFFFF
    for i in range(n, -2, -3):
        total = total * 3 + i & 0xFFFF
    for i in range(2, n * 4, n * 2 - 1):
        total = total * 3 + i & 0xFFFF
    return total


@gluon.jit
def branches(n):
    a, b = 1, n
    if n < 0:
        a, b = b, a
    elif n < 3:
        c = 5
        a += c
    elif n == 4 or n == 6 and not b > 7:
        b = 9 if n > 5 else a
    return a * 100 + b


@gluon.jit
def early_returns(n):
    if n == 0:
        return 100
    x = n * 2
    if n > 2:
        if n > 6:
            return x
        y = 7
        if n == 4:
            return y
        x += y
    elif n < -1:
        x = 1
    else:
        return -5
    if x < 14:
        x += 1000
    else:
        return 3
    return x


@gluon.jit
def return_from_unrolled_loop(n):
    for k in (1, 3, 5):
        if n < k:
            return k
        n -= 1
    return n * 10


@gluon.jit
def swapping_while(n):
    a, b = 0, 1
    while n > 0:
        j = 0
        while j < n:
            a, b = b, a + b & 0xFFF
            j += 2
        n -= 1
    return a


@pytest.mark.parametrize("fn", [ranges, branches, early_returns, return_from_unrolled_loop, swapping_while])
def test_control_flow_means_what_it_does_in_python(fn):
    check_like_python(fn)


def random_body(rng, depth, in_loop):
    def value():
        return f"{rng.choice('abn')} {rng.choice('+-^*')} {rng.choice('abn135')} & 255"

    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["assign", "swap", *["if", "if", "for", "while", "unrolled"] * (depth > 0)])
        if kind == "assign":
            yield f"{rng.choice('ab')} = {value()}"
        elif kind == "swap":
            yield f"a, b = b, {value()}"
        elif kind == "if":
            for head in [f"if ({value()}) & {rng.choice('124')} == 0:", "else:"][: rng.randint(1, 2)]:
                yield head
                yield from ("    " + line for line in random_body(rng, depth - 1, in_loop))
                if not in_loop and rng.random() < 0.4:
                    yield f"    return {value()}"
        else:
            counter = f"k{depth}"
            bounds = rng.choice(["a & 3", "b & 7, 2, -2", "n, 3"])
            if kind == "while":
                yield from (f"{counter} = b & 3", f"while {counter} > 0:", f"    {counter} -= 1")
            else:
                counter = f"j{depth}"
                yield f"for {counter} in {f'range({bounds})' if kind == 'for' else '(1, 2)'}:"
            yield f"    a = a + {counter} & 255"
            yield from ("    " + line for line in random_body(rng, depth - 1, in_loop or kind != "unrolled"))


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 60))])
def test_random_programs(tmp_path, seed):
    body = ["a, b = n + 3, 7", *random_body(randomness.Random(seed), 3, False), "return a * 256 + b"]
    check_like_python(load_source(tmp_path, "import gluon\n@gluon.jit\ndef f(n):\n    " + "\n    ".join(body)).f)


@gluon.jit
def wide_and_unsigned_bounds(n, u):
    total = n * 0
    for i in range(n, n + 3):
        total += i
    for j in range(u - 3, u + 2):
        total += j
    return (total,)


def test_loop_counters_beyond_int32():
    check(wide_and_unsigned_bounds, [np.int64(2**40), np.uint32(2**31)], [np.int64(3 * 2**40 + 3 + 5 * 2**31 - 5)])


Pair = collections.namedtuple("Pair", "low high")


@gluon.aggregate
class Stats:
    bounds: Pair
    count: gl.tensor
    step: gl.constexpr

    @gluon.jit
    def __init__(self, x, step: gl.constexpr = 1):
        self.bounds = Pair(x, x)
        self.count = 0
        self.step = step

    @property
    def width(self):
        return self.bounds.high - self.bounds.low


@gluon.aggregate
class Vector:
    x: gl.tensor
    scale: gl.constexpr = 2

    @gluon.jit
    def __add__(self, other):
        return Vector(self.x + other.x * self.scale, scale=self.scale)


@gluon.aggregate
class Tagged(Vector):
    tag: gl.constexpr = "plain"


@gluon.jit
def widen(pair, *values, by=0):
    for value in values:
        pair = Pair(low=min(pair.low, value - by), high=max(pair.high, value + by))
    return pair


@gluon.jit
def structures(x, n):
    stats, vector, parts = Stats(x, 3), Vector(x), [x, x]
    pair = stats.bounds
    for k in range(n):
        pair = widen(pair, x * k, -x, by=stats.step)
        if k != 1:
            vector += Tagged(x + k)
            parts[1] += k
    first, *rest = parts
    return pair.high - pair.low + stats.width, vector.x, first, rest[0]


def test_tuples_and_aggregates_pass_through_loops_and_branches():
    x = random("int8").astype("int32")
    candidates = np.stack([0 * x, x, 2 * x, -x])
    check(structures, [x, np.int32(3)], [np.ptp(candidates, 0) + 6, 5 * x + 4, x, x + 2])


@gluon.jit(noinline=True)
def kept_apart(x, n, SCALE: gl.constexpr):
    if n < 0:
        return x, n
    return x * SCALE + gl.sum(x), n + 1


@gluon.jit(noinline=True)
def scaled(n, SCALE: gl.constexpr):
    return n * SCALE


@gluon.jit
def calls(x, n):
    y, m = kept_apart(x, n, 2)
    return *kept_apart(y, m, 2), kept_apart(y, -m, 3)[0], scaled(n, 2) + scaled(m, 2) + scaled(m, 3)


def test_noinline_functions_are_built_once_for_each_signature():
    x = random("int32")
    y = x * 2 + x.sum(dtype="int32")
    compiled = check(calls, [x, np.int32(4)], [y * 2 + y.sum(dtype="int32"), np.int32(6), y, np.int32(33)])
    assert compiled.asm["ttgir"].count("tt.func private") == 2  # those on tensors are inlined after all


@gluon.jit
def counts_down(out, n, BLOCK: gl.constexpr):
    total = n.to(gl.float32) / 2 + BLOCK.value
    while n > 0:
        n -= 1
        total += 1
    gl.store(out, total)


@pytest.mark.parametrize("n", [1, 3])
def test_an_argument_that_is_specialized_to_one_still_acts_as_a_scalar(n):
    out = np.zeros(1, "float32")
    counts_down[(1,)](out, n, 8)
    assert out[0] == n * 1.5 + 8


@gluon.jit
def power(x, N: gl.constexpr):
    if N == 0:
        return gl.full_like(x, 1)
    return x * power(x, N - 1)


@gluon.jit
def constants(x):
    FLOORED: gl.constexpr = -7 // 2
    truncated = -7
    mode, layout = "cube", x.type.layout
    for k in gl.static_range(3, 0, -1):
        HALF: gl.constexpr = 64 << k >> 1
        gl.static_assert(32 * 2**k == HALF and 0 < k <= 3 and mode in ("cube", "square"))
    gl.static_assert(x.shape == [256] == (256,) and [2] + x.shape == (2, 256) and x.numel == gl.cdiv(511, 2))
    gl.static_assert(isinstance(x, gl.tensor) and isinstance(FLOORED, gl.constexpr) and layout.order == (0,))
    return power(x, 3 if mode == "cube" else 2), gl.to_tensor(FLOORED), truncated // 2


def test_compile_time_values():
    x = random("int32")
    check(constants, [x], [x * x * x, np.int32(-4), np.int32(-3)])
