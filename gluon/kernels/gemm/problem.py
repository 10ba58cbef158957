"""A product whose arguments have been checked, as every family of kernels takes it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels import arrays
from gluon.kernels.gemm.epilogues import Epilogue, Scale
from gluon.nvidia.hopper import TensorDescriptor
from gluon_runtime.elements import ITEMSIZE


class Strided(NamedTuple):
    """A matrix as a kernel takes it when there is no descriptor."""

    base: Any
    strides: tuple[int, int]
    group_stride: int | None


class Matrix(NamedTuple):
    """A matrix, or a stack with one for each group. Transposing it needs no help from the array's library."""

    array: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    aligned: bool

    @staticmethod
    def of(array: Any, name: str = "an operand") -> Matrix:
        shape, strides, dtype, aligned = arrays.describe(array, name)
        if len(shape) > 1 and 1 in shape[-2:] and not arrays.is_fake(array):
            strides = (*strides[:-2], *_vector_strides(shape[-2:], strides[-2:]))
        return Matrix(array, shape, strides, dtype, aligned)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def T(self) -> Matrix:
        return self._replace(shape=_swapped(self.shape), strides=_swapped(self.strides))

    @property
    def by_columns(self) -> bool:
        return self.strides[-2] == 1 != self.strides[-1]

    @property
    def stored(self) -> Matrix:
        """With its contiguous axis last."""
        return self.T if self.by_columns else self

    @property
    def addressable(self) -> bool:
        """Whether TMA can read it."""
        return 0 not in self.strides and arrays.Array(*self.stored[1:]).addressable

    @property
    def is_writable_by_tma(self) -> bool:
        """A store by TMA writes on to the next 16 bytes past a row's end."""
        return self.addressable and not self.by_columns and self.shape[-1] * self.itemsize % arrays.ALIGNMENT == 0

    @property
    def strided(self) -> Strided:
        return Strided(self.array, self.strides[-2:], self.strides[0] if len(self.shape) == 3 else None)

    def descriptor(self, block: Sequence[int], layout: Any = None) -> TensorDescriptor:
        """Describes it as it is stored, in blocks whose shape is given that way too."""
        stored, layout = self.stored, layout or shared_layout(block, gluon.dtype_of(self.array))
        return TensorDescriptor(self.array, stored.shape, stored.strides, [1, *block][-len(self.shape) :], layout)


def _swapped(values: tuple[int, ...]) -> tuple[int, ...]:
    return *values[:-2], values[-1], values[-2]


def _vector_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Libraries give any stride to an axis of one element. This replaces one that is too short for TMA."""
    (rows, columns), unit = shape, arrays.ALIGNMENT
    if rows == 1 == strides[1] and strides[0] < columns:
        return gluon.cdiv(columns, unit) * unit, 1
    return (1, gluon.cdiv(rows, unit) * unit) if columns == 1 == strides[0] and strides[1] < rows else strides


_default_layout = cache(gl.NVMMASharedLayout.get_default_for)


@gluon.constexpr_function
def shared_layout(block: Sequence[int], dtype: Any) -> Any:
    return _default_layout(tuple(block), dtype)


class Problem(NamedTuple):
    """`c = epilogue(a @ b)`."""

    a: Matrix
    b: Matrix  # with `int4`, the packed words as [K / 8, N]
    c: Matrix
    epilogue: Epilogue | None = None
    block_scales: tuple[Scale, Scale] | None = None  # of A and B, where either changes along K
    int4: tuple[Matrix, ...] = ()  # the scales of B's groups, and perhaps their zero points
    grouping: str = ""  # "stack", or the axis that `ends` cuts into groups: "m" or "k"
    ends: Any = None
    precise: bool = False  # whether sums of fp8 products move to a true float32 accumulator after each step
    splits: int | None = None  # None leaves it to the kernel's rule

    @staticmethod
    def of(a: Any, b: Any, c: Any, precise: bool = False) -> Problem:
        """A plain product, for launching one family's kernel by hand."""
        left, right, result = map(Matrix.of, (a, b, c))
        if len(left.shape) != 2 or (*left.shape, right.shape[-1]) != (result.shape[0], right.shape[0], result.shape[1]):
            raise ValueError(f"cannot multiply {left.shape} by {right.shape} into {result.shape}")
        return Problem(left, right, result, precise=precise)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return *self.c.shape[-2:], self.a.shape[-1]

    @property
    def groups(self) -> int:
        return (self.b if self.grouping == "m" else self.c).shape[0] if self.grouping else 1

    @property
    def is_native_to_nvidia(self) -> bool:
        return self.a.dtype in ("fp16", "bf16", "fp8e4nv", "fp8e5")

    @property
    def int4_group(self) -> int:
        """The weights along K that share a scale."""
        return self.a.shape[-1] // self.int4[0].shape[0] if self.int4 else 0

    @property
    def rounded_m(self) -> int:
        """M rounded up to the end of its class. Tiles are chosen for that, so the class shares its kernels."""
        m = self.c.shape[-2]
        step = 16 if m <= 256 else max(gluon.next_power_of_2(gluon.cdiv(m, 64)), 32)
        return gluon.cdiv(m, step) * step
