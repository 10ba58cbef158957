"""Typed LLVM instructions that fold as they are emitted, because LLVM's time grows with what it is given."""

from __future__ import annotations

from collections.abc import Sequence

from gluon.codegen.function import FunctionText
from gluon.codegen.values import (
    FALSE,
    TRUE,
    Reg,
    Tile,
    bit_width,
    const,
    encoded,
    signed,
    vector_parts,
    vector_type,
)

Operand = Reg | int


def _known(reg: Reg) -> int:
    return reg.bits & (1 << bit_width(reg.type)) - 1


def _range_bits(low: int, most: int) -> int:
    """The bits of multiples of `low`, a power of two, up to `most`."""
    return (1 << most.bit_length()) - 1 & -low


class Instructions(FunctionText):
    def binary(self, opcode: str, a: Reg, b: Reg, bits: int = -1) -> Reg:
        reg = self.pure(a.type, f"{opcode} {a}, {b.name}", a, b)
        reg.bits &= bits
        return reg

    @staticmethod
    def _ordered(a: Reg, b: Operand) -> tuple[Reg, Reg]:
        """A constant comes second."""
        b = const(a.type, b) if isinstance(b, int) else b
        return (b, a) if a.const is not None else (a, b)

    def add(self, a: Reg, other: Operand) -> Reg:
        """Keeps constants outermost, so that the elements of a tile share the sum of their variable parts."""
        a, b = self._ordered(a, other)
        if a.const is not None and b.const is not None:
            return encoded(a.type, a.const + b.const)
        if b.const is not None:
            return self._displace(a.base, a.offset + b.const)
        return self._displace(self._sum(a.base, b.base), a.offset + b.offset)

    def _sum(self, a: Reg, b: Reg) -> Reg:
        x, y = _known(a), _known(b)
        if not x & y:
            return self.binary("or disjoint", a, b, x | y)
        return self.binary("add", a, b, _range_bits((x | y) & -(x | y), x + y))

    def _displace(self, base: Reg, offset: int) -> Reg:
        offset = signed(offset, bit_width(base.type))
        if not offset:
            return base
        reg = self._sum(base, const(base.type, offset))
        reg.base, reg.offset = base, offset
        return reg

    def sub(self, a: Reg, other: Operand) -> Reg:
        b = const(a.type, other) if isinstance(other, int) else other
        if b.const is not None:
            return self.add(a, -b.const)
        return self.add(self.binary("sub", a.base, b.base), a.offset - b.offset)

    def mul(self, a: Reg, other: Operand) -> Reg:
        a, b = self._ordered(a, other)
        if b.const is not None:
            if a.const is not None:
                return encoded(a.type, a.const * b.const)
            if b.const in (0, 1):
                return a if b.const else b
            if a.offset:
                return self.add(self.mul(a.base, b), a.offset * b.const)
            if not b.const & b.const - 1:
                return self.binary("shl", a, const(a.type, b.const.bit_length() - 1), _known(a) * b.const)
        x, y = _known(a), _known(b)
        return self.binary("mul", a, b, _range_bits((x & -x) * (y & -y), x * y))

    def shl(self, a: Reg, by: Operand) -> Reg:
        amount = by if isinstance(by, int) else by.const
        if amount is None or amount >= bit_width(a.type):
            return self.binary("shl", a, const(a.type, by) if isinstance(by, int) else by)
        return self.mul(a, 1 << amount)

    def lshr(self, a: Reg, by: Operand) -> Reg:
        b = const(a.type, by) if isinstance(by, int) else by
        if b.const is None:
            return self.binary("lshr", a, b)
        if a.const is not None or not _known(a) >> b.const:
            return const(a.type, _known(a) >> b.const)
        return self.binary("lshr", a, b, _known(a) >> b.const) if b.const else a

    def and_(self, a: Reg, other: Operand) -> Reg:
        a, b = self._ordered(a, other)
        bits = _known(a) & _known(b)
        if not bits or a.const is not None:
            return const(a.type, bits)
        if a is b or (b.const is not None and bits == _known(a)):
            return a
        return self.binary("and", a, b, bits)

    def or_(self, a: Reg, other: Operand) -> Reg:
        a, b = self._ordered(a, other)
        bits = _known(a) | _known(b)
        if b.const is not None and (a.const is not None or bits == b.const):
            return const(a.type, bits)
        return a if b.const == 0 or a is b else self.binary("or", a, b, bits)

    def xor(self, a: Reg, other: Operand) -> Reg:
        """Adds the bits that cannot collide, since an address can take a sum as an immediate."""
        a, b = self._ordered(a, other)
        overlap = _known(a) & _known(b)
        if not overlap:
            return self.add(a, b)
        if b.const is None:
            return self.binary("xor", a, b, _known(a) | _known(b))
        if a.const is not None:
            return const(a.type, a.const ^ b.const)
        return self.add(self.binary("xor", a, const(a.type, overlap), _known(a)), b.const ^ overlap)

    def not_(self, a: Reg) -> Reg:
        return self.xor(a, TRUE)

    def all_of(self, *conditions: Reg | None) -> Reg:
        result = TRUE
        for condition in conditions:
            result = result if condition is None else self.and_(result, condition)
        return result

    def compare(self, predicate: str, a: Reg, other: Operand) -> Reg:
        b = const(a.type, other) if isinstance(other, int) else other
        if predicate in ("eq", "ne") and b.const is not None and (a.const is not None or b.const & ~_known(a)):
            return TRUE if (a.const == b.const) == (predicate == "eq") else FALSE
        return self.pure("i1", f"icmp {predicate} {a}, {b.name}", a, b)

    def fcompare(self, predicate: str, a: Reg, b: Reg) -> Reg:
        return self.pure("i1", f"fcmp {predicate} {a}, {b.name}", a, b)

    def select(self, condition: Reg, a: Reg, b: Reg) -> Reg:
        if condition.const is not None or a is b:
            return b if condition is FALSE else a
        reg = self.pure(a.type, f"select {condition}, {a}, {b}", condition, a, b)
        reg.bits = a.bits | b.bits
        return reg

    def cast(self, opcode: str, a: Reg, type: str) -> Reg:
        return a if a.type == type else self.pure(type, f"{opcode} {a} to {type}", a)

    def resize(self, a: Reg, type: str, is_signed: bool = False) -> Reg:
        """An integer at another width."""
        if a.type == type:
            return a
        old, new = bit_width(a.type), bit_width(type)
        if a.const is not None:
            return encoded(type, signed(a.const, old) if is_signed else a.const)
        if a.offset > 0 and not _known(a.base) & a.offset:  # no carry, so the constant can stay outermost
            return self.add(self.resize(a.base, type, is_signed), a.offset)
        is_signed = is_signed and bool(_known(a) >> old - 1)
        reg = self.cast("trunc" if new < old else "sext" if is_signed else "zext", a, type)
        reg.bits = signed(a.bits, old) if is_signed else _known(a)
        return reg

    def bitcast(self, a: Reg, type: str) -> Reg:
        """Between any two types of one size."""
        if a.origin and a.origin[1] < 0:
            a = a.origin[0]
        if a.type == type:
            return a
        if a.const is not None and type[0] not in "<p":
            return encoded(type, a.const)
        if (a.type[0] == "p") != (type[0] == "p"):
            number = f"i{bit_width(type)}"
            if a.type[0] == "p":
                return self.bitcast(self.cast("ptrtoint", a, number), type)
            return self.cast("inttoptr", self.bitcast(a, number), type)
        reg = self.cast("bitcast", a, type)
        reg.origin = (a, -1)
        return reg

    def advance(self, pointer: Reg, offset: Reg, itemsize: int = 1) -> Reg:
        """`pointer` plus `offset` elements. Like `add`, it keeps the constant outermost."""
        offset = self.resize(offset, f"i{bit_width(pointer.type)}", True)
        base, constant = pointer.base, pointer.offset
        if offset.const is not None:
            constant += signed(offset.const, bit_width(offset.type)) * itemsize
        else:
            base = self.pure(base.type, f"getelementptr [{itemsize} x i8], {base}, {offset.base}", base, offset.base)
            constant += offset.offset * itemsize
        if not constant:
            return base
        reg = self.pure(base.type, f"getelementptr i8, {base}, {offset.type} {constant}", base)
        reg.base, reg.offset = base, constant
        return reg

    # Vectors and words

    def vector(self, elements: Sequence[Reg]) -> Reg:
        first = elements[0]
        if len(elements) == 1:
            return first
        type = vector_type(len(elements), first.type)
        whole = first.origin[0] if first.origin else first
        if whole.type == type and all(element.origin == (whole, i) for i, element in enumerate(elements)):
            return whole
        reg = Reg(type, "poison")
        for index, element in enumerate(elements):
            reg = self.pure(type, f"insertelement {reg}, {element}, i32 {index}", reg, element)
        return reg

    def elements(self, vector: Reg) -> Tile:
        count, type = vector_parts(vector.type)
        if count == 1:
            return [vector]
        elements = [self.pure(type, f"extractelement {vector}, i32 {index}", vector) for index in range(count)]
        for index, element in enumerate(elements):
            element.origin = (vector, index)
        return elements

    def pack(self, elements: Sequence[Reg], word: int = 32) -> Tile:
        """Integers of `word` bits, or one narrower integer, that hold the elements in order. Booleans take a byte."""
        if elements[0].type == "i1":
            elements = [self.resize(element, "i8") for element in elements]
        width = bit_width(elements[0].type)
        if width > word:
            return [part for e in elements for part in self.elements(self.bitcast(e, f"<{width // word} x i{word}>"))]
        step = min(word // width, len(elements))
        return [self._word(elements[start : start + step], width) for start in range(0, len(elements), step)]

    def _word(self, elements: Sequence[Reg], width: int) -> Reg:
        type = f"i{width * len(elements)}"
        if all(element.const is not None for element in elements):
            return encoded(type, sum((element.const or 0) << width * i for i, element in enumerate(elements)))
        return self.bitcast(self.vector(elements), type)

    def unpack(self, words: Sequence[Reg], type: str) -> Tile:
        """The inverse of `pack`."""
        if type == "i1":
            return [self.resize(byte, "i1") for byte in self.unpack(words, "i8")]
        word, width = bit_width(words[0].type), bit_width(type)
        if width > word:
            step = width // word
            return [self.bitcast(self.vector(words[i : i + step]), type) for i in range(0, len(words), step)]
        return [e for w in words for e in self.elements(self.bitcast(w, vector_type(word // width, type)))]

    def load(self, type: str, pointer: Reg) -> Reg:
        """From an address aligned to the size of `type`."""
        return self.effect(type, f"load {type}, {pointer}, align {bit_width(type) // 8}", pointer)

    def store(self, value: Reg, pointer: Reg) -> None:
        self.effect("void", f"store {value}, {pointer}, align {bit_width(value.type) // 8}", value, pointer)

    def store_when(self, condition: Reg, stores: Sequence[tuple[Reg, Reg]]) -> None:
        """Each is a value and a pointer."""

        def body() -> None:
            for value, pointer in stores:
                self.store(value, pointer)

        self.when(condition, body)

    def linear(self, columns: Sequence[int], index: Reg) -> Reg:
        """A GF(2) matrix times a run-time index: a mask and a shift for each diagonal."""
        diagonals: dict[int, int] = {}
        for bit, column in enumerate(columns):
            for row in range(column.bit_length()):
                if column >> row & 1:
                    diagonals[row - bit] = diagonals.get(row - bit, 0) | 1 << bit
        result = const(index.type, 0)
        for shift, mask in sorted(diagonals.items()):
            part = self.and_(index, mask)
            result = self.xor(result, self.shl(part, shift) if shift >= 0 else self.lshr(part, -shift))
        return result
