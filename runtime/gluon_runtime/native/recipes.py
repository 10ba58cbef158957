"""Writes the recipes of the native launcher: the bytes of some launches, and where a call's values go in them."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from gluon_runtime.cuda import CudaExecutable
from gluon_runtime.descriptor import TMA_ALIGNMENT
from gluon_runtime.elements import ITEMSIZE, float_bytes, integer_range, is_float
from gluon_runtime.native import launcher
from gluon_runtime.native.launcher import Map, Move, Recipe, Step
from gluon_runtime.operands import grid_limits
from gluon_runtime.packing import CONFIG
from gluon_runtime.program import Param

_LARGEST = (1 << 63) - 1


class Unsupported(Exception):
    """The native launcher cannot make this launch."""


@dataclass(slots=True)
class Value:
    """Stands for the value at this index, of those that the native launcher collects in each call."""

    index: int
    is_float: bool = False


class Launch(NamedTuple):
    """What `Executable.launcher` takes, with a `Value` for each number that changes from call to call."""

    executable: Any
    grid: Sequence[Any]  # three extents
    stream: Value
    values: Sequence[Any]


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _words(rows: Iterable[Sequence[int]]) -> bytes:
    return array("q", chain.from_iterable(rows)).tobytes()


class _Writer:
    def __init__(self) -> None:
        self.template = bytearray()
        self.moves: list[Move] = []
        self.maps: list[Map] = []
        self.steps: list[Step] = []

    def add(self, launch: Launch) -> None:
        """Its part of the buffer is as in `packing`, and then has the list of parameters."""
        executable = launch.executable
        if not isinstance(executable, CudaExecutable) or (metadata := executable.metadata).global_scratch:
            raise Unsupported
        start = len(self.template) + -len(self.template) % launcher.MAP_SIZE
        offsets = [start + offset for offset in executable.layout.offsets]
        config = start + struct.calcsize(executable.layout.format)
        self.template += bytes(config - len(self.template))
        self.template += CONFIG.pack(0, 0, 0, metadata.num_warps * metadata.warp_size, 1, 1, metadata.shared, 0)
        self.template += executable.attributes
        self.steps.append(
            Step(_address(executable.submit), executable.function, config, len(self.template), len(offsets))
        )
        self.template += _words([offsets, [0]])
        (x, y, z), limits = launch.grid, grid_limits(metadata)
        self._integer(x, config, 4, 1, limits[0], metadata.cluster_size, metadata.num_ctas)
        self._integer(y, config + 4, 4, 1, limits[1])
        self._integer(z, config + 8, 4, 1, limits[2])
        self._integer(launch.stream, config + CONFIG.size - 8, 8, 0, _LARGEST)
        places = iter(offsets)
        for param, value in zip(metadata.params, launch.values, strict=True):
            if param.kind == "descriptor":
                self._descriptor(executable, param, value, places)
            else:
                self._number(value, next(places), "u64" if param.kind == "pointer" else param.dtype)

    def _integer(
        self, value: Any, offset: int, size: int, least: int, most: int, unit: int = 1, factor: int = 1
    ) -> None:
        if type(value) is Value:
            self.moves.append(Move(value.index, offset, size, least, min(most, _LARGEST), unit, factor))
        elif least <= value <= most and not value % unit:
            self.template[offset : offset + size] = (int(value) * factor).to_bytes(size, "little", signed=least < 0)
        else:
            raise Unsupported

    def _number(self, value: Any, offset: int, dtype: str) -> None:
        if not is_float(dtype):
            valid = integer_range(dtype)
            self._integer(value, offset, ITEMSIZE[dtype], valid.start, valid.stop - 1)
        elif type(value) is not Value:
            self.template[offset : offset + ITEMSIZE[dtype]] = float_bytes(value, dtype)
        elif value.is_float and dtype in ("fp32", "fp64"):
            self.moves.append(Move(value.index, offset, launcher.FP32 if dtype == "fp32" else 8))
        else:
            raise Unsupported

    def _descriptor(self, executable: CudaExecutable, param: Param, geometry: Any, places: Any) -> None:
        """The limits are those of `Geometry.check`, but an empty tensor is left to Python."""
        address, shape, strides, padding, rounds_to_tf32, window = geometry
        encoder, itemsize = executable.descriptor_encoder(param), ITEMSIZE[param.dtype]
        if window or encoder.tile.fp4_padded:
            raise Unsupported
        at, *rest = (next(places) for _ in range(1 + 2 * len(shape)))
        self._integer(address, at, 8, 0, _LARGEST, TMA_ALIGNMENT)
        for extent, offset in zip(shape, rest):
            self._integer(extent, offset, 4, 1, (1 << 31) - 1)
        for stride, offset in zip(strides[:-1], rest[len(shape) :]):
            self._integer(stride, offset, 8, 0, (1 << 40) // itemsize - 1, TMA_ALIGNMENT // itemsize)
        self._integer(strides[-1], rest[-1], 8, 1, 1)
        encode = _address(executable.gpu.driver.library.cuTensorMapEncodeTiled)
        lists = map(_address, encoder.tiled)
        fixed = encoder.type_for(rounds_to_tf32), *lists, *encoder.last_arguments(padding)[1:]
        self.maps.append(Map(at, rest[len(shape)], len(shape), itemsize, encode, *fixed))


def _recover(executables: list[CudaExecutable], steps: list[Step], number: int, status: int, buffer: int) -> None:
    executable, step = executables[number], steps[number]
    executable.recover(status, executable.submit_arguments(buffer + step.config, buffer + step.pointers))


def write(
    launches: Sequence[Launch],
    guards: Iterable[Callable[[], bool] | None],
    stream: Callable[..., int],
    finish: Callable[..., Any],
    allocators: Iterable[Callable[[], Any]] = (),
) -> Recipe:
    """Raises Unsupported if the native launcher cannot make one of the launches."""
    writer = _Writer()
    for launch in launches:
        writer.add(launch)
    if len(writer.template) > launcher.MOST_BYTES:
        raise Unsupported
    tables = bytes(writer.template), *map(_words, (writer.moves, writer.maps, writer.steps))
    recover = partial(_recover, [launch.executable for launch in launches], writer.steps)
    return Recipe((*filter(None, guards),), (), {}, stream, (*allocators,), *tables, recover, finish)
