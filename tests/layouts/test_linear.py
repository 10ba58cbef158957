"""The laws of the algebra."""

import itertools
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gluon import testing
from gluon.layouts import LinearLayout, gf2
from support.layout_checks import seeded

NAMES = ("register", "lane")


@st.composite
def maps(draw, rank=2, sizes=None):
    """Any linear map, whether or not it is one-to-one or onto."""
    shape = draw(testing.shapes(rank, rank, max_elements=32))
    counts = [gf2.log2(size) for size in sizes] if sizes else [draw(st.integers(0, 3)) for _ in NAMES]
    column = st.integers(0, prod(shape) - 1)
    return LinearLayout.of(shape, **{name: [draw(column) for _ in range(n)] for name, n in zip(NAMES, counts)})


def points(layout):
    ranges = [range(layout.size(name)) for name in layout.names]
    return [dict(zip(layout.names, values)) for values in itertools.product(*ranges)]


@seeded()
@given(st.lists(st.integers(0, 63), max_size=7))
def test_elimination(columns):
    basis, spanned = gf2.Basis(columns), set(gf2.span(columns))
    assert 1 << len(basis) == len(spanned)
    for vector in range(64):
        recipe = basis.solve(vector)
        assert gf2.apply(columns, recipe) == vector if vector in spanned else recipe is None
    kernel = gf2.kernel(columns)
    assert len(kernel) + len(basis) == len(columns) and not any(gf2.apply(columns, vector) for vector in kernel)


@seeded()
@given(st.data())
def test_compose_applies_one_map_after_the_other_and_is_associative(data):
    a = data.draw(maps())
    b = data.draw(maps(sizes=a.shape))
    c = data.draw(maps(sizes=b.shape))
    assert all(a.compose(b)(**at) == b(**dict(zip(NAMES, a(**at)))) for at in points(a))
    assert a.compose(b).compose(c) == a.compose(b.compose(c))


@seeded()
@given(st.data())
def test_inverse_finds_a_holder_of_every_element(data):
    shape = data.draw(testing.shapes(max_elements=256))
    layout = data.draw(testing.linear_layouts(shape, xor_bases=True)).linear(shape)
    inverse = layout.invert()
    assert all(inverse.compose(layout)(**at) == tuple(at.values()) for at in points(inverse))
    if layout.is_injective():
        assert inverse.invert().columns == layout.columns


@seeded()
@given(maps(), maps(), maps())
def test_product_tiles_is_associative_and_divides(a, b, c):
    assert (a * b) * c == a * (b * c)
    assert (a * b).divide(a) == b
    for low, high in itertools.product(points(a)[-3:], points(b)[-3:]):
        both = {name: low[name] + high[name] * a.size(name) for name in NAMES}
        assert (a * b)(**both) == tuple(x + y * n for x, y, n in zip(a(**low), b(**high), a.shape))


@seeded()
@given(maps(), maps())
def test_a_quotient_multiplies_back(a, b):
    quotient = a.divide(b)
    assert quotient is None or b * quotient == a


def test_a_tile_with_other_bases_does_not_divide():
    rows, columns = (LinearLayout.identity("lane", [4, 4], order) for order in ([1, 0], [0, 1]))
    pair = LinearLayout.steps(2, ("lane", 2, 1))
    assert rows.divide(pair) == LinearLayout.identity("lane", [4, 2], [1, 0])
    assert columns.divide(pair) is None


@seeded()
@given(maps(rank=3), st.permutations(range(3)))
def test_transpose_and_reshape_move_coordinates(layout, order):
    _, height, width = layout.shape
    for at in points(layout):
        i, j, k = coords = layout(**at)
        assert layout.transpose(order)(**at) == tuple(coords[dim] for dim in order)
        assert layout.reshape([prod(layout.shape)])(**at) == ((i * height + j) * width + k,)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.invert(),
        lambda x: x.reshape([8]),
        lambda x: x.transpose([0, 0]),
        lambda x: x.compose(x),
        lambda x: x * LinearLayout.of([2]),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(ValueError):
        misuse(LinearLayout.of([4, 4], lane=[1, 2]))
