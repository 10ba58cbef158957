"""From what a caller passes to what a device takes."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from types import MethodType
from typing import Any

from gluon_runtime.arrays import ArrayView, library_of
from gluon_runtime.descriptor import DescriptorView, TensorDescriptor
from gluon_runtime.errors import LaunchError
from gluon_runtime.program import Metadata

Operand = ArrayView | DescriptorView | int | float | bool | None  # None is a null pointer
Grid = tuple[int, int, int]

SIMPLE_TYPES = frozenset({int, bool, str, type(None)})  # equal values of one of these types are interchangeable


def _is_numpy_scalar(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def as_operand(value: Any) -> Operand:
    """The run-time form of an array, a descriptor or a number; None for anything else."""
    if type(value) in (int, float, bool):
        return value
    if library := library_of(value):
        return library.view(value)
    if isinstance(value, TensorDescriptor):
        return value.view()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if _is_numpy_scalar(value):  # np.bool_ and the scalars of ml_dtypes
        return as_operand(item) if isinstance(item := value.item(), int | float) else None
    return None


def arrays_in(operands: Iterable[Operand]) -> Iterator[ArrayView]:
    for operand in operands:
        if isinstance(operand, DescriptorView):
            yield operand.base
        elif isinstance(operand, ArrayView):
            yield operand


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The members of nested tuples and lists, each with its name."""
    if isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from leaves(f"{name}[{position}]", item)
    else:
        yield name, value


def unwrap(value: Any) -> Any:
    """A constant without its `constexpr` wrapper, and with Python's numbers for NumPy's."""
    if hasattr(type(value), "__constexpr__"):
        return unwrap(value.__constexpr__())
    return value.item() if _is_numpy_scalar(value) else value


def freeze(value: Any) -> Any:
    """A hashable key for a constant, which tells apart what Python calls equal: 1, 1.0 and True, or 0.0 and -0.0."""
    kind: Any = type(value)
    if kind in SIMPLE_TYPES:
        return kind, value
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, (tuple, list)):
        kinds = (*map(type, value),)
        return (kind, kinds, *value) if SIMPLE_TYPES.issuperset(kinds) else (kind, None, *map(freeze, value))
    if hasattr(kind, "__constexpr__"):
        return "constexpr", freeze(value.__constexpr__())
    if is_its_own_key(kind):
        return kind, value
    if isinstance(value, Mapping):
        return kind, *map(freeze, value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(freeze, value))
    if hasattr(value, "tobytes") and hasattr(value, "dtype"):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, MethodType):
        return kind, value.__func__, freeze(value.__self__)
    return kind, _freeze_state(value)


@lru_cache(maxsize=1024)
def is_its_own_key(kind: Any) -> bool:
    """Objects that equal only themselves, and ours, whose equality is exact."""
    is_exact = kind.__eq__ is object.__eq__ or kind.__module__.startswith("gluon.") or issubclass(kind, type | Enum)
    return is_exact and kind.__hash__ is not None


def _freeze_state(value: Any) -> Any:
    """For an object with an equality of its own, which is as blind as Python's."""
    try:
        slots = (name for base in type(value).__mro__ for name in getattr(base, "__slots__", ()))
        state = {name: getattr(value, name, None) for name in slots if name[:2] != "__"} | getattr(
            value, "__dict__", {}
        )
        return freeze(state) if state else repr(value)
    except RecursionError:  # it holds itself
        return id(value), repr(value)


def stream_handle(stream: Any) -> int:
    """The driver's handle for a stream of this runtime, of torch, of CuPy or of cuda.core, or for a plain address."""
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int) and 0 <= stream < 1 << 64:
        return stream
    raise LaunchError(f"stream must be a stream or its handle, not {stream!r}")


def grid_limits(metadata: Metadata) -> Grid:
    """The most programs along each axis."""
    if not metadata.target.startswith("gfx"):
        return ((1 << 31) - 1) // metadata.num_ctas, 65535, 65535
    # HIP counts the threads along x in 32 bits. For y and z, see workarounds.GFX12_HAS_SHORT_IDS.
    most = 65535 if metadata.target.startswith("gfx12") else (1 << 31) - 1
    return ((1 << 32) - 1) // (metadata.num_warps * metadata.warp_size * metadata.num_ctas), most, most


def checked_grid(grid: Any, metadata: Metadata) -> Grid:
    """The grid's three extents, in programs."""
    if not isinstance(grid, Sequence) or isinstance(grid, str | bytes) or not 1 <= len(grid) <= 3:
        mend = f"; write ({grid},)" if isinstance(grid, int) else ""
        raise LaunchError(f"the grid must be a tuple of 1 to 3 integers or a function giving one, not {grid!r}{mend}")
    try:
        x, y, z = *map(operator.index, grid), *[1] * (3 - len(grid))
    except TypeError:
        raise LaunchError(f"the grid's extents must be integers, not {grid!r}; gluon.cdiv divides upwards") from None
    for axis, (extent, limit) in enumerate(zip((x, y, z), grid_limits(metadata))):
        if not 0 <= extent <= limit:
            raise LaunchError(f"axis {axis} of the grid {tuple(grid)} must be from 0 to {limit} on {metadata.target}")
    if x % metadata.cluster_size:
        raise LaunchError(
            f"axis 0 of the grid {tuple(grid)} must be a multiple of the cluster's {metadata.cluster_size}"
        )
    return x, y, z
