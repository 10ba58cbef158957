"""LLVM's instructions without effects: arithmetic, comparisons, casts, addresses, vectors and aggregates."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from gluon_runtime.emulator.amdgpu.decoder import Decoder
from gluon_runtime.emulator.amdgpu.emitter import Formula
from gluon_runtime.emulator.amdgpu.registry import instruction
from gluon_runtime.emulator.amdgpu.syntax import Cursor
from gluon_runtime.emulator.amdgpu.types import F32, I1, I64, Type, Unsupported, Value, integer, vector
from gluon_runtime.emulator.core import floats
from gluon_runtime.emulator.core.code import Flow
from gluon_runtime.emulator.core.registers import DTYPES, bits_type


def _divisor(b: np.ndarray) -> np.ndarray:
    """Idle lanes compute too, on whatever they hold."""
    return np.where(b == 0, 1, b)


def _signed_quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    b = _divisor(b)
    floor = a // b
    return floor + ((floor * b != a) & ((a < 0) != (b < 0)))


def _shift_amount(b: np.ndarray) -> np.ndarray:
    return b & 0xFFF if b.dtype == object else b


_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
INTEGER: dict[str, Formula] = _BITWISE | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "shl": np.left_shift,
    "lshr": np.right_shift,
    "ashr": np.right_shift,
    "udiv": lambda a, b: a // _divisor(b),
    "urem": lambda a, b: a % _divisor(b),
    "sdiv": _signed_quotient,
    "srem": lambda a, b: a - _signed_quotient(a, b) * b,
}
_SHIFTS = ("shl", "lshr", "ashr")
FLOAT: dict[str, Formula] = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "frem": np.fmod,
}
_COMPARISONS: dict[str, Formula] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ORDERED: dict[str, Formula] = {f"o{name}": _COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")} | {
    "one": lambda a, b: (a < b) | (a > b),
    "ord": lambda a, b: (a == a) & (b == b),
    "une": np.not_equal,
    "false": lambda a, b: np.zeros(len(a), bool),
}
_OPPOSITES = {"ueq": "one", "ult": "oge", "ule": "ogt", "ugt": "ole", "uge": "olt", "uno": "ord", "true": "false"}


def _two(d: Decoder, cursor: Cursor) -> list[Value]:
    type = cursor.type()
    first = d.value(cursor, type)
    cursor.accept(type.name)  # constant expressions repeat it
    return [first, d.value(cursor, type)]


def integer_op(d: Decoder, opcode: str, args: Sequence[Value]) -> Value:
    type, formula = args[0].type, INTEGER[opcode]
    if opcode in _BITWISE and type.element.bits <= 64:
        kind = type.element.kind
        return d.map_as(formula, type, kind, args, (kind, kind), Flow.BITS)
    if opcode in _SHIFTS and type.element.is_odd:
        formula = lambda a, b: INTEGER[opcode](a, _shift_amount(b))  # noqa: E731
    flow = Flow.BITS if opcode in _SHIFTS or opcode in _BITWISE or opcode == "mul" else Flow.WHOLE
    return d.map(formula, type, args, opcode in ("ashr", "sdiv", "srem"), flow)


@instruction(*INTEGER)
def _integer(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    return integer_op(d, opcode, _two(d, cursor))


def flushing(formula: Formula) -> Formula:
    return lambda *args: floats.flush(np.asarray(formula(*map(floats.flush, args)), np.float32))


def float_op(d: Decoder, formula: Formula, args: Sequence[Value]) -> Value:
    type = args[0].type
    return d.map(flushing(formula) if d.flush_denormals and type.element is F32 else formula, type, args)


@instruction(*FLOAT)
def _float(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    return float_op(d, FLOAT[opcode], _two(d, cursor))


def on_sign_bit(d: Decoder, formula: Formula, args: Sequence[Value]) -> Value:
    """`formula(sign, *bits)`, which leaves NaNs' payloads alone."""
    type, element = args[0].type, args[0].type.element
    kind = element.unsigned
    return d.map_as(partial(formula, 1 << element.bits - 1), type, kind, args, [kind] * len(args), Flow.BITS)


