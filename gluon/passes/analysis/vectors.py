"""How many of a thread's registers one access to global memory can take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gluon.ir import ops
from gluon.ir.nodes import Value
from gluon.ir.types import TensorType
from gluon.layouts import gf2
from gluon.layouts.linear import dim_shift
from gluon.passes.analysis.axis import ANY, AxisInfo, aligned_run, run_alignment

MOST_ELEMENTS_TRIED = 64  # of a thread; beyond that, code for two widths costs more than it saves
Facts = Mapping[Value, AxisInfo]


def _register_run(type: object) -> tuple[int, int]:
    """A dimension, and how many consecutive registers are neighbours along it."""
    if not isinstance(type, TensorType):
        return 0, 1
    linear = type.linear
    registers = gf2.independent(linear["register"])
    for dim, extent in enumerate(type.shape):
        first = 1 << dim_shift(type.shape, dim)
        if extent > 1 and registers[:1] == [first]:
            bits = 0
            while bits < len(registers) and registers[bits] == first << bits and not extent % (2 << bits):
                bits += 1
            # A base that overlaps the run would put its elements in another order for some threads.
            others = gf2.union((*registers[bits:], *linear["lane"], *linear["warp"], *linear["block"])) // first
            return dim, min(1 << bits, others & -others or ANY)
    return 0, 1


def vector_width(ptr: Value, mask: Value | None, facts: Facts) -> int:
    dim, run = _register_run(ptr.type)
    return min(run, aligned_run(ptr.type, facts[ptr], dim), facts[mask].constancy[dim] if mask else ANY)


def equal_bits(shape: Sequence[int], info: AxisInfo) -> int:
    """The bits of a flat index on which the value does not depend."""
    return gf2.union(run - 1 << dim_shift(shape, dim) for dim, run in enumerate(info.constancy))


def hoped_width(ptr: Value, mask: Value | None, facts: Facts) -> int:
    dim, run = _register_run(ptr.type)
    width = min(run, facts[ptr].contiguity[dim], flips_once(mask, dim, facts, False) if mask else ANY)
    shift = _shift(ptr, dim, width, facts)
    return shift & -shift if shift else width


def _shift(value: Value, dim: int, width: int, facts: Facts, depth: int = 8) -> int | None:
    """How many elements past a multiple of `width` each run starts, if that is known, as for a stencil's neighbours."""
    op, info = value.op, facts[value]
    if info.constant is not None:
        return info.constant % width
    if run_alignment(value.type, info, dim if isinstance(value.type, TensorType) else 0, width) >= width:
        return 0
    if op is None or not depth:
        return None
    if op.kind in (ops.addi, ops.addptr, ops.subi):
        first, second = (_shift(operand, dim, width, facts, depth - 1) for operand in op.operands)
        sign = -1 if op.kind is ops.subi else 1
        return None if first is None or second is None else (first + sign * second) % width
    if op.kind is ops.expand_dims and op.attrs["axis"] != dim:
        return _shift(op.operands[0], dim - (op.attrs["axis"] < dim), width, facts, depth)
    is_same = op.kind in (ops.broadcast, ops.splat, ops.extsi)
    return _shift(op.operands[0], dim, width, facts, depth) if is_same else None


def monotonic_width(ptr: Value, mask: Value, facts: Facts) -> int:
    return flips_once(mask, _register_run(ptr.type)[0], facts, True)


def flips_once(mask: Value, dim: int, facts: Facts, surely: bool) -> int:
    """The length of the runs in which the mask changes at most once: `surely`, or unless an index wraps in them."""
    op, run = mask.op, 1
    if op is None:
        pass
    elif op.kind in (ops.broadcast, ops.convert_layout):
        run = flips_once(op.operands[0], dim, facts, surely)
    elif op.kind is ops.expand_dims and op.attrs["axis"] != dim:
        run = flips_once(op.operands[0], dim - (op.attrs["axis"] < dim), facts, surely)
    elif op.kind in (ops.andi, ops.cmpi):
        varying, steady = sorted(op.operands, key=lambda value: facts[value].constancy[dim])
        if op.kind is ops.andi:
            run = flips_once(varying, dim, facts, surely)
        elif op.attrs["predicate"][0] == "s":  # unsigned indices often wrap on purpose
            run = aligned_run(varying.type, facts[varying], dim) if surely else facts[varying].contiguity[dim]
        run = min(run, facts[steady].constancy[dim])
    return max(run, facts[mask].constancy[dim])
