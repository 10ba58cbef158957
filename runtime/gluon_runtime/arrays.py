"""One view of the arrays of every library: where the elements are, and on which stream they are used."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from operator import index
from typing import Any

from gluon_runtime.elements import ITEMSIZE, element_type, library_name, numpy_dtype
from gluon_runtime.errors import LaunchError

HOST = "cpu"

NEAR_BYTES = (1 << 31) - 2048  # at most. One of AMD's buffers then covers an allocation, if centred on any element


@dataclass(slots=True, eq=False)
class ArrayView:
    """What a launch needs to know of an array."""

    address: int
    dtype: str  # as in a signature: "fp16"
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    place: str  # "cpu", "cuda:0", "hip:1"
    library: Library
    owner: Any  # keeps the memory alive
    readonly: bool = False

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    def span(self) -> range:
        """The addresses from the lowest element to the end of the highest."""
        return _span(self.address, self.shape, [stride * self.itemsize for stride in self.strides], self.itemsize)

    def storage(self) -> range:
        """The addresses of the whole allocation, as far as the library tells."""
        return self.library.storage(self)

    def within_2gb(self) -> bool:
        return len(self.storage()) <= NEAR_BYTES


def _span(address: int, shape: Sequence[int], byte_strides: Sequence[int], itemsize: int) -> range:
    if 0 in shape:
        return range(address, address)
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, byte_strides)]
    return range(address + sum(min(r, 0) for r in reaches), address + sum(max(r, 0) for r in reaches) + itemsize)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def _element_strides(shape: Sequence[int], byte_strides: Sequence[int], itemsize: int) -> tuple[int, ...]:
    if any(stride % itemsize and extent > 1 for extent, stride in zip(shape, byte_strides)):
        raise LaunchError(
            f"its strides of {tuple(byte_strides)} bytes are no multiples of its {itemsize}-byte elements"
        )
    return tuple(stride // itemsize for stride in byte_strides)


class Library:
    """How to read the arrays of one library."""

    # Source text over an array `{0}`, from which the launch path is generated: its address, what decides its dtype
    # and device, and the size of its allocation. Without them, launches take the general path.
    address_source = ""
    identity_source = ""
    storage_source = ""
    negated_source = ""  # whether the library negates the elements as it reads them, if it ever does

    def view(self, array: Any) -> ArrayView:
        raise NotImplementedError

    @cached_property
    def address_of(self) -> Callable[[Any], int]:
        return eval(f"lambda x: {self.address_source.format('x')}")

    def glance(self, array: Any) -> tuple[int, str, tuple[int, ...], tuple[int, ...]]:
        """The address, dtype, shape and strides, for code that runs at every launch. It may skip `view`'s checks."""
        view = self.view(array)
        return view.address, view.dtype, view.shape, view.strides

    def place(self, array: Any) -> str:
        return self.view(array).place

    def storage(self, view: ArrayView) -> range:
        return view.span()

    def stream_getter(self, index: int) -> Callable[[], int] | None:
        """A function for the library's current stream on GPU `index`, or None if the library does not tell."""
        return None

    def is_pinned(self, view: ArrayView) -> bool:
        """Whether GPUs can address this host array."""
        return False

    def travels(self, view: ArrayView) -> bool:
        """Whether this host array may be passed together with arrays on a GPU."""
        return self.is_pinned(view)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        place = self.view(like).place
        if place == HOST:
            return NUMPY.empty(like, shape, dtype)
        from gluon_runtime.devices import device

        return device(place).empty(shape, dtype)

    def allocator(self, view: ArrayView) -> Callable[..., Any]:
        """A function from a shape and its row-major strides to a new array with the dtype and on the GPU of this one.

        It does not hold the array. A library with sources must have one.
        """
        raise NotImplementedError


@cache
def _cached_element_type(dtype: Any) -> str:
    return element_type(dtype)


class _NumPy(Library):
    def view(self, array: Any) -> ArrayView:
        if not array.dtype.isnative:
            raise LaunchError(f"its dtype {array.dtype} has a foreign byte order")
        dtype = _cached_element_type(array.dtype)
        address, strides = array.ctypes.data, _element_strides(array.shape, array.strides, array.itemsize)
        if address % array.itemsize and array.size:
            raise LaunchError(f"its address is not aligned to its {array.itemsize}-byte elements")
        return ArrayView(address, dtype, array.shape, strides, HOST, self, array, not array.flags.writeable)

    def storage(self, view: ArrayView) -> range:
        whole, link = view.span(), view.owner
        while (link := getattr(link, "base", None)) is not None:
            if isinstance(link, sys.modules["numpy"].ndarray):
                span = _span(link.ctypes.data, link.shape, link.strides, link.itemsize)
                if span.start <= view.address <= span.stop:
                    whole = span
        return whole

    def travels(self, view: ArrayView) -> bool:
        return True

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        import numpy as np

        return np.empty(shape, numpy_dtype(dtype))


