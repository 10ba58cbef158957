"""Portable operations that only Triton writes, and what each becomes."""

from gluon.ir import ops
from gluon.ir.builder import Builder
from gluon.ir.declare import op
from gluon.ir.nodes import Op, Value
from gluon.ir.text.registry import translates
from gluon.ir.types import Data, TensorType, Type, element
from gluon.layouts import infer


@op("arith.bitcast", syntax="$x attr-dict : type($x) to type(result)")
def bitcast(x: Data, *, result: Data) -> Type:
    return result


@translates(bitcast)
def _bitcast(b: Builder, op: Op) -> list[Value]:
    return [b(ops.bitcast, op["x"], to=element(op.result.type))]


@op("arith.ceildivsi", syntax="$lhs, $rhs attr-dict : type(result)")
def ceildivsi(lhs: Data, rhs: Data) -> Type:
    return lhs


@translates(ceildivsi)
def _ceildivsi(b: Builder, op: Op) -> list[Value]:
    """Division truncates, which already rounds up a negative quotient."""
    lhs, rhs = op.operands
    zero, rest = b.constant(0, lhs.type), b(ops.remsi, lhs, rhs)
    positive = b(ops.cmpi, b(ops.xori, rest, rhs), zero, predicate="sge")
    short = b(ops.andi, positive, b(ops.cmpi, rest, zero, predicate="ne"))
    return [b(ops.addi, b(ops.divsi, lhs, rhs), b(ops.extui, short, to=element(lhs.type)))]


@op("tt.cat", syntax="$lhs, $rhs attr-dict : type($lhs) -> type(result)")
def cat(lhs: TensorType, rhs: TensorType, *, result: TensorType) -> Type:
    """The elements of both, in any order."""
    return result


@translates(cat)
def _cat(b: Builder, op: Op) -> list[Value]:
    half, whole = op["lhs"].type, op.result.type
    pairs = TensorType(half.dtype, (*half.shape, 2), infer.joined(half.layout, half.shape))
    flat = TensorType(half.dtype, whole.shape, infer.reshaped(pairs.layout, pairs.shape, whole.shape))
    return [b(ops.convert_layout, b(ops.reshape, b(ops.join, *op.operands, result=pairs), result=flat), result=whole)]


@op("ttg.local_barrier", syntax="attr-dict")
def local_barrier() -> None:
    """A barrier that orders only shared memory."""


@translates(local_barrier)
def _barrier(b: Builder, op: Op) -> list[Value]:
    b(ops.barrier)
    return []
