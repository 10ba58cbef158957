"""Writes the recipes of the native launcher: the bytes of some launches, and where a call's values go in them."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

from gluon_runtime.cuda import MAP_SIZE, CudaExecutable
from gluon_runtime.descriptor import TMA_ALIGNMENT
from gluon_runtime.elements import ITEMSIZE, float_bytes, integer_range, is_float
from gluon_runtime.native import structures
from gluon_runtime.native.structures import Map, Move, Recipe, Step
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
    slope: int = 1  # it is multiplied by this, and then `base` is added
    base: int = 0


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


class _Field(NamedTuple):
    """A number among a launch's bytes."""

    offset: int
    size: int
    least: int = -_LARGEST - 1
    most: int = _LARGEST
    unit: int = 1
    factor: int = 1  # as in `Move`


def _descriptor_fields(param: Param, offsets: list[int]) -> Iterator[_Field]:
    """The limits are those of `Geometry.check`, but an empty tensor is left to Python."""
    rank, itemsize = len(offsets) // 2, ITEMSIZE[param.dtype]
    yield _Field(offsets[0], 8, 0, unit=TMA_ALIGNMENT)
    yield from (_Field(offset, 4, 1, (1 << 31) - 1) for offset in offsets[1 : 1 + rank])
    most, unit = (1 << 40) // itemsize - 1, TMA_ALIGNMENT // itemsize
    yield from (_Field(offset, 8, 0, most, unit) for offset in offsets[1 + rank : -1])
    yield _Field(offsets[-1], 8, 1, 1)


def _number_field(dtype: str, offset: int) -> _Field:
    if is_float(dtype):
        return _Field(offset, ITEMSIZE[dtype], factor=int(dtype != "fp32"))
    valid = integer_range(dtype)
    return _Field(offset, ITEMSIZE[dtype], valid.start, min(valid.stop - 1, _LARGEST))


class _Blank:
    """What all launches of a kernel share. Their bytes are as in `packing`, and then list the parameters' offsets."""

    def __init__(self, executable: CudaExecutable) -> None:
        metadata, layout, offsets = executable.metadata, executable.layout, iter(executable.layout.offsets)
        self.fields: list[_Field] = []
        self.floats: dict[int, str] = {}  # their dtypes, by the position of the field
        self.encoders = {}  # by the position of the parameter, with the offsets of the map and of the strides
        for position, param in enumerate(metadata.params):
            if param.tile:
                places = [*islice(offsets, 1 + 2 * param.tile.rank)]
                self.encoders[position] = executable.descriptor_encoder(param), places[0], places[-param.tile.rank]
                self.fields += _descriptor_fields(param, places)
                continue
            if is_float(dtype := "u64" if param.kind == "pointer" else param.dtype):
                self.floats[len(self.fields)] = dtype
            self.fields.append(_number_field(dtype, next(offsets)))
        config, (x, y, z) = struct.calcsize(layout.format), grid_limits(metadata)
        self.fields += _Field(config, 4, 1, x, metadata.cluster_size, metadata.num_ctas), _Field(config + 4, 4, 1, y)
        self.fields += _Field(config + 8, 4, 1, z), _Field(config + CONFIG.size - 8, 8, 0)
        block = metadata.num_warps * metadata.warp_size, 1, 1
        head = bytes(config) + CONFIG.pack(0, 0, 0, *block, metadata.shared, 0) + executable.attributes
        self.step = Step(0, _address(executable.submit), executable.function, config, len(head), len(layout.offsets))
        self.template = head + _words([layout.offsets, [0]])
        self.template += bytes(-len(self.template) % MAP_SIZE)


_blank_of = cache(_Blank)  # code is never unloaded either


class _Writer:
    def __init__(self) -> None:
        self.template = bytearray()
        self.moves: list[Move] = []
        self.maps: list[Map] = []
        self.steps: list[Step] = []

    def add(self, launch: Launch) -> None:
        if not isinstance(launch.executable, CudaExecutable) or launch.executable.metadata.global_scratch:
            raise Unsupported
        blank, start, numbers = _blank_of(launch.executable), len(self.template), list[Any]()
        self.template += blank.template
        self.steps.append(Step(start, *blank.step[1:]))
        for position, value in enumerate(launch.values):
            if position in blank.encoders:
                numbers += value[0], *value[1], *value[2]
                encoder, at, strides = blank.encoders[position]
                self.maps.append(Map(start + at, start + strides, *_map_arguments(encoder, *value[3:])))
            else:
                numbers.append(value)
        numbers += *launch.grid, launch.stream
        for position, dtype in blank.floats.items():
            numbers[position] = _float_bits(numbers[position], dtype)
        for number, (offset, size, least, most, unit, factor) in zip(numbers, blank.fields, strict=True):
            offset += start
            if type(number) is Value and not unit & unit - 1:
                mask = (1 << 8 * size) - 1 if size < 8 else -1
                self.moves.append(
                    Move(number.index, number.slope, number.base, offset, mask, least, most, unit - 1, factor)
                )
            elif type(number) is not Value and least <= number <= most:
                number = int(number) * (factor or 1)
                self.template[offset : offset + size] = number.to_bytes(size, "little", signed=least < 0)
            else:
                raise Unsupported


@cache
def _map_arguments(encoder: Any, padding: str, rounds_to_tf32: bool, window: Any) -> tuple[int, ...]:
    """A `Map` without its offsets."""
    if window or encoder.tile.fp4_padded:
        raise Unsupported
    encode, box, steps = map(_address, (encoder.gpu.driver.library.cuTensorMapEncodeTiled, *encoder.tiled))
    arguments = encoder.type_for(rounds_to_tf32), box, steps, *encoder.last_arguments(padding)[1:]
    return encoder.rank, ITEMSIZE[encoder.param.dtype], encode, *arguments


def _float_bits(number: Any, dtype: str) -> Any:
    if type(number) is not Value:
        return int.from_bytes(float_bytes(number, dtype), "little", signed=True)
    if not number.is_float or dtype not in ("fp32", "fp64"):
        raise Unsupported
    return number


def _recover(executables: list[CudaExecutable], steps: list[Step], number: int, status: int, buffer: int) -> None:
    executable, step, start = executables[number], steps[number], buffer + steps[number].start
    executable.recover(status, executable.submit_arguments(start + step.config, start + step.pointers))


def write(
    launches: Sequence[Launch],
    guards: Iterable[Callable[[], bool] | None],
    stream: Callable[..., int],
    finish: Callable[..., Any] | tuple[Any],
    allocators: Iterable[Callable[[], Any]] = (),
) -> Recipe:
    """Raises Unsupported if the native launcher cannot make one of the launches."""
    writer = _Writer()
    for launch in launches:
        writer.add(launch)
    if len(writer.template) > structures.MOST_BYTES:
        raise Unsupported
    tables = bytes(writer.template), _words(writer.moves), _words(writer.maps), _words(writer.steps)
    recover = partial(_recover, [launch.executable for launch in launches], writer.steps)
    return Recipe(b"", b"", (*filter(None, guards),), (), {}, stream, (*allocators,), *tables, recover, finish)
