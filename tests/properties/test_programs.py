"""Random kernels with nested control flow and shared memory. Python runs the same text on NumPy arrays.

They test the passes most of all: the emulator reports any barrier that is missing and any buffer that is reused early.
"""

import contextlib
import importlib.util
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import note
from hypothesis import strategies as st

from support.properties import TARGET, UNSIGNED, layouts, noise, seeded

SIZE = 256
TILES, SCALARS = "abc", "ijk"
PRELUDE = """
import gluon
import gluon.language as gl

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
"""
HEAD = f"""def kernel(x, out, n, A: gl.constexpr, B: gl.constexpr):
    at = gl.arange(0, {SIZE}, A)
    a, b, c = gl.load(x + at), gl.load(x + {SIZE} + at), gl.load(x + {2 * SIZE - 1} - at)
    i, j, k = n, n - 5, n * 0
    ring = gl.allocate_shared_memory(a.dtype, [3, {SIZE}], FLAT)
    for slot in gl.static_range(3):
        ring.index(slot).store(a + slot)
    p, q = ring.index(0), gl.allocate_shared_memory(a.dtype, [{SIZE}], FLAT, b)
"""
TAIL = f"""
    gl.store(out + at, a + i.to(a.dtype))
    gl.store(out + {SIZE} + at, b + j.to(a.dtype) + p.load(A))
    gl.store(out + {2 * SIZE} + at, c + k.to(a.dtype))
"""


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.names = 0

    def scalar(self):
        rng = self.rng
        x, y = rng.choice(SCALARS), rng.choice([*SCALARS, "1", "3", "16"])
        return rng.choice([f"{x} {rng.choice('+-*^&|')} {y}", f"{x} // 4", f"{x} % {rng.choice('348')}", x])

    def view(self):
        rng = self.rng
        return rng.choice(["p", "q", f"ring.index({rng.randrange(3)})", f"ring.index({rng.choice(SCALARS)} & 1)"])

    def tile(self):
        rng = self.rng
        x, y = rng.choices(TILES, k=2)
        return rng.choice(
            [
                f"{x} {rng.choice('+-^')} {y} * 3",
                f"{x} + {rng.choice(SCALARS)}.to(a.dtype)",
                f"gl.where({x} > {y}, {x} >> 1, ~{y})",
                f"{x} + gl.sum({y}, 0).to(a.dtype)",
                f"{x} ^ gl.convert_layout(gl.convert_layout({y}, B) + 1, A)",
                f"{x} + {self.view()}.load(A)",
                f"{x} - gl.convert_layout({self.view()}.load(B), A)",
                f"{x} + gl.load(x + at + ({rng.choice(SCALARS)} & 48), mask=at < {rng.choice(SCALARS)} * 16, other=1)",
            ]
        )

    def block(self, depth, count):
        return ["    " + line for _ in range(count) for line in self.statement(depth)]

    def statement(self, depth):
        rng, self.names = self.rng, self.names + 1
        name, scalar, tile = f"t{self.names}", rng.choice(SCALARS), rng.choice(TILES)
        if depth < 3 and rng.random() < 0.3:
            first, second = (self.block(depth + 1, rng.randint(1, 3)) for _ in range(2))
            return rng.choice(
                [
                    [f"if {self.scalar()} > {rng.randrange(3)}:", *first],
                    [f"if {scalar} & 1 == 0:", *first, "else:", *second],
                    [f"for {name} in range({scalar} & 3):", *first, f"    {scalar} += {name} % 2"],
                    [f"for {name} in range(2, {scalar} & 1, -1):", *first],
                    [f"{name} = {scalar} & 3", f"while {name} > 1:", *first, f"    {name} -= 1"],
                ]
            )
        if rng.random() < 0.15:
            new = f"{name} = gl.allocate_shared_memory(a.dtype, [{SIZE}], FLAT, gl.convert_layout({tile}, B))"
            return [new, *self.statement(depth), f"{tile} += {name}.load(A)"]
        return rng.choice(
            [
                [f"{scalar} = {self.scalar()}"],
                [f"{tile} = {self.tile()}"],
                [f"{tile} = {self.tile()}"],
                [f"{self.view()}.store({tile})"],
                [f"{self.view()}.store(gl.convert_layout({tile}, B))"],
                [f"p, q = {self.view()}, p"],
            ]
        )


