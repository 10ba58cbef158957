"""How the CTAs of a cluster share a tile.

A `cga_layout` has one basis for each bit of the CTA's rank in its cluster. The coordinates count the pieces that the
tile is cut into; a basis of zeros gives both CTAs the same piece.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gluon.core.errors import CompilationError
from gluon.layouts import arguments, gf2
from gluon.layouts.linear import LinearLayout, Shape

Bases = Sequence[Sequence[int]]


def checked(value: Any, rank: int, what: str = "cga_layout") -> Bases:
    rows = arguments.bases(value, what, rank)
    if rows:
        moves = [row for row in rows if any(row)]
        pieces = _pieces(moves, rank)
        if any(sum(map(int.bit_count, row)) > 1 for row in moves) or not (
            pieces.is_surjective() and pieces.is_injective()
        ):
            raise CompilationError(
                f"{what} {rows} does not reach each piece of the tile exactly once",
                "each basis is all zeros or moves along one dimension, by 1, 2, 4, ... pieces, each step once",
            )
    return rows


def splits(cga: Bases, rank: int) -> Shape:
    """The number of pieces along each dimension."""
    return tuple(1 << gf2.union(row[dim] for row in cga).bit_length() for dim in range(rank))


def _pieces(cga: Bases, rank: int) -> LinearLayout:
    return LinearLayout.from_coords(splits(cga, rank), {"block": cga})


def shape_per_cta(cga: Bases, shape: Sequence[int]) -> Shape:
    return tuple(max(extent // count, 1) for extent, count in zip(shape, splits(cga, len(shape))))


def spread(piece: LinearLayout, cga: Bases, shape: Sequence[int]) -> LinearLayout:
    """Adds the input "block" to the layout of one CTA's piece."""
    if not cga:
        return piece.replace(block=())
    return (piece * _pieces(cga, len(shape))).resize(shape, "block", ())


def distribute(tile: LinearLayout, order: Iterable[int], cga: Bases, shape: Sequence[int]) -> LinearLayout:
    """Covers `shape` with what the warps of one CTA hold at a time, repeating it in registers along `order`."""
    piece = tile.resize(shape_per_cta(cga, shape), "register", order)
    return spread(piece.select("register", "lane", "warp"), cga, shape)


def permuted(cga: Bases, order: Sequence[int]) -> Bases:
    return [[row[dim] for dim in order] for row in cga]


def unsplit(cga: Bases, dim: int) -> Bases:
    """The CTAs that differed along `dim` now hold copies."""
    return arguments.bases([[0 if d == dim else coord for d, coord in enumerate(row)] for row in cga], "cga_layout")
