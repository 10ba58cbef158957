"""Tells the native launcher how to read the objects of each type, and numbers the constants that it cannot read."""

from __future__ import annotations

import ctypes
import itertools
import numbers
import struct
import sys
from typing import Any

from gluon_runtime.arrays import TORCH, Library, library_of
from gluon_runtime.descriptor import TensorDescriptor
from gluon_runtime.native import structures
from gluon_runtime.native.structures import Kind
from gluon_runtime.operands import SIMPLE_TYPES, freeze, is_its_own_key
from gluon_runtime.tma import TiledDescriptor

_MOST_CONSTANTS = 1 << 14
_FIELDS = ("base", "shape", "strides", "block_shape", "layout", "padding")
_FIELDS_BY_MODES = {TensorDescriptor.modes: _FIELDS, TiledDescriptor.modes: (*_FIELDS, "round_f32_to_tf32")}

# The launcher alone writes these, under the interpreter's lock.
kind_slots, constant_slots = (bytes(8 * len(structures.Slot._fields) * structures.SLOTS) for _ in range(2))

_kinds: dict[type, tuple[Kind, bytes]] = {}
_numbers: dict[Any, int] = {}
_counter = itertools.count(0, 2)


def kind_of(value: Any) -> Kind:
    return _entry_for(value)[0]


def packed_kind_of(value: Any) -> bytes:
    return _entry_for(value)[1]


def _entry_for(value: Any) -> tuple[Kind, bytes]:
    if type(value) not in _kinds:
        kind = _classify(value)
        packed = struct.pack("4Q", kind.code, kind.exchange, id(kind.glances), id(kind.fields))
        _kinds.setdefault(type(value), (kind, packed))
    return _kinds[type(value)]


def _classify(value: Any) -> Kind:
    kind, numpy = type(value), sys.modules.get("numpy")
    if isinstance(value, tuple | list):
        return Kind(structures.TUPLE if isinstance(value, tuple) else structures.LIST)
    if library := library_of(value):
        if not library.address_source:
            return Kind(structures.UNREADABLE)
        return Kind(structures.ARRAY, _exchange_function(kind) if library is TORCH else 0, _glances(library))
    if isinstance(value, TensorDescriptor):
        fields = _FIELDS_BY_MODES.get(kind.modes)
        return Kind(structures.DESCRIPTOR, fields=fields) if fields else Kind(structures.UNREADABLE)
    if isinstance(value, numbers.Number) or (numpy and isinstance(value, numpy.generic)):
        return Kind(structures.COMPOUND)
    return Kind(structures.CONSTANT if is_immutable(value) or hasattr(kind, "__constexpr__") else structures.COMPOUND)


def _exchange_function(kind: Any) -> int:
    """torch describes a tensor to C in a tenth of the time that its methods take. A subclass may override those."""
    torch, capsule = sys.modules["torch"], getattr(kind, "__dlpack_c_exchange_api__", None)
    if kind not in (torch.Tensor, torch.nn.Parameter) or '"dlpack_exchange_api"' not in repr(capsule):
        return 0
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    version, *_, dltensor_from_py_object_no_sync = (ctypes.c_uint64 * 6).from_address(table)
    return dltensor_from_py_object_no_sync if version & 0xFFFFFFFF == 1 else 0


def _glances(library: Library) -> tuple[Any, ...]:
    address, identity = library.address_source.format("x"), library.identity_source.format("x")
    negated = library.negated_source.format("x") or "False"
    keys = {
        structures.EXACT: f"{identity}, at & 15 if at else None, at & 15 and {negated}, glance(x)[2:]",
        structures.SPECIALIZED: f"{identity}, not at & 15, at & 15 and {negated}",
    }
    return (
        *(eval(f"lambda x: (at := {address}, ({keys[mode]}))", {"glance": library.glance}) for mode in sorted(keys)),
    )


def is_immutable(value: Any) -> bool:
    """Whether the same object is always the same constant."""
    kind: Any = type(value)
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    if (
        kind in SIMPLE_TYPES
        or kind in (float, bytes)
        or isinstance(value, getattr(sys.modules.get("numpy"), "dtype", ()))
    ):
        return True
    return not hasattr(kind, "__constexpr__") and is_its_own_key(kind)


def number_of(constant: Any) -> int:
    """Equal constants have one number, and no number is given twice, so forgetting them only costs time."""
    if len(_numbers) >= _MOST_CONSTANTS:
        _numbers.clear()
    return _numbers.setdefault(freeze(constant), next(_counter)) | is_immutable(constant)
