"""Sorting along one dimension. NaN counts as the largest value, as in torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gluon.core.dtypes import DType, float32, integer
from gluon.core.errors import CompilationError
from gluon.language import expect
from gluon.language.arithmetic import add, and_, compare, maximum, minimum, or_, rshift, sub, where, xor
from gluon.language.casts import convert, reinterpret
from gluon.language.collectives import gather
from gluon.language.constants import Tuple
from gluon.language.indexing import take
from gluon.language.shapes import positions
from gluon.language.values import method, tensor
from gluon.layouts import gf2


def _mirrored(bits: tensor) -> tensor:
    """Floats order like their bits once the negative ones are mirrored. Mirroring twice restores them."""
    magnitude = (1 << bits.dtype.primitive_bitwidth - 1) - 1
    return xor(bits, and_(rshift(bits, bits.dtype.primitive_bitwidth - 1), magnitude))


def _negative_nans(dtype: DType) -> int:
    return (1 << dtype.fp_mantissa_width) - 1


def _keys(x: tensor) -> tensor:
    """Integers in the order of `x`, one for each pattern of bits. Negative NaNs wrap from the bottom to the top."""
    if not x.dtype.is_floating():
        return x
    bits = reinterpret(x, integer(x.dtype.primitive_bitwidth, signed=True))
    return sub(_mirrored(bits), _negative_nans(x.dtype), sanitize_overflow=False)


def _values(keys: tensor, dtype: DType) -> tensor:
    if not dtype.is_floating():
        return keys
    return reinterpret(_mirrored(add(keys, _negative_nans(dtype), sanitize_overflow=False)), dtype)


def _tying_keys(x: tensor) -> tensor:
    """Both zeros have one key, and so have all NaNs."""
    if not x.dtype.is_floating():
        return x
    largest = (1 << x.dtype.primitive_bitwidth - 1) - 1
    return where(compare("eq", x, x), _keys(where(compare("eq", x, 0), 0, x)), largest)


def _partners(at: tensor, extent: int, wanted: int) -> Iterator[tensor]:
    """For each step of a bitonic network, in the form whose comparators all point one way.

    Once runs are longer than `wanted`, only their starts are merged. Elements past a ragged extent would sort last and
    never move, so their comparators are left out.
    """
    for run in range(gf2.log2(extent)):
        kept = min(run, gf2.log2(wanted))
        for bits in (1 << run | (1 << kept) - 1, *reversed(gf2.units(kept))):
            partner = xor(at, bits)
            yield partner if gf2.is_power_of_two(extent) else where(compare("lt", partner, extent), partner, at)


def _wide(x: tensor) -> tensor:
    """The formats of fp8 keep their NaNs in places of their own."""
    return convert(x, float32) if x.dtype.is_fp8() else x


def _sorted(x: tensor, dim: int, descending: Any, wanted: int) -> tensor:
    """Only the first `wanted` elements along `dim` are right."""
    first, second = (maximum, minimum) if expect.flag(descending, "`descending`") else (minimum, maximum)
    at, keys = positions(x, dim), _keys(wide := _wide(x))
    for partner in _partners(at, x.shape[dim], wanted):
        other = gather(keys, partner, dim)
        keys = where(compare("lt", at, partner), first(keys, other), second(keys, other))
    return convert(_values(keys, wide.dtype), x.dtype)


def _order(x: tensor, dim: int, descending: Any, wanted: int) -> tensor:
    """The positions from which `_sorted` takes its elements. They break ties, so no two pairs are equal."""
    before = "gt" if expect.flag(descending, "`descending`") else "lt"
    at = origins = positions(x, dim)
    keys = _tying_keys(_wide(x))
    for partner in _partners(at, x.shape[dim], wanted):
        other, other_origins = gather(keys, partner, dim), gather(origins, partner, dim)
        wins_tie = and_(compare("eq", keys, other), compare("lt", origins, other_origins))
        swaps = xor(or_(compare(before, keys, other), wins_tie), compare("lt", at, partner))
        keys, origins = where(swaps, other, keys), where(swaps, other_origins, origins)
    return origins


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
    dim = _dimension(x, dim, "sort")
    return _sorted(x, dim, descending, x.shape[dim])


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
    dim = _dimension(x, dim, "argsort")
    return _order(x, dim, descending, x.shape[dim])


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
    if not expect.flag(return_indices, "`return_indices`"):
        return take(_sorted(x, dim, descending, k), dim, range(k))
    origins = _order(x, dim, descending, k)
    return Tuple(take(each, dim, range(k)) for each in (gather(x, origins, dim), origins))
