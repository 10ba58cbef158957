"""Checks of what users pass to builtins. Each gives the argument back in its normal form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from gluon.core.dtypes import DType
from gluon.core.errors import CompilationError
from gluon.ir.types import TensorType
from gluon.language.constants import unwrap
from gluon.language.values import describe, not_constant, tensor
from gluon.layouts import AutoLayout, DistributedLayout, SharedLayout

T = TypeVar("T")


def instance(value: Any, kind: type[T], what: str, noun: str, mend: str | None = None) -> T:
    if not isinstance(value, kind):
        value = unwrap(value)
        if not isinstance(value, kind):
            raise CompilationError(
                f"{what} must be {noun}, not {describe(value)}", mend or getattr(value, "_mend", None)
            )
    return value


def _constant(value: Any, kind: type[T], what: str, noun: str) -> T:
    if isinstance(value, tensor):
        raise not_constant(what, value)
    return instance(value, kind, what, noun)


def integer(value: Any, what: str) -> int:
    return value if type(value) is int else int(_constant(value, int, what, "an integer"))


def flag(value: Any, what: str) -> bool:
    return bool(_constant(value, int, what, "True or False"))


def string(value: Any, what: str) -> str:
    return _constant(value, str, what, "a string")


def sequence(value: Any, what: str) -> Sequence[Any]:
    return value if isinstance(value, list) else instance(value, tuple, what, "a list or a tuple")


def integers(value: Any, what: str) -> tuple[int, ...]:
    each = f"each entry of {what}"
    return tuple(integer(item, each) for item in sequence(value, what))


def spread(values: Sequence[Any], what: str) -> tuple[int, ...]:
    """Integers that were given one by one, or as one list."""
    return integers(values[0] if len(values) == 1 and isinstance(values[0], (list, tuple)) else values, what)


def axis(value: Any, rank: int) -> int:
    """A dimension; negative ones count from the end."""
    number = integer(value, "the axis")
    if not -rank <= number < rank:
        raise CompilationError(f"axis {number} is out of range for a tensor of rank {rank}")
    return number % rank


def dtype(value: Any, what: str = "the dtype") -> DType:
    found = instance(value, DType, what, "a dtype such as gl.float32")
    if not found.primitive_bitwidth:
        raise CompilationError(f"{what} cannot be void")
    return found


def tile(value: Any, what: str) -> tensor:
    """A tensor that is not a scalar."""
    if not isinstance(instance(value, tensor, what, "a tensor in registers").handle.type, TensorType):
        raise CompilationError(f"{what} must be a tensor with a shape and a layout, not {describe(value)}")
    return value


def register_layout(value: Any, what: str = "the layout") -> DistributedLayout:
    if value is None:
        return AutoLayout()
    return instance(value, DistributedLayout, what, "a distributed (register) layout such as gl.BlockedLayout")  # type: ignore[type-abstract]


def shared_layout(value: Any, what: str = "the layout") -> SharedLayout:
    return instance(value, SharedLayout, what, "a shared-memory layout such as gl.SwizzledSharedLayout")  # type: ignore[type-abstract]
