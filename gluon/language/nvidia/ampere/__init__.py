"""Builtins for sm_80 and later: `mma_v2`, asynchronous copies and mbarriers."""

from __future__ import annotations

from gluon.core.dtypes import float32
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.language import expect
from gluon.language.collectives import matmul_operands
from gluon.language.context import current, emit
from gluon.language.nvidia.ampere import async_copy, mbarrier
from gluon.language.values import tensor
from gluon.layouts import NVMMADistributedLayout

__all__ = ["async_copy", "mbarrier", "mma_v2"]


def mma_v2(a: tensor, b: tensor, acc: tensor, input_precision: str | None = None) -> tensor:
    """`a @ b + acc` on tensor cores, from registers. fp32 operands are rounded toward zero to tf32."""
    current().builder.site.target.require("mma_v2", "mma_v2")
    a, b, acc = matmul_operands("mma_v2", a, b, acc)
    layout = acc.handle.type.layout
    if not isinstance(layout, NVMMADistributedLayout) or layout.version[0] != 2:
        raise CompilationError(
            f"the accumulator of mma_v2 needs an NVMMADistributedLayout of version [2, 0], not {layout}"
        )
    precision = expect.string(input_precision or "tf32", "`input_precision`").lower()
    if a.dtype is float32 and precision != "tf32":
        raise CompilationError(
            f'tensor cores multiply fp32 with input_precision="tf32" only, not {precision!r}', "gl.dot_fma is exact"
        )
    return tensor(emit(ops.dot, a.handle, b.handle, acc.handle, input_precision=precision), acc.dtype)
