"""What the rest of the compiler asks of a named layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from math import prod

from gluon.layouts import gf2
from gluon.layouts.linear import LinearLayout, Shape, padded_shape, unflatten


class Layout(ABC):
    """Immutable and hashable. A bad argument or a shape that does not fit raises CompilationError."""

    @property
    @abstractmethod
    def rank(self) -> int: ...

    def linear(self, shape: Sequence[int]) -> LinearLayout:
        """The map from hardware indices to the elements of a tile of this shape, padded to powers of two."""
        return _linear(self, tuple(shape))

    @abstractmethod
    def _linear(self, shape: Shape) -> LinearLayout: ...


@lru_cache(maxsize=8192)
def _linear(layout: Layout, shape: Shape) -> LinearLayout:
    return layout._linear(shape)


class DistributedLayout(Layout):
    """Spreads a tile over registers, lanes, warps and the CTAs of a program."""

    @property
    def is_resolved(self) -> bool:
        """False while the compiler has yet to choose the layout; `rank` and `linear` then have no answer."""
        return True

    def registers(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The flat index of each register of thread 0, without repeats or elements past a ragged extent.

        Lowering keeps one value for each of these, in this order.
        """
        return _registers(self, tuple(shape))


@lru_cache(maxsize=8192)
def _registers(layout: DistributedLayout, shape: Shape) -> tuple[int, ...]:
    indices = gf2.span(gf2.independent(layout.linear(shape)["register"]))
    if shape != padded_shape(shape):
        indices = [i for i in indices if all(c < extent for c, extent in zip(unflatten(i, shape), shape))]
    return tuple(indices)


class SharedLayout(Layout):
    """Places a tile in shared memory. All offsets count elements."""

    @property
    def alignment(self) -> int:
        """Bytes that the start of a tile must be a multiple of."""
        return 16

    def offsets(self, shape: Sequence[int]) -> tuple[int, ...]:
        """For each bit of a flat index, the offset that it selects within the CTA that holds it, before padding."""
        linear = self.linear(shape)
        basis = gf2.Basis(linear["offset"] + linear["block"])
        local = linear.size("offset") - 1
        return tuple((basis.solve(unit) or 0) & local for unit in gf2.units(gf2.log2(prod(linear.shape))))

    def padding(self, shape: Sequence[int]) -> tuple[tuple[int, int], ...]:
        """Pairs (interval, amount): offset i lies at i + sum(i // interval * amount). Intervals are powers of two.

        A negative amount closes the gap between a ragged extent and the next power of two.
        """
        return ()

    def footprint(self, shape: Sequence[int]) -> int:
        """The elements from the start of one tile to the start of the next, in one CTA."""
        size = self.linear(shape).size("offset")
        return size + sum(size // interval * amount for interval, amount in self.padding(shape))
