"""What is computed from a `Length` is what plain integers give, in every step that is left of its run."""

import operator
import random

import pytest

import gluon
from gluon.kernels.lengths import Length, Run

ANY = [operator.add, operator.sub, min, max, operator.lt, operator.le, operator.gt, operator.ge, operator.eq]
ANY += [operator.ne, lambda a, b: abs(a), lambda a, b: -a, lambda a, b: a or b]
BY_CONSTANT = [operator.mul, operator.floordiv, operator.mod, gluon.cdiv, lambda a, b: abs(b) * 999 // (abs(a) + 1)]


def program(seed, n):
    chance, values = random.Random(seed), [n, 3 * n - 5]
    for _ in range(4):
        a, b, constant = chance.choice(values), chance.choice(values), chance.choice([-7, 1, 2, 3, 16, 50])
        function = chance.choice(ANY + BY_CONSTANT)
        values.append(
            function(a, constant) if function in BY_CONSTANT else function(*chance.sample([a, b, constant], 2))
        )
    return values


def test_random_arithmetic():
    steps = 0
    for seed in range(800):
        start, slope, run = seed % 101 - 30, (1, 2, -1, 16)[seed % 4], Run(-20, 20)
        found = program(seed, Length(start, slope, run))
        assert run.first <= 0 <= run.last
        for step in range(run.first, run.last + 1):
            got = [x.value + x.slope * step if isinstance(x, Length) else x for x in found]
            assert got == program(seed, start + slope * step), (seed, step)
            steps += 1
    assert steps > 10_000


def test_a_run_is_as_long_as_its_decisions_allow():
    n = Length(1000, 1, run := Run())
    assert gluon.cdiv(n, 128) == 8 and n * 256 % 16 == 0 and n != 950 and (run.first, run.last) == (-49, 24)


@pytest.mark.parametrize(
    "use", [int, float, range, lambda n: n * n, lambda n: n / 2, lambda n: n < 0.5, lambda n: n & 1]
)
def test_other_uses_are_refused(use):
    with pytest.raises(TypeError):
        use(Length(5, 1, Run()))
