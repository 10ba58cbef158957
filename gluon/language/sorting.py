"""Sorting along one dimension. NaN counts as the largest value, as in torch."""

from __future__ import annotations

from typing import Any

from gluon.core.errors import CompilationError
from gluon.language import expect
from gluon.language.arithmetic import and_, compare, logical_not, or_, where, xor
from gluon.language.collectives import gather
from gluon.language.constants import Tuple
from gluon.language.indexing import take
from gluon.language.shapes import positions
from gluon.language.values import method, tensor
from gluon.layouts import gf2


def _less(a: tensor, b: tensor) -> tensor:
    less = compare("lt", a, b)
    return or_(less, and_(compare("eq", a, a), compare("ne", b, b))) if a.dtype.is_floating() else less


def _out_of_order(earlier: list[tensor], later: list[tensor], descending: bool) -> tensor:
    """Each is the values, and perhaps their indices, which break ties."""
    low, high = (later[0], earlier[0]) if descending else (earlier[0], later[0])
    if len(earlier) == 1:
        return _less(high, low)
    return or_(_less(high, low), and_(logical_not(_less(low, high)), compare("lt", later[1], earlier[1])))


def _sorted(x: tensor, dim: int, descending: Any, with_indices: bool) -> list[tensor]:
    """A bitonic network in the form whose comparators all point one way.

    Elements past a ragged extent would sort last and never move, so their comparators are left out.
    """
    at, extent, descending = positions(x, dim), x.shape[dim], expect.flag(descending, "`descending`")
    own = [x, at] if with_indices else [x]
    for run in range(1, gf2.log2(extent) + 1):
        for bits in ((1 << run) - 1, *reversed(gf2.units(run - 1))):
            partner = xor(at, bits)
            if not gf2.is_power_of_two(extent):
                partner = where(compare("lt", partner, extent), partner, at)
            other = [gather(each, partner, dim) for each in own]
            forward, backward = _out_of_order(own, other, descending), _out_of_order(other, own, descending)
            swaps = where(compare("lt", at, partner), forward, backward)
            own = [where(swaps, *pair) for pair in zip(other, own)]
    return own


def _dimension(x: tensor, dim: int | None, user: str) -> int:
    return expect.axis(-1 if dim is None else dim, len(expect.tile(x, f"the input of {user}").shape))


@method
def sort(x: tensor, dim: int | None = None, descending: bool = False) -> tensor:
    """Sorts along one dimension. NaN counts as larger than any number. The layout stays.

    Args:
        x: A tile in any register layout.
        dim: The dimension, by default the last.
        descending: Whether the largest element comes first.

    Targets: all.

    Example, in a kernel:
        >>> gl.sort(gl.arange(0, 4, layout) * 3 % 4, descending=True)
        [3, 2, 1, 0]
    """
    return _sorted(x, _dimension(x, dim, "sort"), descending, with_indices=False)[0]


@method
def argsort(x: tensor, dim: int | None = None, descending: bool = False) -> tensor:
    """Gives the int32 positions from which `sort` takes its elements. Equal elements keep their order.

    Args:
        x: A tile in any register layout.
        dim: The dimension, by default the last.
        descending: Whether the largest element comes first.

    Targets: all.

    Example, in a kernel:
        >>> gl.argsort(gl.arange(0, 4, layout) % 2)
        [0, 2, 1, 3]
    """
    return _sorted(x, _dimension(x, dim, "argsort"), descending, with_indices=True)[1]


@method
def topk(x: tensor, k: int, dim: int | None = None, descending: bool = True, return_indices: bool = False) -> Any:
    """Gives the `k` largest elements along one dimension, in order. A tie goes to the lowest position.

    Args:
        x: A tile in any register layout.
        k: A constant from 1 to the extent.
        dim: The dimension, by default the last.
        descending: With False, it gives the `k` smallest.
        return_indices: Whether to return the pair of the elements and their int32 positions.

    Targets: all.

    Example, in a kernel:
        >>> gl.topk(gl.arange(0, 8, layout) * 3 % 8, 2, return_indices=True)
        ([7, 6], [5, 2])
    """
    dim, k = _dimension(x, dim, "topk"), expect.integer(k, "`k`")
    if not 1 <= k <= x.shape[dim]:
        raise CompilationError(f"k must be from 1 to the extent {x.shape[dim]}, not {k}")
    found = Tuple(
        take(each, dim, range(k))
        for each in _sorted(x, dim, descending, expect.flag(return_indices, "`return_indices`"))
    )
    return found if len(found) > 1 else found[0]
