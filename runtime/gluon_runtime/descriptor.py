"""Host tensor descriptors: an array, and the block that one bulk copy moves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from typing import Any, ClassVar, NamedTuple, Self

from gluon_runtime.arrays import LIBRARIES, ArrayView, array_info, glance_at
from gluon_runtime.elements import ITEMSIZE, is_float
from gluon_runtime.errors import LaunchError

TMA_ALIGNMENT = 16  # bytes

_MOST_REMEMBERED = 4096
_passed: set[Any] = set()


class Window(NamedTuple):
    """The pixels that an im2col load walks through. Dimensions come outermost first."""

    steps: tuple[int, ...]  # for every dimension
    lower: tuple[int, ...]  # for the spatial ones
    upper: tuple[int, ...]


class Geometry(NamedTuple):
    """The part of a descriptor that may change from launch to launch of one compiled kernel."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    padding: str
    rounds_to_tf32: bool = False
    window: Window | None = None

    def check(self, dtype: str, rank: int, alignment: int) -> None:
        """Raises LaunchError unless the hardware can copy blocks of this rank, given the bytes that it aligns to."""
        address, shape, strides, padding, rounds_to_tf32, _ = self
        if not 1 <= len(shape) <= 5:
            raise LaunchError(f"a tensor descriptor has 1 to 5 dimensions, not {len(shape)}")
        if not len(shape) == len(strides) == rank:
            raise LaunchError(
                f"a tensor descriptor's shape, strides and block shape must have one rank, "
                f"not {len(shape)}, {len(strides)} and {rank}"
            )
        if min(shape) < 0 or max(shape) >= 1 << 31:
            raise LaunchError(f"a tensor descriptor's extents must be from 0 to 2**31 - 1, but its shape is {shape}")
        if strides[-1] != 1 and 0 not in shape:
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
        if rounds_to_tf32 and dtype != "fp32":
            raise LaunchError(f"round_f32_to_tf32 is for a tensor of fp32, not of {dtype}")


class DescriptorView(NamedTuple):
    """A descriptor as it was at one launch."""

    base: ArrayView
    geometry: Geometry
    block_shape: tuple[int, ...]
    layout: Any

    @property
    def im2col_rank(self) -> int:
        return len(self.geometry.shape) if self.geometry.window else 0


@dataclass(eq=False)
class TensorDescriptor:
    """Describes an array that a kernel copies in blocks. Fields may be changed between launches.

    Args:
        base: An array of any supported library.
        shape, strides: The extents, and the strides in elements, of 1 to 5 dimensions. The last stride is 1.
        block_shape: The shape of the block that one copy moves.
        layout: The block's layout in shared memory. A saved kernel knows its own, so there it may be None.
        padding: What elements outside `shape` load as: "zero", or "nan" for floats of 16 bits or more.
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
    mode: ClassVar[str] = "tiled"
    modes_source: ClassVar[str] = "False, None"  # `modes()` in generated code, for the descriptor named {0}

    def __post_init__(self) -> None:
        address, dtype, _, _ = glance_at(self.base)
        if address >= 0:  # any other array has no memory, and only serves to plan launches
            self._check_once(address, dtype, self.shape, self.strides)

    @classmethod
    def from_tensor(cls, tensor: Any, block_shape: Sequence[int], layout: Any = None, padding: str = "zero") -> Self:
        """Describes the whole of the array `tensor`. `block_shape`, `layout` and `padding` are as for the class."""
        library = LIBRARIES.get(type(tensor))
        address, dtype, shape, strides = library.glance(tensor) if library else glance_at(tensor)
        self = object.__new__(cls)  # the constructor would read the array again
        self.base, self.shape, self.strides = tensor, [*shape], [*strides]
        self.block_shape, self.layout, self.padding = block_shape, layout, padding
        try:  # the key of `_check_once`, without its copies
            if (cls, type(layout), dtype, padding, address % cls.alignment, shape, strides, *block_shape) in _passed:
                return self
        except TypeError:
            pass
        self._check_once(address, dtype, shape, strides)
        return self

    def _check_once(self, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> None:
        """Descriptors are often made anew for each launch, so fields that have passed are remembered."""
        try:
            kinds = type(self), type(self.layout), dtype, self.padding
            key = *kinds, address % self.alignment, (*shape,), (*strides,), *self.block_shape
            if key in _passed:
                return
        except TypeError:  # `view` words the error
            key = None
        self.view()
        if len(_passed) >= _MOST_REMEMBERED:
            _passed.clear()
        _passed.add(key)

    def modes(self) -> tuple[Any, ...]:
        """The fields of `Geometry` after `padding`."""
        return False, None

    def view(self) -> DescriptorView:
        """The present fields, checked."""
        base, shape, strides = array_info(self.base), integers(self.shape, "shape"), integers(self.strides, "strides")
        geometry = Geometry(base.address, shape, strides, self.padding, *self.modes())
        block_shape = integers(self.block_shape, "block shape")
        self._check(base.dtype, geometry, block_shape)
        return DescriptorView(base, geometry, block_shape, self.layout)

    def _check(self, dtype: str, geometry: Geometry, block_shape: tuple[int, ...]) -> None:
        if not isinstance(self.layout, self.layout_kinds):
            wanted = " or ".join(kind.__name__ for kind in self.layout_kinds)
            raise LaunchError(
                f"this tensor descriptor's layout must be of type {wanted}, not {type(self.layout).__name__}"
            )
        if geometry.padding not in self.paddings:
            raise LaunchError(
                f"this tensor descriptor's padding must be {' or '.join(self.paddings)}, not {geometry.padding!r}"
            )
        self._check_geometry(dtype, geometry, block_shape)
        if min(block_shape) < 1:
            raise LaunchError(f"a tensor descriptor's block shape must be positive, not {list(block_shape)}")

    def _check_geometry(self, dtype: str, geometry: Geometry, block_shape: tuple[int, ...]) -> None:
        geometry.check(dtype, len(block_shape), self.alignment)


def integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return (*map(index, values),)
    except TypeError:
        raise LaunchError(f"a tensor descriptor's {what} must be a list of integers, not {values!r}") from None
