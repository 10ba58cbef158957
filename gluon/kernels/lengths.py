"""Lengths that change from step to step of a loop, and arrays that only have such shapes.

A function that is run on these finds its launches for a whole run of steps at once. Each decision that it takes on a
length shortens the run to the steps in which it would decide the same.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gluon_runtime.arrays import LIBRARIES, ArrayView, Library


@dataclass(eq=False)
class Run:
    """The steps before and after step 0 for which all that has been computed holds."""

    first: int = -1 << 20
    last: int = 1 << 20


def length(value: int, slope: int, run: Run) -> Any:
    return Length(value, slope, run) if slope else value


class Length:
    """`value + slope * step`. It has no `__index__`, so any use that cannot be followed raises a TypeError.

    It may be part of a cache's key, where it equals no plain number. So it must not be looked up in a table of those.
    """

    __slots__ = ("run", "slope", "value")

    def __init__(self, value: int, slope: int, run: Run) -> None:
        self.value, self.slope, self.run = value, slope, run

    def _stay(self, least: float, most: float) -> None:
        """Keeps the steps in which this lies between the bounds, as it does in step 0."""
        down, up = (self.value - least, most - self.value)[:: 1 if self.slope > 0 else -1]
        if down != math.inf:
            self.run.first = max(self.run.first, -(int(down) // abs(self.slope)))
        if up != math.inf:
            self.run.last = min(self.run.last, int(up) // abs(self.slope))

    def __add__(self, other: Any) -> Any:
        if type(other) is Length:
            return length(self.value + other.value, self.slope + other.slope, self.run)
        return Length(self.value + _integer(other), self.slope, self.run)

    def __mul__(self, other: Any) -> Any:
        return length(self.value * _integer(other), self.slope * other, self.run)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floordiv__(self, divisor: Any) -> Any:
        if _integer(divisor) < 0:
            return -self // -divisor
        quotient = self.value // divisor
        if not self.slope % divisor:
            return Length(quotient, self.slope // divisor, self.run)
        self._stay(quotient * divisor, (quotient + 1) * divisor - 1)
        return quotient

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rfloordiv__(self, dividend: Any) -> int:
        if _integer(dividend) < 0 or self.value <= 0:
            raise TypeError("only a positive length can divide")
        quotient = dividend // self.value
        self._stay(dividend // (quotient + 1) + 1, dividend // quotient if quotient else math.inf)
        return quotient

    def __lt__(self, other: Any) -> bool:
        if type(difference := self - other) is not Length:
            return difference < 0
        difference._stay(*((-math.inf, -1) if difference.value < 0 else (0, math.inf)))
        return difference.value < 0

    def __le__(self, other: Any) -> bool:
        return self < other + 1

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Length | int | float) and self >= other and self <= other

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash((self.value, self.slope, self.run))


def _integer(value: Any) -> int:
    if type(value) not in (int, bool):
        raise TypeError(f"a length only goes with integers, not with a {type(value).__name__}")
    return value


@dataclass(eq=False)
class Sketch:
    """An array without memory. Its address is negative, and only tells its alignment."""

    address: int
    dtype: str
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    place: str


class _Sketches(Library):
    def view(self, array: Sketch) -> ArrayView:
        return ArrayView(array.address, array.dtype, array.shape, array.strides, array.place, self, array)


LIBRARIES[Sketch] = _Sketches()