class _Torch(Library):
    address_source = "{0}.data_ptr()"
    identity_source = "{0}.dtype, {0}.get_device()"
    negated_source = "{0}.is_neg()"
    storage_source = "{0}.untyped_storage().nbytes()"

    def view(self, array: Any) -> ArrayView:
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError:
            address, strides = 0, ()
        if not address and array.numel():
            raise LaunchError(
                "this tensor has no dense memory of its own: it is sparse, fake, wrapped or on the meta device. "
                "Under torch.compile, launch from a torch.library.custom_op"
            )
        if array.is_neg():
            raise LaunchError("this tensor is a view that torch negates as it reads; pass tensor.resolve_neg()")
        place = _torch_place(array.device)
        return ArrayView(address, _cached_element_type(array.dtype), (*array.shape,), strides, place, self, array)

    def glance(self, array: Any) -> tuple[int, str, tuple[int, ...], tuple[int, ...]]:
        try:
            return array.data_ptr(), _cached_element_type(array.dtype), array.shape, array.stride()
        except RuntimeError:
            return super().glance(array)

    def place(self, array: Any) -> str:
        return _torch_place(array.device)

    def storage(self, view: ArrayView) -> range:
        storage = view.owner.untyped_storage()
        start = storage.data_ptr()
        return range(start, start + storage.nbytes()) if view.address else range(0)

    def stream_getter(self, index: int) -> Callable[[], int]:
        torch = sys.modules["torch"]
        if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # the public call builds a Stream object
            return partial(raw, index)
        return lambda: torch.cuda.current_stream(index).cuda_stream

    def is_pinned(self, view: ArrayView) -> bool:
        return view.owner.is_pinned()

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return like.new_empty(shape, dtype=_torch_dtype(dtype))

    def allocator(self, view: ArrayView) -> Callable[..., Any]:
        """Inductor's allocator takes a third of the time, but only serves the current device."""
        torch, dtype = sys.modules["torch"], view.owner.dtype
        public, index = partial(torch.empty_strided, dtype=dtype, device=view.owner.device), view.owner.get_device()
        try:
            quick, current = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice
        except AttributeError:
            return public
        return lambda shape, strides: quick(shape, strides, dtype) if current() == index else public(shape, strides)


@cache
def _torch_dtype(dtype: str) -> Any:
    return getattr(sys.modules["torch"], library_name(dtype))


_torch_host_devices = {"cpu"}


def add_torch_host_device(kind: str) -> None:
    """Declares that torch's tensors on devices of this type lie in the host's memory."""
    _torch_host_devices.add(kind)
    _torch_place.cache_clear()


@cache
def _torch_place(device: Any) -> str:
    if device.type in _torch_host_devices:
        return HOST
    if device.type != "cuda":
        raise LaunchError(f"it lives on the device {device}, which cannot run kernels")
    return f"{'hip' if sys.modules['torch'].version.hip else 'cuda'}:{device.index}"


class _CuPy(Library):
    address_source = "{0}.data.ptr"
    identity_source = "{0}.dtype, {0}.data.device_id"
    storage_source = "{0}.data.mem.size"

    def view(self, array: Any) -> ArrayView:
        place = f"{'hip' if sys.modules['cupy'].cuda.runtime.is_hip else 'cuda'}:{array.data.device_id}"
        strides = _element_strides(array.shape, array.strides, array.itemsize)
        return ArrayView(array.data.ptr, _cached_element_type(array.dtype), array.shape, strides, place, self, array)

    def storage(self, view: ArrayView) -> range:
        memory = view.owner.data.mem
        return range(memory.ptr, memory.ptr + memory.size) if memory.size else view.span()

    def stream_getter(self, index: int) -> Callable[[], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: current(index).ptr

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return self._empty_on(like.device.id, shape, numpy_dtype(dtype))

    def allocator(self, view: ArrayView) -> Callable[..., Any]:
        index, dtype = view.owner.device.id, view.owner.dtype
        return lambda shape, strides: self._empty_on(index, shape, dtype)

    @staticmethod
    def _empty_on(index: int, shape: tuple[int, ...], dtype: Any) -> Any:
        with (cupy := sys.modules["cupy"]).cuda.Device(index):
            return cupy.empty(shape, dtype)


class _DLPack(Library):
    def view(self, array: Any) -> ArrayView:
        from gluon_runtime.dlpack import export

        return export(array, self)


class _Jax(_DLPack):
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return sys.modules["jax"].numpy.zeros(shape, numpy_dtype(dtype), device=like.device)


@dataclass(frozen=True, eq=False)
class Reinterpreted:
    """An array whose bits a kernel sees as another dtype of the same size."""

    base: Any
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.base.shape)