@instruction("fneg")
def _negate(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    return on_sign_bit(d, np.bitwise_xor, [d.operand(cursor)])


@instruction("icmp")
def _compare_integers(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    cursor.accept("samesign")
    predicate, args = cursor.next(), _two(d, cursor)
    return d.map(_COMPARISONS[predicate[-2:]], args[0].type.like(I1), args, predicate[0] == "s")


@instruction("fcmp")
def _compare_floats(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    while (predicate := cursor.next()) not in _ORDERED and predicate not in _OPPOSITES:
        pass
    args = _two(d, cursor)
    formula = _ORDERED.get(predicate) or (lambda a, b: ~_ORDERED[_OPPOSITES[predicate]](a, b))
    return d.map(formula, args[0].type.like(I1), args)


def select(d: Decoder, condition: Value, yes: Value, no: Value) -> Value:
    each = len(yes.registers) // len(condition.registers)
    results = []
    for at, (a, b) in enumerate(zip(yes.registers, no.registers)):
        kind = bits_type(a)
        operands = [("pred", condition.registers[at // each]), (kind, a), (kind, b)]
        results.append(a if a == b else d.compute(np.where, kind, operands, Flow.COPY))
        if a & 3 == 3 and a != b:
            d.derives[results[-1]] = [a, b]
    return Value(yes.type, tuple(results))


@instruction("select")
def _select(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    return select(d, d.operand(cursor), d.operand(cursor), d.operand(cursor))


@instruction("freeze")
def _freeze(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    return d.operand(cursor)


# Casts


def _same(x: np.ndarray) -> np.ndarray:
    return x


def resize(d: Decoder, value: Value, type: Type, signed: bool = False) -> Value:
    source, target = value.type.element, type.element
    if source.bits == target.bits:
        return Value(type, value.registers)
    if source is I1 and not target.is_odd:
        formula = np.negative if signed else _same
        return d.map_as(lambda x: formula(x), type, target.signed, [value], ["s8"], Flow.BITS)
    if target is I1 and not source.is_odd:
        return d.map_as(lambda x: x & 1, type, "u8", [value], [source.kind], Flow.BITS)
    return d.map(_same, type, [value], signed, Flow.BITS)


def to_integer(x: np.ndarray, bits: int, signed: bool) -> np.ndarray:
    """Truncate, saturate and turn NaN into zero, as the hardware does."""
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    wide = np.nan_to_num(x.astype(np.float64))
    whole = np.clip(wide, low, high).astype(np.int64 if signed else np.uint64)
    return np.where(wide >= high, whole.dtype.type(high), whole)


def _from_integer(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.name != "bfloat16":
        return x.astype(dtype)
    return floats.narrow(x.astype(np.float64), dtype)


def _cast_operands(d: Decoder, cursor: Cursor) -> tuple[Value, Type]:
    return d.operand(cursor), cursor.type()


@instruction("trunc", "zext", "sext", "ptrtoint", "ptrtoaddr", "inttoptr")
def _resize(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    return resize(d, *_cast_operands(d, cursor), opcode == "sext")


@instruction("bitcast")
def _bitcast(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    return d.bitcast(*_cast_operands(d, cursor))


@instruction("addrspacecast")
def _change_space(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    value, type = _cast_operands(d, cursor)
    if value.type.bits != type.bits:
        raise Unsupported("flat pointers to LDS or to private memory")
    return Value(type, value.registers)


@instruction("fpext", "fptrunc")
def _float_to_float(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    value, type = _cast_operands(d, cursor)
    return d.map(_same if opcode == "fpext" else partial(floats.narrow, dtype=DTYPES[type.element.kind]), type, [value])


@instruction("fptosi", "fptoui")
def _float_to_integer(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    value, type = _cast_operands(d, cursor)
    signed, bits = opcode == "fptosi", min(max(type.element.bits, 32), 64)
    wide = d.map(partial(to_integer, bits=bits, signed=signed), type.like(integer(32 if bits == 32 else 64)), [value])
    return resize(d, wide, type, signed)


@instruction("sitofp", "uitofp")
def _integer_to_float(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    value, type = _cast_operands(d, cursor)
    signed = opcode == "sitofp"
    if value.type.element.is_odd and value.type.element.bits < 64:
        value = resize(d, value, type.like(I64), signed)
    return d.map(partial(_from_integer, dtype=DTYPES[type.element.kind]), type, [value], signed)


# Addresses


def _advance(stride: int, kind: str) -> Formula:
    dtype = DTYPES[kind]
    return lambda base, index: base + np.multiply(index, stride, dtype=dtype, casting="unsafe")


@instruction("getelementptr")
def _address(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    inner: Type = cursor.type()
    address = d.operand(cursor)
    pointer, roots, first = address.type.element, address.registers, True
    if pointer.is_odd:
        raise Unsupported("arithmetic on buffer resources")
    while cursor.peek()[:1] not in ("", ")", "!"):
        index = d.operand(cursor)
        stride = inner.size if first else inner.element.size
        if not first and inner.element is inner:
            field = d.immediate(index)
            index, inner, stride = d.constant(I64, inner.offsets[field]), inner.members[field], 1
        elif not first:
            inner = inner.element
        first = False
        if index.type.element.is_odd:
            index = resize(d, index, index.type.like(I64), signed=True)
        type = index.type.like(pointer) if index.type.count > address.type.count else address.type
        formula, kinds = _advance(stride, pointer.signed), [pointer.signed, index.type.element.signed]
        if index.type.count == 1 and index.register in d.known:
            index = d.constant(integer(pointer.bits), d.immediate(index, signed=True) * stride)
            if not d.known[index.register]:
                continue
            formula, kinds = np.add, [pointer.signed] * 2
        elif stride == 1 and index.type.element.bits <= pointer.bits:
            formula = np.add
        address = d.map_as(formula, type, pointer.signed, [address, index], kinds, Flow.WHOLE)
    for at, register in enumerate(address.registers):
        if register & 3 == 3 and register not in roots and register not in d.known:
            d.derives[register] = [roots[at % len(roots)]]
    return address


# Vectors and aggregates


def _is_index(d: Decoder, index: Value, number: int) -> Value:
    return d.map(lambda x: x == number, I1, [index])


def join(type: Type, parts: Sequence[Value]) -> Value:
    return Value(type, tuple(register for part in parts for register in part.registers))


@instruction("extractelement")
def _extract_element(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    source, index = d.operand(cursor), d.operand(cursor)
    if index.register in d.known:
        element = source.type.element
        step = len(element.widths)
        at = d.known[index.register] % source.type.count * step
        return Value(element, source.registers[at : at + step])
    result, *others = source.elements()
    for number, other in enumerate(others, 1):
        result = select(d, _is_index(d, index, number), other, result)
    return result


@instruction("insertelement")
def _insert_element(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    (type, registers), new, index = d.operand(cursor), d.operand(cursor), d.operand(cursor)
    if index.register in d.known:
        at = d.known[index.register] % type.count * len(new.registers)
        return Value(type, registers[:at] + new.registers + registers[at + len(new.registers) :])
    elements = Value(type, registers).elements()
    return join(type, [select(d, _is_index(d, index, number), new, old) for number, old in enumerate(elements)])


@instruction("shufflevector")
def _shuffle(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    first, second, mask = d.operand(cursor), d.operand(cursor), d.operand(cursor)
    element, pool = first.type.element, first.registers + second.registers
    step = len(element.widths)
    picked = [pool[d.known[index] * step + word] for index in mask.registers for word in range(step)]
    return Value(vector(element, mask.type.count), tuple(picked))


def _member(type: Type, cursor: Cursor) -> tuple[Type, int]:
    """The member that some indices name, and the place of its first register."""
    at = 0
    while cursor.peek().isdigit():
        index = int(cursor.next())
        at += sum(len(member.widths) for member in type.members[:index])
        type = type.members[index]
    return type, at


@instruction("extractvalue")
def _extract_value(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    source = d.operand(cursor)
    type, at = _member(source.type, cursor)
    return Value(type, source.registers[at : at + len(type.widths)])


@instruction("insertvalue")
def _insert_value(d: Decoder, opcode: str, cursor: Cursor) -> Value:
    (type, registers), new = d.operand(cursor), d.operand(cursor)
    _, at = _member(type, cursor)
    return Value(type, registers[:at] + new.registers + registers[at + len(new.registers) :])
