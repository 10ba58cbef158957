"""Linear layouts: maps over GF(2) from hardware indices to the elements of a tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gluon.layouts import gf2

Shape = tuple[int, ...]


def padded_shape(shape: Sequence[int]) -> Shape:
    """Each extent rounded up to a power of two."""
    return tuple(1 << gf2.log2(extent) for extent in shape)


def flatten(coords: Sequence[int], shape: Sequence[int]) -> int:
    """The row-major index of `coords` in `padded_shape(shape)`, so that each dimension has bits of its own."""
    index = 0
    for coord, extent in zip(coords, shape):
        index = index << gf2.log2(extent) | coord
    return index


def unflatten(index: int, shape: Sequence[int]) -> Shape:
    coords = []
    for extent in reversed(shape):
        bits = gf2.log2(extent)
        coords.append(index & (1 << bits) - 1)
        index >>= bits
    return tuple(reversed(coords))


def dim_shift(shape: Sequence[int], dim: int) -> int:
    """Where the bits of one dimension start in a flat index."""
    return sum(gf2.log2(extent) for extent in shape[dim + 1 :])


def dim_mask(shape: Sequence[int], dim: int) -> int:
    """The bits of one dimension in a flat index."""
    return (1 << gf2.log2(shape[dim])) - 1 << dim_shift(shape, dim)


@dataclass(frozen=True)
class LinearLayout:
    """Named inputs, each with the flat index of the element that each of its bits selects.

    Tiles in registers have the inputs "register", "lane", "warp" and "block"; tiles in shared memory have "offset"
    and "block". `shape` holds powers of two.
    """

    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    shape: Shape

    @staticmethod
    def of(shape: Sequence[int], **bases: Sequence[int]) -> LinearLayout:
        """From flat bases."""
        return LinearLayout(tuple((name, tuple(columns)) for name, columns in bases.items()), padded_shape(shape))

    @staticmethod
    def from_coords(shape: Sequence[int], bases: Mapping[str, Sequence[Sequence[int]]]) -> LinearLayout:
        return LinearLayout.of(shape, **{name: [flatten(b, shape) for b in rows] for name, rows in bases.items()})

    def __getitem__(self, name: str) -> tuple[int, ...]:
        """The flat bases of one input; none if it is absent."""
        return self._by_name.get(name, ())

    @cached_property
    def _by_name(self) -> dict[str, tuple[int, ...]]:
        return dict(self.inputs)

    def coords(self, name: str) -> list[list[int]]:
        """The bases of one input as coordinates."""
        return [list(unflatten(base, self.shape)) for base in self[name]]

    def size(self, name: str) -> int:
        return 1 << len(self[name])

    def replace(self, **bases: Sequence[int]) -> LinearLayout:
        """The same layout with other flat bases for some inputs."""
        return LinearLayout.of(self.shape, **{**self._by_name, **bases})

    def __call__(self, **indices: int) -> Shape:
        """The coordinates that the given inputs select; the others are 0."""
        index = 0
        for name, value in indices.items():
            index ^= gf2.apply(self[name], value)
        return unflatten(index, self.shape)
