"""Reads an array through the DLPack protocol."""

from __future__ import annotations

import ctypes
from typing import Any

from gluon_runtime.arrays import HOST, ArrayView, Library, dense_strides
from gluon_runtime.elements import ITEMSIZE
from gluon_runtime.errors import LaunchError


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _VersionedTensor(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_READ_ONLY = 1
_PLACES = {1: HOST, 2: "cuda", 3: HOST, 10: "hip", 11: HOST, 13: "cuda"}  # with pinned and managed memory
_DEFAULT_STREAMS = {2: 1, 10: 0, 13: 1}  # how the protocol spells the default stream
_FAMILIES = {0: "i", 1: "u", 2: "fp", 4: "bf"}
_BYTE_TYPES = {6: "i1", 10: "fp8e4nv", 11: "fp8e4b8", 12: "fp8e5", 13: "fp8e5b16", 14: "u8"}


def export(array: Any, library: Library) -> ArrayView:
    """A view whose contents are ready on the default stream. The capsule is never consumed, so it frees itself."""
    try:
        kind, index = map(int, array.__dlpack_device__())
        capsule = _capsule(array, {"stream": _DEFAULT_STREAMS[kind]} if kind in _DEFAULT_STREAMS else {})
        name = _capsule_name(capsule)
    except Exception as error:
        raise LaunchError(f"this {type(array).__name__} cannot be shared through DLPack: {error}") from error
    if kind not in _PLACES:
        raise LaunchError(f"it lives on a device of DLPack type {kind}, which cannot run kernels")
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        tensor, readonly = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    else:
        tensor, readonly = _Tensor.from_address(_capsule_pointer(capsule, name)), False
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    place = HOST if _PLACES[kind] == HOST else f"{_PLACES[kind]}:{index}"
    address = tensor.data + tensor.byte_offset
    return ArrayView(address, _element_type(tensor), shape, strides, place, library, (array, capsule), readonly)


def _capsule(array: Any, request: dict[str, int]) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 1), **request)
    except TypeError:  # a producer from before version 1.0
        return array.__dlpack__(**request)


def _element_type(tensor: _Tensor) -> str:
    dtype = _BYTE_TYPES.get(tensor.code) or f"{_FAMILIES.get(tensor.code)}{tensor.bits}"
    if ITEMSIZE.get(dtype, 0) * 8 != tensor.bits or tensor.lanes != 1:
        raise LaunchError(f"kernels cannot take its dtype (DLPack code {tensor.code}, {tensor.bits} bits)")
    return dtype
