"""Whether to compute a product's operand, such as dequantized weights, in the operand's own layout.

The tiles that it comes from lie in shared memory already, since they are staged. Reading them from there in that layout
saves a second trip through shared memory, but the reads may be narrow, and several warps may repeat the arithmetic.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from math import prod

from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import Trait
from gluon.ir.nodes import Op, Value
from gluon.ir.queries import is_pure
from gluon.ir.types import TensorType
from gluon.layouts import gf2
from gluon.layouts.access import VECTOR_BYTES
from gluon.layouts.base import DistributedLayout
from gluon.layouts.linear import dim_shift
from gluon.passes.layout.auto_layouts import across, is_open
from gluon.passes.layout.costs import INSTRUCTION, ROUND


def _held(type: TensorType, layout: DistributedLayout) -> list[int]:
    return gf2.independent(layout.linear(type.shape)["register"])


def _reads(type: TensorType, layout: DistributedLayout, dim: int) -> int:
    """From a buffer in which `dim` is contiguous. A matrix of 16 bits is read 16 bytes at a time either way."""
    registers, width, most = _held(type, layout), 1, VECTOR_BYTES // type.dtype.itemsize
    while width < most and width << dim_shift(type.shape, dim) in registers:
        width *= 2
    return -(-(1 << len(registers)) // (most if type.dtype.itemsize == 2 else width))


def pays_in_place(
    operand: Value, layout: DistributedLayout, staged: Mapping[Op, int], cheap: Container[Value], site: Site
) -> bool:
    """`staged` has the contiguous dimension of each load that goes through shared memory."""
    threads, pending, seen = site.num_warps * site.target.warp_size, [(operand, layout)], set()
    extra, computes = 0.0, False
    while pending:
        value, wanted = pending.pop()
        if value in seen or value in cheap or not is_open(value):
            continue
        seen.add(value)
        op, share = value.op, prod(value.type.shape) / threads
        try:
            held = 1 << len(_held(value.type, wanted))
        except CompilationError:
            return False
        if op is not None and op in staged:
            extra += INSTRUCTION * (_reads(value.type, wanted, staged[op]) - share * value.type.dtype.itemsize / 16)
        elif op is not None and op.kind is ops.convert_layout:  # only room for a conversion
            pending.append((op.operands[0], wanted))
        elif op is None or not is_pure(op) or not (op.kind.layouts or op.kind.traits & Trait.SAME_RESULTS):
            return False
        elif source := across(op, False, wanted) if op.kind.layouts else wanted:
            extra += (held - share) * (not op.kind.traits & Trait.MOVES)
            computes |= not op.kind.traits & Trait.MOVES
            pending += [(tile, source) for tile in op.operands]
        else:
            return False
    moved = (prod(operand.type.shape) / threads + (1 << len(_held(operand.type, layout)))) * operand.type.dtype.itemsize
    return computes and extra < INSTRUCTION * moved / 16 + 2 * ROUND