class SplitWriter(Writer):
    """Gives statements to random agents. The buffers of the head are only read, since all agents may see them."""

    def statement(self, depth):
        rng, lines = self.rng, super().statement(depth)
        if len(lines) == 1 and (".store(" in lines[0] or lines[0].startswith("p, q")):
            lines = [f"{rng.choice(SCALARS)} += gl.load(x + ({rng.choice(SCALARS)} & 7)).to(n.dtype) & 3"]
        agent = rng.choice([None, None, "compute", "first", "second"])
        return [f"with gl.agent({agent!r}):", *("    " + line for line in lines)] if agent else lines


class Number(np.ndarray):
    """Divides as a kernel does, and stays an array where NumPy would give a scalar."""

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return np.asarray(array).view(Number)

    def to(self, dtype):
        return self.astype(dtype)

    def __mod__(self, other):
        return np.fmod(self, other)

    def __floordiv__(self, other):
        return np.floor_divide(self - self % other, other)

    # Tiles and scalars are values, so `+=` must not write through to other names.
    __iadd__, __isub__ = np.ndarray.__add__, np.ndarray.__sub__


def number(value, dtype=None):
    return np.array(value, dtype).view(Number)


class Buffer:
    def __init__(self, array):
        self.array = array

    def index(self, at):
        return Buffer(self.array[int(at)])

    def load(self, layout):
        return number(self.array)

    def store(self, value):
        self.array[...] = value


def reference(text, x, n):
    """Pointers are indices into one array, which has the output after the input."""
    memory = np.concatenate([x, np.zeros(3 * SIZE, x.dtype)])
    language = SimpleNamespace(
        constexpr=None,
        static_range=range,
        pipeline=lambda stages: None,
        agent=contextlib.nullcontext,
        arange=lambda start, end, layout: number(range(start, end), "int32"),
        load=lambda at, mask=True, other=0: number(np.where(mask, memory[at], other), x.dtype),
        store=memory.__setitem__,
        where=lambda *args: number(np.where(*args)),
        sum=lambda tile, axis: number(tile.sum(axis)),
        convert_layout=lambda tile, layout: tile,
        allocate_shared_memory=lambda dtype, shape, layout, value=0: Buffer(np.full(shape, value, dtype)),
    )
    names = {"gl": language, "FLAT": None, "range": lambda *bounds: [number(i, "int32") for i in range(*bounds)]}
    exec(text, names)
    names["kernel"](0, len(x), number(n, "int32"), None, None)
    return memory[len(x) :]


def check(draw, text):
    note(text)
    held = [draw(layouts([SIZE])) for _ in range(2)]
    x = noise(2 * SIZE, draw(UNSIGNED))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "random_kernel.py")
        path.write_text(PRELUDE + text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        for n in (7, 2):
            out = np.zeros(3 * SIZE, x.dtype)
            module.kernel[(1,)](x, out, n, *held)
            np.testing.assert_array_equal(out, reference(text, x, n))


@seeded
def test_random_kernel(draw):
    check(draw, HEAD + "\n".join(Writer(draw(st.integers(0, 1 << 30))).block(0, 8)) + TAIL)


@pytest.mark.skipif(not TARGET.startswith("sm_"), reason="agents need mbarriers")
@seeded
def test_random_kernel_split_between_agents(draw):
    lines = [f"    gl.pipeline({draw(st.integers(1, 4))})", *SplitWriter(draw(st.integers(0, 1 << 30))).block(0, 6)]
    check(draw, HEAD + "\n".join(lines) + TAIL)
