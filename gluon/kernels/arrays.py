"""Reading and allocating the arrays of any library. `describe` and `empty` also take torch's fake tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import gluon
from gluon.kernels.lengths import Sketch
from gluon.kernels.replays import allocated
from gluon_runtime.arrays import TORCH, dense_strides, library_of
from gluon_runtime.elements import ITEMSIZE, element_type, library_name

ALIGNMENT = 16  # bytes: what TMA and the widest loads need
WORKSPACE_LIMIT = 256 << 20  # bytes

dtype_name = cache(element_type)


class Array(NamedTuple):
    """What a kernel's choice depends on. It holds no address, so it can be the key of a cached plan."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str  # "fp16"
    aligned: bool  # whether the first element lies at a multiple of ALIGNMENT

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def addressable(self) -> bool:
        """Whether TMA and vector loads can read it: the last axis is contiguous, and every row is aligned."""
        *outer, inner = self.strides
        rows_fit = all(stride >= 0 and stride * self.itemsize % ALIGNMENT == 0 for stride in outer)
        return self.aligned and inner == 1 and rows_fit


def describe(array: Any, name: str = "an argument") -> Array:
    """The shape, strides, dtype and alignment of `array`. Errors call it `name`."""
    library = library_of(array)
    if library is None:
        raise TypeError(f"{name} must be an array of NumPy, torch, CuPy or JAX, not {type(array).__name__}")
    if is_fake(array):
        return Array(array.shape, array.stride(), dtype_name(array.dtype), True)
    address, dtype, shape, strides = library.glance(array)
    return Array((*shape,), strides, dtype, not address % ALIGNMENT)


def is_fake(array: Any) -> bool:
    """Whether torch is only tracing: then there is no memory, and extents may be symbols."""
    return hasattr(array, "fake_mode")


def is_torch(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _allocate(like: Any, shape: Sequence[int], dtype: str) -> Any:
    if type(like) is Sketch:
        return Sketch(-ALIGNMENT, dtype, (*shape,), dense_strides(shape), like.place)
    if library_of(like) is TORCH:  # a fake's extents may be symbols, which must stay so
        return like.new_empty(shape, dtype=torch_dtype(dtype))
    return gluon.empty_like(like, shape, dtype)


def empty(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """A new row-major array of the library of `like`, on its device."""
    return allocated(_allocate(like, shape, dtype))


def zeros(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """The same, filled with zeros. A call that needs one is never replayed."""
    array = _allocate(like, shape, dtype)
    if hasattr(array, "zero_"):
        array.zero_()
    elif hasattr(array, "fill"):  # JAX's are zero already
        array.fill(0)
    return array


def dense_copy(array: Any) -> Any:
    """A row-major and aligned copy."""
    if is_torch(array):
        return array.new_empty(array.shape).copy_(array)
    return array.copy(order="C") if hasattr(array, "flags") else array.copy()


def workspace(like: Any, shape: Sequence[int], dtype: str = "fp32") -> Any:
    """Uninitialized memory for the launches of one call. Callers split their work so that it fits WORKSPACE_LIMIT.

    Nothing is kept between calls. The library's own allocator reuses memory only in the order of its stream, and gives
    a captured graph memory of its own, so calls that run at the same time never share a workspace.
    """
    if (size := math.prod(shape) * ITEMSIZE[dtype]) > WORKSPACE_LIMIT:
        raise MemoryError(f"a workspace of {size} bytes is over the limit of {WORKSPACE_LIMIT}; use fewer splits")
    return empty(like, shape, dtype)


@cache
def torch_dtype(dtype: str) -> Any:
    return getattr(sys.modules["torch"], library_name(dtype))
