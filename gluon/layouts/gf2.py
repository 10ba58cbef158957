"""Linear algebra over GF(2). A vector is an int, and a matrix is the sequence of its columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def apply(columns: Sequence[int], vector: int) -> int:
    """The XOR of the columns that the bits of `vector` select."""
    result = 0
    for column in columns:
        if not vector:
            break
        if vector & 1:
            result ^= column
        vector >>= 1
    return result


def span(columns: Iterable[int]) -> list[int]:
    """`apply(columns, i)` for every i, in order."""
    values = [0]
    for column in columns:
        values += [value ^ column for value in values]
    return values


def union(columns: Iterable[int]) -> int:
    """Every bit that some combination of the columns can set."""
    bits = 0
    for column in columns:
        bits |= column
    return bits


def units(count: int, first: int = 0) -> tuple[int, ...]:
    """The unit vectors of `count` neighbouring bits."""
    return tuple(1 << bit for bit in range(first, first + count))


def log2(size: int) -> int:
    """The bits that it takes to count to `size`."""
    return (size - 1).bit_length()


def is_power_of_two(value: int) -> bool:
    return value > 0 and value & (value - 1) == 0


class Basis:
    """Gaussian elimination, one column at a time. Earlier columns are preferred in solutions."""

    __slots__ = ("_count", "_rows")

    def __init__(self, columns: Iterable[int] = ()) -> None:
        self._rows: dict[int, tuple[int, int]] = {}  # top bit -> (vector, the columns that sum to it)
        self._count = 0
        for column in columns:
            self.add(column)

    def _reduce(self, vector: int) -> tuple[int, int]:
        recipe = 0
        while row := self._rows.get(vector.bit_length()):
            vector ^= row[0]
            recipe ^= row[1]
        return vector, recipe

    def add(self, column: int) -> bool:
        """Appends a column, and tells whether it was independent of the earlier ones."""
        rest, recipe = self._reduce(column)
        if rest:
            self._rows[rest.bit_length()] = rest, recipe | 1 << self._count
        self._count += 1
        return rest != 0

    def solve(self, vector: int) -> int | None:
        """An x with `apply(columns, x) == vector`, if there is one."""
        rest, recipe = self._reduce(vector)
        return None if rest else recipe

    def __contains__(self, vector: int) -> bool:
        return self._reduce(vector)[0] == 0

    def __len__(self) -> int:
        return len(self._rows)


def independent(columns: Iterable[int], of: Iterable[int] = ()) -> list[int]:
    """The columns that are independent of those before them, and of `of`."""
    basis = Basis(of)
    return [column for column in columns if basis.add(column)]


def kernel(columns: Sequence[int]) -> list[int]:
    """A basis of the vectors that the matrix sends to zero."""
    basis, found = Basis(), []
    for index, column in enumerate(columns):
        if (recipe := basis.solve(column)) is not None:
            found.append(recipe | 1 << index)
        basis.add(column)
    return found
