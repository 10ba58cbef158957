"""Operations that only Triton's optimizer writes. It spells `make_tensor_descriptor` out in four of them."""

from gluon.core.dtypes import DType, int64
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.builder import Builder
from gluon.ir.declare import op
from gluon.ir.nodes import Op, Value
from gluon.ir.text import translates
from gluon.ir.types import DescriptorType, Type


@op("ttg.global_scratch_alloc", syntax="attr-dict : type(result)")
def global_scratch_alloc(*, nbytes: int, alignment: int, result: DType) -> Type:
    """Room for a descriptor. Ours find their own, so nothing uses this once the text is read."""
    return result


@op(
    "ttng.tensormap_create",
    needs="tma",
    syntax="$address, $base, [$box], [$extents], [$strides], [$steps] attr-dict : signature",
)
def tensormap_create(
    address: DType,
    base: DType,
    box: list[DType],
    extents: list[DType],
    strides: list[DType],
    steps: list[DType],
    *,
    elem_type: int,
    interleave_layout: int,
    swizzle_mode: int,
    fill_mode: int,
) -> None:
    """The fastest dimension comes first. Its stride is left out, and the others count bytes."""
    if interleave_layout:
        raise CompilationError("interleaved tensor maps are not supported")


@op("ttng.tensormap_fenceproxy_acquire", needs="tma", syntax="$address attr-dict : type($address)")
def tensormap_acquire(address: DType) -> None: ...


@op("ttng.reinterpret_tensor_descriptor", needs="tma", syntax="$address attr-dict : type($address) to type(result)")
def reinterpret_descriptor(address: DType, *, result: DescriptorType) -> Type:
    return result


@translates(tensormap_acquire)
def _drop(b: Builder, op: Op) -> list[Value]:
    return []


@translates(reinterpret_descriptor)
def _make_descriptor(b: Builder, op: Op) -> list[Value]:
    """The descriptor's type already says what the map's box, element type and swizzle are."""
    made = (old for old in reversed(b.block.ops) if old.kind is tensormap_create and old["address"] is op["address"])
    create = next(made, None)
    if create is None:
        raise CompilationError("only a tensor map that was created earlier in the same block can become a descriptor")
    if any(step.op is None or step.op.attrs.get("value") != 1 for step in create["steps"]):
        raise CompilationError("tensor maps that skip elements are not supported")
    b.block.ops.remove(create)
    itemsize = b.constant(op.result.type.dtype.itemsize, int64)
    strides = [*(b(ops.divsi, stride, itemsize) for stride in reversed(create["strides"])), b.constant(1, int64)]
    padding = "nan" if create.attrs["fill_mode"] else "zero"
    extents = create["extents"][::-1]
    return [b(ops.make_tensor_descriptor, create["base"], extents, strides, padding=padding, result=op.result.type)]
