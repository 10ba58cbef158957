"""LLVM values as text, with what is known of them while they are emitted."""

from __future__ import annotations

import math
import struct
from functools import lru_cache

from gluon.core.dtypes import DType, PointerType

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_FLOATS = {"fp16": "half", "bf16": "bfloat", "fp32": "float", "fp64": "double"}
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64, GLOBAL: 64, SHARED: 32}


class Reg:
    """A value, and the instruction that defines it, if there is one.

    An integer's `bits` are those that may be set. `base` and `offset` hold when it is known to be a sum with a
    constant, which addresses turn into immediates. `origin` is (vector, index) for an element of a vector, and
    (value, -1) for a bit cast.
    """

    __slots__ = ("base", "bits", "code", "const", "debug", "live", "name", "offset", "origin", "type", "uses")

    def __init__(self, type: str, name: str, code: str = "", uses: tuple[Reg, ...] = (), debug: str = "") -> None:
        self.type = type
        self.name = name
        self.code = code
        self.uses = uses
        self.debug = debug
        self.live = False
        self.const: int | None = None
        self.bits = -1
        self.base = self
        self.offset = 0
        self.origin: tuple[Reg, int] | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __repr__ = __str__


Tile = list[Reg]  # a tensor's registers, a scalar's one, or the parts of any other TTGIR value


def llvm_type(dtype: DType) -> str:
    """fp8 numbers travel as bytes."""
    if isinstance(dtype, PointerType):
        return GLOBAL
    return _FLOATS.get(dtype.name) or f"i{dtype.primitive_bitwidth}"


def is_float(type: str) -> bool:
    return type in ("half", "bfloat", "float", "double")


@lru_cache(maxsize=256)
def vector_parts(type: str) -> tuple[int, str]:
    """(count, element type); a scalar type has a count of 1."""
    if type[0] != "<":
        return 1, type
    count, _, element = type[1:-1].partition(" x ")
    return int(count), element


def vector_type(count: int, element: str) -> str:
    return element if count == 1 else f"<{count} x {element}>"


@lru_cache(maxsize=256)
def bit_width(type: str) -> int:
    count, element = vector_parts(type)
    return count * (_BITS.get(element) or int(element[1:]))


def mangled(type: str) -> str:
    """The suffix of an overloaded intrinsic."""
    count, element = vector_parts(type)
    short = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}.get(element, element)
    return short if count == 1 else f"v{count}{short}"


def float_bits(type: str, value: float) -> int:
    """The encoding of the nearest number of a float type."""
    if type == "double":
        return struct.unpack("<Q", struct.pack("<d", value))[0]
    try:
        if type == "half":
            return struct.unpack("<H", struct.pack("<e", value))[0]
        single = struct.unpack("<I", struct.pack("<f", value))[0]
    except OverflowError:
        return float_bits(type, math.copysign(math.inf, value))
    if type == "float":
        return single
    return 0x7FC0 if math.isnan(value) else (single + 0x7FFF + (single >> 16 & 1)) >> 16


@lru_cache(maxsize=1 << 14)
def _constant(type: str, encoding: int) -> Reg:
    width = bit_width(type)
    if type == "float":  # LLVM spells a float as the double of equal value
        name = f"0x{float_bits('double', struct.unpack('<f', struct.pack('<I', encoding))[0]):016X}"
    elif is_float(type):
        name = f"0x{ {'half': 'H', 'bfloat': 'R', 'double': ''}[type] }{encoding:0{width // 4}X}"
    elif width == 1:
        name = "true" if encoding else "false"
    else:
        name = str(signed(encoding, width))
    reg = Reg(type, name)
    reg.const = reg.bits = encoding
    return reg


def signed(value: int, width: int) -> int:
    value &= (1 << width) - 1
    return value - (value >> width - 1 << width)


def encoded(type: str, encoding: int) -> Reg:
    """The constant with these bits. A constant's `const` is always its unsigned encoding."""
    return _constant(type, encoding & (1 << bit_width(type)) - 1)


def const(type: str, value: float) -> Reg:
    return encoded(type, float_bits(type, value) if is_float(type) else int(value))


def i32(value: int) -> Reg:
    return _constant("i32", value & 0xFFFFFFFF)


def undefined(type: str) -> Reg:
    return Reg(type, "undef")


TRUE, FALSE = const("i1", 1), const("i1", 0)
