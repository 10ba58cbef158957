"""Hypothesis strategies for layouts, to test a kernel over every layout that it claims to take.

Each strategy draws only layouts that are valid for the given shape, target and warps, and shrinks towards the plainest.
"""

try:
    import hypothesis as _hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gluon.testing needs Hypothesis: pip install hypothesis", name=error.name) from None

from gluon.testing.distributed import (
    blocked_layouts,
    distributed_layouts,
    dot_operand_layouts,
    linear_layouts,
    mma_layouts,
    slice_layouts,
)
from gluon.testing.memory import (
    nvmma_shared_layouts,
    padded_layouts,
    shared_layouts,
    shared_linear_layouts,
    swizzled_layouts,
    tensor_memory_layouts,
    tensor_memory_scales_layouts,
    tmem_register_layouts,
)
from gluon.testing.tiles import cga_layouts, shapes

__all__ = [
    "blocked_layouts",
    "cga_layouts",
    "distributed_layouts",
    "dot_operand_layouts",
    "linear_layouts",
    "mma_layouts",
    "nvmma_shared_layouts",
    "padded_layouts",
    "shapes",
    "shared_layouts",
    "shared_linear_layouts",
    "slice_layouts",
    "swizzled_layouts",
    "tensor_memory_layouts",
    "tensor_memory_scales_layouts",
    "tmem_register_layouts",
]
