"""Division by a number that the host knows, in three instructions. A GPU has no integer divider, and needs some 25."""

from __future__ import annotations

from typing import NamedTuple

import gluon
import gluon.language as gl


class Divisor(NamedTuple):
    value: int
    multiplier: int  # from 2 ** 31 up, and passed as the int32 with the same bits
    shift: int


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, gluon.cdiv(1 << 31 + shift, value) - (1 << 32), shift)


@gluon.jit
def divide(number, by):
    """The quotient and the remainder of an int32 that is not negative."""
    value, multiplier, shift = by
    quotient = (gl.umulhi(number.to(gl.uint32) << 1, multiplier.to(gl.uint32)) >> shift.to(gl.uint32)).to(gl.int32)
    return quotient, number - quotient * value
