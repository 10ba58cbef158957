"""Copies between shared memory and the tensor that a tensor map describes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gluon_runtime.emulator.core.global_memory import Allocation
from gluon_runtime.emulator.core.history import Actor
from gluon_runtime.emulator.core.shared import DATA
from gluon_runtime.emulator.core.tracked import PIECES, Region
from gluon_runtime.emulator.ptx import atomics, tensor_map
from gluon_runtime.emulator.ptx.copies import BULK, CHUNK, collect, deliver, start_load, write_out
from gluon_runtime.emulator.ptx.decoder import Decoder
from gluon_runtime.emulator.ptx.machine import BULK_STORE, Machine
from gluon_runtime.emulator.ptx.opcodes import Opcode, instruction
from gluon_runtime.emulator.ptx.tensor_map import TensorMap

_WINDOWS_KEPT = 4096  # other CTAs load the same boxes
_ALIGNMENT = 128  # of a box in shared memory
_PADDED_ALIGNMENT = 64  # of the first column, for padded 4-bit values
_OFFSET_BITS = {3: 16, 4: 8, 5: 5}  # of an im2col load, by its rank
_NAN = {"f16": 0x7FFF, "bf16": 0x7FFF, "f32": 0x7FFFFFFF, "f64": (1 << 63) - 1}


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """The swizzle acts on absolute addresses in shared memory, for copies and for MMAs alike."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4 if span else addresses


def _chunks(machine: Machine, warp: int, address: int, tensor: TensorMap, boxes: int) -> Region:
    """Where the chunks of some boxes lie in shared memory, in row-major order."""
    key = machine.origin, address, tensor.box, tensor.kind, tensor.swizzle, tensor.padded, boxes
    if key not in machine.plans:
        row = tensor.box[-1] * tensor.element * (1 + tensor.padded)
        pitch, rows = tensor.swizzle or row, boxes * math.prod(tensor.box[:-1])
        place, owner = machine.shared.span(warp, address, rows * pitch, _ALIGNMENT, DATA)
        start = address & 0xFFFFFF
        dense = start + np.add.outer(np.arange(rows) * pitch, np.arange(0, row, CHUNK)).ravel()
        index = (swizzled(dense, tensor.swizzle) + (place - start)) // CHUNK
        machine.plans[key] = Region(machine.shared, index, CHUNK, owner)
    return machine.plans[key]


