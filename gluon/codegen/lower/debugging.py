"""Printing, assertions and assumptions."""

from __future__ import annotations

from functools import partial

from gluon.codegen.emitter import Emitter
from gluon.codegen.lower.floats import convert
from gluon.codegen.lower.tensor import coordinates
from gluon.codegen.registry import lowers
from gluon.codegen.values import Reg, Tile
from gluon.core.dtypes import DType, float64
from gluon.ir import ops
from gluon.ir.nodes import Op
from gluon.ir.types import TensorType, element


def _formatted(e: Emitter, value: Reg, dtype: DType, is_signed: bool, as_hex: bool) -> tuple[str, Reg]:
    bits = dtype.primitive_bitwidth
    if dtype.is_ptr():
        return "%p", value
    if dtype.is_floating() and not as_hex:
        return "%f", convert(e, [value], dtype, float64)[0]
    is_signed = is_signed and bits > 1 and not as_hex
    number = e.resize(e.bitcast(value, f"i{bits}"), f"i{max(bits, 32)}", is_signed)
    length = "ll" if bits == 64 else ""
    return f"0x%0{max(bits // 4, 1)}{length}x" if as_hex else f"%{length}{'i' if is_signed else 'u'}", number


@lowers(ops.print_)
def _print(e: Emitter, op: Op, tiles: list[Tile]) -> None:
    """One line for each element, from one of the threads that hold it."""
    ids, prefix = [e.program_id(axis) for axis in range(3)], op.attrs["prefix"].replace("%", "%%")
    if not tiles:
        e.when(e.owns(float64), partial(e.printf, f"pid (%u, %u, %u){prefix}\n", ids))
    for number, (value, tile) in enumerate(zip(op.operands, tiles)):
        type = value.type
        shape = type.shape if isinstance(type, TensorType) else ()
        positions = [coordinates(e, type, dim) for dim in range(len(shape))]
        index = ", ".join(f"%{len(str(extent - 1))}u" for extent in shape)
        head = f"pid (%u, %u, %u) idx ({index}){prefix}" + (f"(operand {number}) " if len(tiles) > 1 else "")
        is_signed = not op.attrs["signed"] or bool(op.attrs["signed"][number])
        for i, reg in enumerate(tile):
            format, argument = _formatted(e, reg, element(type), is_signed, op.attrs["hex"])
            e.when(e.owns(type), partial(e.printf, f"{head}{format}\n", [*ids, *(p[i] for p in positions), argument]))


@lowers(ops.assert_)
def _assert(e: Emitter, op: Op, conditions: Tile) -> None:
    e.when(e.not_(e.all_of(*conditions)), lambda: e.fail(op, op.attrs["message"]))


@lowers(ops.assume)
def _assume(e: Emitter, op: Op, condition: Tile) -> None:
    e.call("void", "llvm.assume", condition[0], pure=False)