class _Reinterpreting(Library):
    def view(self, array: Reinterpreted) -> ArrayView:
        return replace(array_info(array.base), dtype=array.dtype)

    def empty(self, like: Reinterpreted, shape: tuple[int, ...], dtype: str) -> Any:
        if dtype == like.dtype:
            return Reinterpreted(empty_like(like.base, shape), dtype)
        return empty_like(like.base, shape, dtype)


class _Converting(Library):
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self.convert = convert

    def view(self, array: Any) -> ArrayView:
        return array_info(self.convert(array))

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return empty_like(self.convert(like), shape, dtype)


def add_array_type(kind: type, convert: Callable[[Any], Any]) -> None:
    """Takes instances of `kind` wherever an array may stand. `convert` gives the array for one."""
    LIBRARIES[kind] = _Converting(convert)


NUMPY, TORCH, CUPY = _NumPy(), _Torch(), _CuPy()
_KNOWN = (("numpy", "ndarray", NUMPY), ("torch", "Tensor", TORCH), ("cupy", "ndarray", CUPY), ("jax", "Array", _Jax()))
_DLPACK = _DLPack()
LIBRARIES: dict[type, Library | None] = {Reinterpreted: _Reinterpreting()}


def library_of(value: Any) -> Library | None:
    """The library of an array, or None for anything else. No library is imported: its arrays cannot exist before."""
    kind = type(value)
    if kind not in LIBRARIES:
        found: Library | None = _DLPACK if hasattr(kind, "__dlpack__") else None
        for module, name, library in _KNOWN:
            if isinstance(value, getattr(sys.modules.get(module), name, ())):
                found = library
        LIBRARIES[kind] = found
    return LIBRARIES[kind]


def _required_library(value: Any) -> Library:
    if library := library_of(value):
        return library
    raise LaunchError(f"expected a NumPy, torch, CuPy, JAX or DLPack array, not a {type(value).__name__}")


def array_info(array: Any) -> ArrayView:
    """Describes `array`, which is of any supported library.

    Returns:
        A record of its `shape`, `strides` (in elements), `dtype` (such as "fp16"), `address` and `place`.

    Example:
        >>> gluon.array_info(np.zeros((4, 8), "float16").T).strides
        (1, 8)
    """
    return (LIBRARIES.get(type(array)) or _required_library(array)).view(array)


def glance_at(array: Any) -> tuple[int, str, tuple[int, ...], tuple[int, ...]]:
    return (LIBRARIES.get(type(array)) or _required_library(array)).glance(array)


def empty_like(array: Any, shape: int | Sequence[int] | None = None, dtype: Any = None) -> Any:
    """Allocates a row-major array of the same library as another, and on the same device.

    Args:
        array: An array of any supported library.
        shape: The new shape, by default that of `array`.
        dtype: The library's dtype, the language's, or a name; by default that of `array`.
    """
    library = _required_library(array)
    if shape is None or dtype is None:
        _, its_dtype, its_shape, _ = library.glance(array)
        shape, dtype = its_shape if shape is None else shape, its_dtype if dtype is None else dtype
    return library.empty(array, checked_shape(shape), _cached_element_type(dtype))


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        extents = (*map(index, shape),) if hasattr(shape, "__len__") else (index(shape),)
        if not extents or min(extents) >= 0:
            return extents
    except TypeError:
        pass
    raise LaunchError(f"an array cannot have the shape {shape!r}")


def reinterpret(array: Any, dtype: Any) -> Reinterpreted:
    """Makes a kernel argument with the bits of an array and another dtype, such as an fp8 format that its library
    lacks.

    Args:
        array: An array of any supported library.
        dtype: A dtype of the same size.
    """
    old, new = array_info(array).dtype, element_type(dtype)
    if ITEMSIZE[old] != ITEMSIZE[new]:
        raise LaunchError(f"cannot reinterpret {old} as {new}: their sizes differ")
    return Reinterpreted(array, new)
