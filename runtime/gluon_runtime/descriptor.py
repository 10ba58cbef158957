"""Host tensor descriptors: an array, and the block that one bulk copy moves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import index
from typing import Any, ClassVar, NamedTuple, Self

from gluon_runtime.arrays import ArrayView, array_info
from gluon_runtime.elements import ITEMSIZE, is_float
from gluon_runtime.errors import LaunchError

TMA_ALIGNMENT = 16  # bytes


class Geometry(NamedTuple):
    """The part of a descriptor that may change from launch to launch of one compiled kernel."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    padding: str

    def check(self, dtype: str, rank: int, alignment: int) -> None:
        """Raises LaunchError unless the hardware can copy blocks of this rank, given the bytes that it aligns to."""
        address, shape, strides, padding = self
        if not 1 <= len(shape) <= 5:
            raise LaunchError(f"a tensor descriptor has 1 to 5 dimensions, not {len(shape)}")
        if not len(shape) == len(strides) == rank:
            raise LaunchError(
                f"a tensor descriptor's shape, strides and block shape must have one rank, "
                f"not {len(shape)}, {len(strides)} and {rank}"
            )
        if min(shape) < 1 or max(shape) >= 1 << 31:
            raise LaunchError(f"a tensor descriptor's extents must be from 1 to 2**31 - 1, but its shape is {shape}")
        if strides[-1] != 1:
            raise LaunchError(
                f"a tensor descriptor's last dimension must be contiguous, but its strides are {strides}. "
                "Describe the array as it is stored, and permute the tile in the kernel"
            )
        if address % alignment:
            raise LaunchError(
                f"a tensor descriptor's base must be aligned to {alignment} bytes, "
                f"but it is misaligned by {address % alignment}"
            )
        for stride in strides[:-1]:
            size = stride * ITEMSIZE[dtype]
            if size % alignment:
                raise LaunchError(
                    f"a tensor descriptor's strides must be aligned to {alignment} bytes, but {stride} elements of "
                    f"{dtype} are {size} bytes. Pad the rows"
                )
            if not 0 <= size < 1 << 40:
                raise LaunchError(f"a tensor descriptor's strides must be from 0 to 2**40 bytes, not {size}")
        if padding != "zero" and (padding != "nan" or not is_float(dtype) or dtype.startswith("fp8")):
            raise LaunchError(
                f'a tensor descriptor\'s padding is "zero", or "nan" for floats of 16 bits or more, '
                f"not {padding!r} for {dtype}"
            )


class DescriptorView(NamedTuple):
    """A descriptor as it was at one launch."""

    base: ArrayView
    geometry: Geometry
    block_shape: tuple[int, ...]
    layout: Any


@dataclass(eq=False)
class TensorDescriptor:
    """Describes `base` as a tensor of `shape` and `strides` (in elements) that is copied in blocks of `block_shape`.

    `layout` is the block's layout in shared memory. A saved kernel knows its own, so there it may be left out.
    Fields may be changed between launches.
    """

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    layout: Any = None
    padding: str = "zero"

    # What a vendor's subclass demands.
    alignment: ClassVar[int] = 1
    layout_kinds: ClassVar[tuple[type, ...]] = (object,)
    paddings: ClassVar[tuple[str, ...]] = ("zero", "nan")

    def __post_init__(self) -> None:
        self.view()

    @classmethod
    def from_tensor(cls, tensor: Any, block_shape: Sequence[int], layout: Any = None, padding: str = "zero") -> Self:
        """Describes the whole of `tensor`."""
        base, self = array_info(tensor), object.__new__(cls)  # often made for each launch, so it reads the array once
        self.base, self.shape, self.strides = tensor, [*base.shape], [*base.strides]
        self.block_shape, self.layout, self.padding = block_shape, layout, padding
        self._check(base, base.shape, base.strides)
        return self

    def view(self) -> DescriptorView:
        """The present fields, checked."""
        base, shape, strides = array_info(self.base), _integers(self.shape, "shape"), _integers(self.strides, "strides")
        block_shape = self._check(base, shape, strides)
        return DescriptorView(base, Geometry(base.address, shape, strides, self.padding), block_shape, self.layout)

    def _check(self, base: ArrayView, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
        block_shape = _integers(self.block_shape, "block shape")
        geometry = base.address % self.alignment, shape, strides, str(self.padding)
        classes: Any = type(self), type(self.layout)
        _check_fields(classes, base.dtype, geometry, block_shape)
        return block_shape


def _integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return (*map(index, values),)
    except TypeError:
        raise LaunchError(f"a tensor descriptor's {what} must be a list of integers, not {values!r}") from None


@lru_cache(maxsize=1024)
def _check_fields(classes: tuple[Any, Any], dtype: str, geometry: Any, block_shape: tuple[int, ...]) -> None:
    kind, layout = classes
    if not issubclass(layout, kind.layout_kinds):
        wanted = " or ".join(layout_kind.__name__ for layout_kind in kind.layout_kinds)
        raise LaunchError(f"this tensor descriptor's layout must be of type {wanted}, not {layout.__name__}")
    if geometry[-1] not in kind.paddings:
        raise LaunchError(
            f"this tensor descriptor's padding must be {' or '.join(kind.paddings)}, not {geometry[-1]!r}"
        )
    Geometry(*geometry).check(dtype, len(block_shape), kind.alignment)
    if min(block_shape) < 1:
        raise LaunchError(f"a tensor descriptor's block shape must be positive, not {list(block_shape)}")
