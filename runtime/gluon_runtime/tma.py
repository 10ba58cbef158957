"""Host tensor descriptors for NVIDIA's tensor memory accelerator (TMA), and what it demands of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gluon_runtime.arrays import glance_at
from gluon_runtime.descriptor import TMA_ALIGNMENT, Geometry, TensorDescriptor, Window, integers
from gluon_runtime.errors import LaunchError
from gluon_runtime.program import Param

PADDED_FP4_ROW = 64  # bytes; rows and first columns of a padded 4-bit tensor are multiples of this
_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by the tensor's rank
_LONGEST_STEP = 8

_from_tensor = vars(TensorDescriptor)["from_tensor"].__func__  # quicker than `super()`


@dataclass(eq=False)
class TiledDescriptor(TensorDescriptor):
    """A `TensorDescriptor` that is checked against the rules of NVIDIA's TMA.

    Args:
        base: An array of any supported library.
        shape, strides: The extents, and the strides in elements, of 1 to 5 dimensions. The last stride is 1.
        block_shape: The shape of the block that one copy moves.
        layout: The block's layout in shared memory. A saved kernel knows its own, so there it may be None.
        padding: What elements outside `shape` load as: "zero", or "nan" for floats of 16 bits or more.
        round_f32_to_tf32: Whether loads round float32 elements to the nearest tf32.
    """

    round_f32_to_tf32: bool = False

    alignment: ClassVar[int] = TMA_ALIGNMENT
    modes_source: ClassVar[str] = "{0}.round_f32_to_tf32, None"

    @classmethod
    def from_tensor(
        cls,
        tensor: Any,
        block_shape: Sequence[int],
        layout: Any = None,
        padding: str = "zero",
        round_f32_to_tf32: bool = False,
    ) -> Self:
        """Describes the whole of an array.

        Args:
            tensor: An array of any supported library.
            block_shape, layout, padding, round_f32_to_tf32: As for the class.
        """
        self = _from_tensor(cls, tensor, block_shape, layout, padding)
        if round_f32_to_tf32:
            self.round_f32_to_tf32 = True
            self.view()
        return self

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.round_f32_to_tf32:
            self.view()

    def modes(self) -> tuple[Any, ...]:
        return self.round_f32_to_tf32, None


@dataclass(eq=False)
class Im2ColDescriptor(TensorDescriptor):
    """Describes images from which an im2col load of TMA takes [pixels, channels].

    Args:
        base: An array of any supported library.
        shape, strides: Those of the images, [N, W, C], [N, H, W, C] or [N, D, H, W, C]. Strides count elements.
        block_shape: [pixels, channels].
        layout: The block's layout in shared memory. A saved kernel knows its own, so there it may be None.
        padding: What elements outside `shape` load as: "zero", or "nan" for floats of 16 bits or more.
        round_f32_to_tf32: Whether loads round float32 elements to the nearest tf32.
        element_strides: The steps in which a load walks through the pixel box: one from 1 to 8 for each dimension.
        pixel_box_lower_corner, pixel_box_upper_corner: One entry for each spatial dimension. The pixel box reaches from
            the lower corner to the last pixel plus the upper corner.
    """

    round_f32_to_tf32: bool = False
    element_strides: Sequence[int] | None = None
    pixel_box_lower_corner: Sequence[int] | None = None
    pixel_box_upper_corner: Sequence[int] | None = None

    alignment: ClassVar[int] = TMA_ALIGNMENT
    mode: ClassVar[str] = "im2col"
    modes_source: ClassVar[str] = "*{0}.modes()"

    @classmethod
    def from_tensor(
        cls,
        tensor: Any,
        block_shape: Sequence[int],
        layout: Any = None,
        padding: str = "zero",
        round_f32_to_tf32: bool = False,
        element_strides: Sequence[int] | None = None,
        pixel_box_lower_corner: Sequence[int] | None = None,
        pixel_box_upper_corner: Sequence[int] | None = None,
    ) -> Self:
        """Describes the whole of an array of images.

        Args:
            tensor: An array of any supported library.
            block_shape, layout, padding, round_f32_to_tf32: As for the class.
            element_strides: The steps in which a load walks through the pixel box: one from 1 to 8 for each dimension.
            pixel_box_lower_corner, pixel_box_upper_corner: One entry for each spatial dimension. The pixel box reaches
                from the lower corner to the last pixel plus the upper corner.
        """
        _, _, shape, strides = glance_at(tensor)
        window = element_strides, pixel_box_lower_corner, pixel_box_upper_corner
        return cls(tensor, [*shape], [*strides], block_shape, layout, padding, round_f32_to_tf32, *window)

    def __post_init__(self) -> None:
        self.view()

    def modes(self) -> tuple[Any, ...]:
        steps = [1] * len(self.shape) if self.element_strides is None else self.element_strides
        return self.round_f32_to_tf32, Window(
            integers(steps, "element_strides"),
            integers(self.pixel_box_lower_corner, "pixel_box_lower_corner"),
            integers(self.pixel_box_upper_corner, "pixel_box_upper_corner"),
        )

    def _check_geometry(self, dtype: str, geometry: Geometry, block_shape: tuple[int, ...]) -> None:
        if len(block_shape) != 2:
            raise LaunchError(f"an im2col descriptor's block shape is [pixels, channels], not {list(block_shape)}")
        geometry.check(dtype, len(geometry.shape), self.alignment)
        _check_window(geometry)


def _check_window(geometry: Geometry) -> None:
    assert geometry.window
    (steps, lower, upper), rank = geometry.window, len(geometry.shape)
    if rank not in _CORNER_BITS:
        raise LaunchError(f"an im2col descriptor has 3 to 5 dimensions, not {rank}")
    if len(steps) != rank or not all(1 <= step <= _LONGEST_STEP for step in steps):
        raise LaunchError(f"element_strides must be {rank} numbers from 1 to {_LONGEST_STEP}, not {list(steps)}")
    limit = 1 << _CORNER_BITS[rank] - 1
    for name, corner in ("pixel_box_lower_corner", lower), ("pixel_box_upper_corner", upper):
        if len(corner) != rank - 2 or not all(-limit <= offset < limit for offset in corner):
            raise LaunchError(f"{name} must be {rank - 2} numbers from {-limit} to {limit - 1}, not {list(corner)}")
    if any(extent + last - first < 1 for extent, first, last in zip(geometry.shape[1:], lower, upper)):
        raise LaunchError(f"the pixel box from {list(lower)} to {list(upper)} is empty for the shape {geometry.shape}")


def check_tensor_map(geometry: Geometry, param: Param) -> None:
    """Raises LaunchError unless TMA can copy the parameter's boxes from this tensor."""
    tile = param.tile
    assert tile
    try:
        if bool(tile.im2col_rank) != bool(geometry.window):
            raise LaunchError(
                f"the kernel was compiled for {'an im2col' if tile.im2col_rank else 'a tiled'} descriptor"
            )
        geometry.check(param.dtype, tile.rank, TMA_ALIGNMENT << tile.fp4_padded)
        if geometry.window:
            _check_window(geometry)
        if tile.fp4_padded and geometry.shape[-1] % PADDED_FP4_ROW:
            raise LaunchError(
                f"with fp4_padded, a row must take a multiple of {PADDED_FP4_ROW} bytes, not {geometry.shape[-1]}"
            )
    except LaunchError as error:
        raise LaunchError(f"argument '{param.name}': {error}") from None
