"""Tools for testing kernels: Hypothesis strategies for layouts, and a timer.

Each strategy draws only layouts that are valid for the given shape, target and warps, and shrinks towards the plainest.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gluon.testing.timing import do_bench

if TYPE_CHECKING:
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
    "do_bench",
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


def __getattr__(name: str) -> Any:
    """Loads the strategies on first use, since only they need Hypothesis."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        modules = [import_module(f"{__name__}.{module}") for module in ("tiles", "distributed", "memory")]
    except ModuleNotFoundError as error:
        if error.name != "hypothesis":
            raise
        raise ModuleNotFoundError(f"{__name__}.{name} needs Hypothesis: pip install hypothesis") from None
    return next(getattr(module, name) for module in modules if hasattr(module, name))
