"""Generates the function that turns a launch's values into the driver's bytes and submits them.

One `struct.pack_into` fills a buffer that the driver's arguments already point into:

    the kernel's parameters | grid, block, shared bytes, stream | attribute list and count

The last two parts are a CUlaunchConfig. Each launch in progress holds a buffer of its own, so threads need no lock.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from gluon_runtime.descriptor import Geometry
from gluon_runtime.elements import FP32_MAX, ITEMSIZE, float_bytes, integer_range, is_float
from gluon_runtime.errors import LaunchError
from gluon_runtime.operands import checked_grid
from gluon_runtime.program import Metadata, Param

CONFIG = struct.Struct("<3I3II4xQ")  # grid, block, shared bytes, stream
ATTRIBUTES = struct.Struct("<QI4x")
_BUFFER_ALIGNMENT = 64  # of a tensor map
_INTEGER_CODES = {
    "i1": "?",
    "i8": "b",
    "u8": "B",
    "i16": "h",
    "u16": "H",
    "i32": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
}


class Submitter(Protocol):
    """A vendor's side of a launch."""

    metadata: Metadata
    layout: Layout
    attributes: bytes  # what follows CONFIG
    submit: Callable[..., int]  # gives the driver's status

    def submit_arguments(self, config: int, pointers: int) -> tuple[Any, ...]:
        """The arguments of `submit`, given the addresses of the configuration and of the list of parameters."""

    def descriptor_encoder(self, param: Param) -> Callable[[Geometry], bytes]:
        """A function for the bytes that stand for a descriptor's base."""

    def recover(self, status: int, arguments: tuple[Any, ...]) -> None:
        """Fixes the cause of a failed `submit` and repeats it, or raises LaunchError."""


class Layout(NamedTuple):
    format: str
    offsets: list[int]  # of each parameter as the kernel declares them; a descriptor is several


def _fields(param: Param, handle_size: int) -> list[tuple[str, int, int]]:
    """The struct code, size and alignment of each piece of a parameter."""
    if param.kind == "pointer":
        return [("Q", 8, 8)]
    if param.kind == "scalar":
        size = ITEMSIZE[param.dtype]
        return [(_INTEGER_CODES.get(param.dtype) or {4: "f", 8: "d"}.get(size, f"{size}s"), size, size)]
    rank = param.tile.rank if param.tile else 0
    return [(f"{handle_size}s", handle_size, min(handle_size, 64)), *[("i", 4, 4)] * rank, *[("q", 8, 8)] * rank]


def layout_of(params: tuple[Param, ...], handle_size: int) -> Layout:
    codes, offsets, end = [], [], 0
    for param in params:
        for code, size, alignment in _fields(param, handle_size):
            codes.append(f"{-end % alignment}x{code}")
            offsets.append(end + -end % alignment)
            end = offsets[-1] + size
    return Layout(f"<{''.join(codes)}{-end % 8}x", offsets)


def _value_source(param: Param, name: str) -> str:
    if param.kind == "descriptor":
        return f"*encode_{name}({name})"
    if param.kind == "pointer" or not is_float(param.dtype) or param.dtype == "fp64":
        return name
    if param.dtype == "fp32":  # struct refuses what would round to infinity
        return f"({name} if {-FP32_MAX} <= {name} <= {FP32_MAX} else round_fp32({name}))"
    return f"float_bytes({name}, {param.dtype!r})"


_TEMPLATE = """\
def launch(grid, stream, {names}):
    rank = len(grid) if type(grid) is tuple else 0
    if rank == 1:
        (x,) = grid
        y = z = 1
    elif rank == 2:
        x, y = grid
        z = 1
    else:
        x, y, z = grid if rank == 3 else checked_grid(grid, metadata)
    try:
        slot = take_slot()
    except IndexError:
        slot = new_slot()
    try:
        pack(slot[0], 0, {values}{x}, y, z, fixed, stream)
    except (StructError, TypeError):
        explain(grid, ({passed}))
        raise
    if x and y and z and (status := submit(*slot[1])):
        checked_grid(grid, metadata)
        recover(status, slot[1])
    return_slot(slot)
"""


