"""LLVM's types, with their sizes under AMD's data layout."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from gluon_runtime.emulator.core.registers import Register
from gluon_runtime.emulator.core.source import Origin, quote
from gluon_runtime.errors import LaunchError

FLAT, GLOBAL, LDS, CONSTANT, PRIVATE, RESOURCE = 0, 1, 3, 4, 5, 8
_POINTER_BITS = {FLAT: 64, GLOBAL: 64, LDS: 32, CONSTANT: 64, PRIVATE: 32, RESOURCE: 128}


class Unsupported(Exception):
    """Code that the emulator cannot run. The decoder adds the line."""

    def at(self, line: tuple[int, str], origin: Origin) -> LaunchError:
        lines = [
            f"the emulator does not support {self}, at line {line[0]} of the LLVM IR:",
            f"    {line[1].strip()[:200]}",
        ]
        if origin.line and not origin.text:
            lines += ["  which comes from:", *quote(origin.frames)]
        return LaunchError("\n".join(lines))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 1


class Type:
    """There is one object for each type."""

    def __init__(self, name: str, bits: int = 0, kind: str = "", space: int | None = None) -> None:
        self.name, self.bits, self.space = name, bits, space
        self.element, self.count = self, 1  # of a vector or an array
        self.members: tuple[Type, ...] = ()  # of a struct or an array
        self.offsets: tuple[int, ...] = ()
        self.size = self.alignment = _power_of_two(-(-bits // 8))
        # The bits in each register. An integer is zero-extended to fill one, or cut into words.
        self.widths: tuple[int, ...] = (64,) * (bits // 64) + (bits % 64,) * (bits % 64 > 0)
        self.is_float = bool(kind)
        self.is_odd = bits not in (8, 16, 32, 64)  # NumPy has no such type
        self.unsigned, self.signed = f"u{8 * self.size}", f"s{8 * self.size}"
        self.kind = kind or self.unsigned  # the name of the view of its registers

    def __repr__(self) -> str:
        return self.name

    def like(self, element: Type) -> Type:
        """This scalar or vector with another element."""
        return element if self.element is self else vector(element, self.count)


class Value(NamedTuple):
    type: Type
    registers: tuple[Register, ...]

    @property
    def register(self) -> Register:
        return self.registers[0]

    def elements(self) -> list[Value]:
        element = self.type.element
        step = len(element.widths)
        return [Value(element, self.registers[at : at + step]) for at in range(0, len(self.registers), step)]


def register_size(bits: int) -> int:
    return 1 if bits <= 8 else 2 if bits <= 16 else 4 if bits <= 32 else 8


@cache
def integer(bits: int) -> Type:
    return Type(f"i{bits}", bits)


@cache
def pointer(space: int) -> Type:
    if space not in _POINTER_BITS:
        raise Unsupported(f"address space {space}")
    return Type(f"ptr addrspace({space})", _POINTER_BITS[space], space=space)


@cache
def vector(element: Type, count: int) -> Type:
    made = Type(f"<{count} x {element}>", element.bits * count)
    made.element, made.count, made.widths = element, count, element.widths * count
    return made


@cache
def struct(members: tuple[Type, ...], packed: bool = False) -> Type:
    made = Type("{ " + ", ".join(member.name for member in members[:8]) + " }")
    offsets, end = [], 0
    for member in members:
        offsets.append(end if packed else end + -end % member.alignment)
        end = offsets[-1] + member.size
    made.alignment = 1 if packed else max((member.alignment for member in members), default=1)
    made.members, made.offsets, made.size = members, tuple(offsets), end + -end % made.alignment
    made.widths = tuple(width for member in members for width in member.widths)
    return made


@cache
def array(element: Type, count: int) -> Type:
    made = Type(f"[{count} x {element}]")
    made.element, made.count, made.members = element, count, (element,) * count
    made.size, made.alignment, made.widths = element.size * count, element.alignment, element.widths * count
    made.offsets = tuple(range(0, made.size, element.size or 1))
    return made


VOID = Type("void")
I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F16, BF16 = Type("half", 16, "f16"), Type("bfloat", 16, "bf16")
F32, F64 = Type("float", 32, "f32"), Type("double", 64, "f64")
NAMED = {each.name: each for each in (VOID, F16, BF16, F32, F64)} | {"metadata": VOID, "ptr": pointer(FLAT)}