class _Window:
    """The part of a box that lies inside the tensor."""

    def __init__(self, machine: Machine, tensor: TensorMap, corner: list[int], verb: str) -> None:
        step = _PADDED_ALIGNMENT if tensor.padded else CHUNK
        if tensor.padded:
            corner = [*corner[:-1], corner[-1] // 2]
        if corner[-1] * tensor.element % step:
            headline = f"a TMA copy starts at column {corner[-1]}, which is not a multiple of {step} bytes"
            raise machine.fault_here("misaligned", headline, "issued")
        starts = [max(first, 0) for first in corner]
        stops = [min(first + size, extent) for first, size, extent in zip(corner, tensor.box, tensor.shape)]
        self.tensor, self.shape = tensor, tuple(stop - start for start, stop in zip(starts, stops))
        self.in_box = tuple(slice(start - first, stop - first) for first, start, stop in zip(corner, starts, stops))
        self.allocation: Allocation | None = None
        if min(self.shape) > 0:
            # Ragged descriptors reach their rows through huge strides, whose sum wraps around.
            self.address = (tensor.address + sum(at * stride for at, stride in zip(starts, tensor.strides))) % 2**64
            span = sum((size - 1) * stride for size, stride in zip(self.shape, tensor.strides)) + tensor.element
            self.allocation = machine.memory.find(machine, self.address, span, verb, anchor=tensor.address)

    def overrun(self) -> None:
        """A store goes on past the end of a ragged row, to the next 16 bytes."""
        columns = self.shape[-1] + -self.shape[-1] % (CHUNK // self.tensor.element)
        self.shape, self.in_box = (*self.shape[:-1], columns), (*self.in_box[:-1], slice(columns))

    @cached_property
    def _pieces(self) -> tuple[np.ndarray, int, int]:
        assert self.allocation
        row = self.shape[-1] * self.tensor.element
        size = math.gcd(row, CHUNK)
        first = (self.address - self.allocation.pieces(size)[0]) // size
        return _distances((*self.shape[:-1], row // size), self.tensor.strides[:-1], size), first, size

    def pieces(self) -> tuple[np.ndarray, int]:
        """Their indices in the allocation, and their size."""
        distances, first, size = self._pieces
        return distances + first, size


@lru_cache(maxsize=64)
def _distances(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> np.ndarray:
    """Of the pieces of a box from its first."""
    index = np.arange(shape[-1])
    for extent, stride in zip(shape[-2::-1], strides[::-1]):
        index = np.add.outer(np.arange(extent) * (stride // size), index).ravel()
    return index


def _read_box(machine: Machine, actor: Actor, tensor: TensorMap, corner: list[int]) -> np.ndarray:
    windows, key = machine.plans.setdefault(("windows",), {}), (tensor, *corner)
    if (window := windows.get(key)) is None:
        if len(windows) == _WINDOWS_KEPT:
            windows.clear()
        window = windows[key] = _Window(machine, tensor, corner, "read")
    dtype, elements = PIECES[tensor.element], None
    if window.allocation:
        index, size = window.pieces()
        machine.memory.read(machine, window.allocation, index, size, actor)
        elements = window.allocation.pieces(size)[1].take(index).view(dtype)
        if window.shape == tensor.box:
            return elements
    box = np.full(tensor.box, _NAN.get(tensor.kind, 0) if tensor.nan_fill else 0, dtype)
    if elements is not None:
        box[window.in_box] = elements.reshape(window.shape)
    return box.ravel()


def _pixel_runs(machine: Machine, tensor: TensorMap, start: list[int]) -> Iterator[tuple[list[int], int]]:
    """The pixels of an im2col load, as the first of each run along W and the run's length."""
    assert tensor.window
    (steps, lower, upper), at, left = tensor.window, start[:-1], tensor.box[0]
    ends = [extent + offset for extent, offset in zip(tensor.shape[1:], upper)]
    if not all(first <= position < end for first, position, end in zip(lower, at[1:], ends)):
        headline = f"an im2col load starts at {start}, outside the pixel box from {list(lower)} up to {ends}"
        raise machine.fault_here("out-of-bounds", headline, "issued")
    while left:
        count = min(len(range(at[-1], ends[-1], steps[-2])), left)
        yield list(at), count
        left, dim = left - count, len(at) - 1
        at[dim] = ends[-1]
        while dim and at[dim] >= ends[dim - 1]:
            at[dim], dim = lower[dim - 1], dim - 1
            at[dim] += steps[dim]


def _read_pixels(
    machine: Machine, actor: Actor, tensor: TensorMap, start: list[int], offsets: tuple[int, ...]
) -> np.ndarray:
    """Each run is a box of a tensor that has only every few columns of pixels."""
    assert tensor.window
    step, bits, runs = tensor.window[0][-2], _OFFSET_BITS[len(start)], []
    if max(offsets) >> bits:
        headline = f"the offsets of an im2col load of rank {len(start)} go from 0 to {(1 << bits) - 1}, not {offsets}"
        raise machine.fault_here("out-of-bounds", headline, "issued")
    for at, count in _pixel_runs(machine, tensor, start):
        *outer, w = (position + offset for position, offset in zip(at, (0, *offsets)))
        thinned = replace(
            tensor,
            address=tensor.address + w % step * tensor.strides[-2],
            shape=(*tensor.shape[:-2], len(range(w % step, tensor.shape[-2], step)), tensor.shape[-1]),
            strides=(*tensor.strides[:-2], step * tensor.strides[-2], tensor.strides[-1]),
            box=(*[1] * len(outer), count, tensor.box[1]),
        )
        runs.append(_read_box(machine, actor, thinned, [*outer, w // step, start[-1]]))
    return np.concatenate(runs)


def _round_to_tf32(words: np.ndarray) -> np.ndarray:
    bits = words.view(np.uint32)
    rounded = bits + (bits >> 13 & 1) + np.uint32(0xFFF) & np.uint32(0xFFFFE000)
    return np.where(bits & 0x7FFFFFFF > 0x7F800000, np.uint32(0x7FFFE000), rounded)


def _corners(op: Opcode, coordinates: tuple[int, ...]) -> list[list[int]]:
    """Coordinates come innermost first. A gather or scatter has one column and four rows."""
    signed = [(each & 0xFFFFFFFF ^ 1 << 31) - (1 << 31) for each in coordinates]
    return [[row, signed[0]] for row in signed[1:]] if op.pick("tile::gather4", "tile::scatter4") else [signed[::-1]]


def _tensor(machine: Machine, actor: Actor, op: Opcode, address: int, corners: list[list[int]]) -> TensorMap:
    tensor = tensor_map.read(machine, address, actor)
    if bool(tensor.window) != ("im2col" in op):
        raise machine.fault_here(
            "assert", "only an im2col load takes an im2col descriptor, and it takes no other", "issued"
        )
    if len(tensor.shape) != len(corners[0]) or (len(corners) > 1 and tensor.box[0] != 1):
        raise machine.fault_here(
            "out-of-bounds", f"a TMA copy does not fit its descriptor's box, {tensor.box}", "issued"
        )
    return tensor


def _map_operand(decoder: Decoder, text: str) -> list[int]:
    address, _, coordinates = text.strip("[] ").partition(",")
    parts = coordinates.strip("{} \t").split(",")
    return [decoder.place(f"[{address}]"), *(decoder.value(part.strip(), "s32") for part in parts)]


_TENSOR = BULK + "|[1-5]d|tile|tile::gather4|tile::scatter4|im2col|cta_group::[12]"


@instruction("cp.async.bulk.tensor", _TENSOR)
@instruction("cp.reduce.async.bulk.tensor", f"{_TENSOR}|{atomics.OPERATIONS}")
def _copy(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    (_store if op.spaces[0] == "global" else _load)(decoder, op, args)


def _check_padded(machine: Machine, op: Opcode) -> None:
    target = machine.launch.metadata.target
    if target == "sm_90" or (target.startswith("sm_12") and "shared::cluster" in op):
        raise machine.fault_here("assert", f"on {target}, `{op.text}` cannot take padded 4-bit values", "issued")


class _Fetched(NamedTuple):
    tensor: TensorMap
    chunks: np.ndarray
    boxes: int
    size: int  # the bytes that count on the barrier


def _load(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    multicast, pair = "multicast::cluster" in op, "cta_group::2" in op
    offsets = decoder.vector(args[3], "u16").registers if "im2col" in op else ()

    descriptor, *coordinates = *_map_operand(decoder, args[1]), *offsets

    def fetch(machine: Machine, actor: Actor, address: int, operands: tuple[int, ...]) -> _Fetched:
        rank = len(operands) - len(offsets)
        corners = _corners(op, operands[:rank])
        tensor = _tensor(machine, actor, op, address, corners)
        if offsets:
            boxes = [_read_pixels(machine, actor, tensor, corners[0], operands[rank:][::-1])]
        else:
            boxes = [_read_box(machine, actor, tensor, corner) for corner in corners]
        data = np.concatenate(boxes) if len(boxes) > 1 else boxes[0]
        chunks = _round_to_tf32(data) if tensor.rounds_to_tf32 else data
        if tensor.padded:
            _check_padded(machine, op)
            chunks = np.pad(data.reshape(-1, 8), ((0, 0), (0, 8))).ravel()
        return _Fetched(tensor, chunks.view(PIECES[CHUNK]), len(boxes), data.nbytes)

    def run(machine: Machine, warp: int, target: int, barrier: int, mask: int, address: int, *operands: int) -> None:
        actor, targets = start_load(machine, warp, target, barrier, mask if multicast else None, pair)
        fetched = fetch(machine, actor, address, operands)
        for place, signalled in targets:
            region = _chunks(machine, warp, place, fetched.tensor, fetched.boxes)
            deliver(machine, warp, region, fetched.chunks, signalled, fetched.size)
        if machine.twins:
            machine.twins.copy_in(region, actor, coordinates, lambda by, at: fetch(machine, by, address, at).chunks)

    mask = decoder.value(args[3 + bool(offsets)] if multicast else "0", "u16")
    places = decoder.place(args[0]), decoder.place(args[2])
    decoder.for_each_thread(run, *places, mask, descriptor, *coordinates, varying=tuple(coordinates))


def _held(window: _Window, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices and values of a store's pieces. A GPU's arrays have room for the last overrun; NumPy's do not."""
    assert window.allocation
    index, size = window.pieces()
    if index.item(-1) < len(window.allocation.pieces(size)[1]):
        return index, values.view(PIECES[size])
    start, elements = window.allocation.pieces(values.itemsize)
    first = index * (size // values.itemsize) + (window.allocation.pieces(size)[0] - start) // values.itemsize
    index = np.add.outer(first, np.arange(size // values.itemsize)).ravel()
    return index[index < len(elements)], values[index < len(elements)]


def _store(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    def run(machine: Machine, warp: int, source: int, address: int, *coordinates: int) -> None:
        corners, actor = _corners(op, coordinates), machine.actor(BULK_STORE, warp)
        tensor = _tensor(machine, actor, op, address, corners)
        if min(map(min, corners)) < 0 or tensor.padded:
            problem = "padded 4-bit values" if tensor.padded else f"negative coordinates, {corners}"
            raise machine.fault_here("out-of-bounds", f"a TMA store cannot take {problem}", "issued")
        chunks, undefined = collect(machine, warp, _chunks(machine, warp, source, tensor, len(corners)))
        shape, dtype = (len(corners), *tensor.box), PIECES[tensor.element]
        reduce = atomics.operation(op, tensor.kind) if "reduce" in op.name else None
        for number, corner in enumerate(corners):
            window = _Window(machine, tensor, corner, "written")
            if not window.allocation:
                continue
            if undefined and np.count_nonzero(undefined.bits.view(dtype).reshape(shape)[number][window.in_box]):
                raise machine.never_written(undefined, "global memory")
            window.overrun()
            values = chunks.view(dtype).reshape(shape)[number][window.in_box].ravel()
            write_out(machine, actor, window.allocation, *_held(window, values), reduce, tensor.kind)

    source, (descriptor, *coordinates) = decoder.place(args[1]), _map_operand(decoder, args[0])
    decoder.for_each_thread(run, source, descriptor, *coordinates, varying=tuple(coordinates))