def make_launcher(submitter: Submitter, params: tuple[Param, ...], passed: tuple[bool, ...]) -> Callable[..., None]:
    """See `Executable.launcher`. A pointer's value is its address, and a descriptor's is its geometry."""
    metadata = submitter.metadata
    layout = submitter.layout
    names = [f"v{position}" for position in range(len(passed))]
    used = [name for name, is_passed in zip(names, passed) if is_passed]
    slots: list[Any] = []
    namespace = {
        "pack": struct.Struct(layout.format + "3I16s4xQ").pack_into,
        "fixed": struct.pack("<4I", metadata.num_warps * metadata.warp_size, 1, 1, metadata.shared),
        "metadata": metadata,
        "take_slot": slots.pop,
        "return_slot": slots.append,
        "new_slot": lambda: _new_slot(submitter, layout),
        "submit": submitter.submit,
        "recover": submitter.recover,
        "explain": lambda grid, values: _explain(metadata, params, grid, values),
        "checked_grid": checked_grid,
        "float_bytes": float_bytes,
        "round_fp32": lambda value: struct.unpack("<f", float_bytes(value, "fp32"))[0],
        "StructError": struct.error,
    }
    for name, param in zip(used, params):
        if param.kind == "descriptor":
            namespace[f"encode_{name}"] = _cached_encoder(submitter.descriptor_encoder(param))
    source = _TEMPLATE.format(
        names=", ".join(names),
        values="".join(f"{_value_source(param, name)}, " for name, param in zip(used, params)),
        passed="".join(f"{name}, " for name in used),
        x="x" if metadata.num_ctas == 1 else f"x * {metadata.num_ctas:d}",
    )
    exec(compile(source, f"<launcher of {metadata.name}>", "exec"), namespace)
    return namespace["launch"]  # type: ignore[return-value]


def _cached_encoder(encode: Callable[[Geometry], bytes]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    @lru_cache(maxsize=1024)
    def fields(geometry: tuple[Any, ...]) -> tuple[Any, ...]:
        return encode(Geometry(*geometry)), *geometry[1], *geometry[2]

    return fields


def _new_slot(submitter: Submitter, layout: Layout) -> tuple[Any, ...]:
    """A buffer, the arguments of `submit` that point into it, and what else must stay alive."""
    config = struct.calcsize(layout.format)
    size = config + CONFIG.size + len(submitter.attributes)
    memory = ctypes.create_string_buffer(size + _BUFFER_ALIGNMENT)
    skip = -ctypes.addressof(memory) % _BUFFER_ALIGNMENT
    start, buffer = ctypes.addressof(memory) + skip, memoryview(memory).cast("B")[skip : skip + size]
    buffer[config + CONFIG.size :] = submitter.attributes
    pointers = (ctypes.c_void_p * (len(layout.offsets) + 1))(*(start + offset for offset in layout.offsets))
    return buffer, submitter.submit_arguments(start + config, ctypes.addressof(pointers)), pointers


def _explain(metadata: Metadata, params: tuple[Param, ...], grid: Any, values: tuple[Any, ...]) -> None:
    """Raises the LaunchError for values that did not pack."""
    checked_grid(grid, metadata)
    for param, value in zip(params, values):
        if param.kind == "scalar" and not is_float(param.dtype) and int(value) not in integer_range(param.dtype):
            raise LaunchError(
                f"{metadata.name}: argument '{param.name}': {value} does not fit in {param.dtype}"
            ) from None
        if param.kind == "descriptor" and not all(hasattr(item, "__index__") for item in (*value[1], *value[2])):
            raise LaunchError(
                f"{metadata.name}: argument '{param.name}': its shape and strides must be integers"
            ) from None
