"""Tensor maps. Their 128 bytes are opaque to kernels, so the emulator has a format of its own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gluon_runtime.emulator.arguments import Descriptor
from gluon_runtime.emulator.core.clocks import THREADS
from gluon_runtime.emulator.core.registers import DTYPES, Lanes
from gluon_runtime.emulator.core.scalars import FLOAT_NAMES, element_size
from gluon_runtime.emulator.core.shared import DATA
from gluon_runtime.emulator.core.strand import Strand
from gluon_runtime.emulator.ptx.decoder import Decoder
from gluon_runtime.emulator.ptx.machine import WINDOW_SHIFT, Machine
from gluon_runtime.emulator.ptx.opcodes import ORDERING, SHARED, Opcode, instruction
from gluon_runtime.program import Param

SIZE = 128
# The fields have the names and the codes that `tensormap.replace` gives them. Dimensions go innermost first.
_FIELDS: list[tuple] = [
    ("global_address", "u8"),
    ("global_stride", "u8", 4),  # in bytes, from the second dimension on
    ("global_dim", "u4", 5),
    ("box_dim", "u4", 5),
    ("element_stride", "u4", 5),
    *((name, "u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "swizzle_atomicity")),
    ("fill_mode", "u8"),
]
_LAYOUT = np.dtype(_FIELDS)
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "f32", "f32")
_PADDED_FP4 = 14  # 8 bytes in global memory take 16 in shared memory; extents count 4-bit values
_SWIZZLES = (0, 32, 64, 128)


@dataclass(frozen=True)
class TensorMap:
    """Decoded, with dimensions outermost first. Padded 4-bit values are counted in bytes."""

    address: int
    kind: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    swizzle: int
    nan_fill: bool
    padded: bool

    @property
    def element(self) -> int:
        return DTYPES[self.kind].itemsize


def encode(param: Param, descriptor: Descriptor) -> bytes:
    assert param.tile
    tile, size, rank = param.tile, element_size(param.dtype), len(descriptor.shape)
    kind = FLOAT_NAMES.get(param.dtype, param.dtype.replace("i", "s"))
    fields = np.zeros((), _LAYOUT)
    fields["global_address"] = descriptor.base.address
    fields["global_stride"][: rank - 1] = [stride * size for stride in descriptor.strides[-2::-1]]
    fields["global_dim"][:rank] = descriptor.shape[::-1]
    fields["box_dim"][:rank] = tile.box[::-1]
    fields["element_stride"] = 1
    fields["rank"] = rank - 1
    fields["elemtype"] = _ELEMENTS.index(kind if kind in _ELEMENTS else f"u{8 * size}")
    fields["swizzle_mode"] = _SWIZZLES.index(tile.swizzle)
    fields["fill_mode"] = descriptor.padding == "nan"
    if tile.fp4_padded:
        fields["elemtype"] = _PADDED_FP4
        fields["global_dim"][0] *= 2
        fields["box_dim"][0] = 128
    return fields.tobytes()


@lru_cache(maxsize=256)
def _decode(raw: bytes) -> TensorMap | str:
    """The map, or what is wrong with it."""
    fields = np.frombuffer(raw, _LAYOUT)[0]
    rank, code, mode = int(fields["rank"]) + 1, int(fields["elemtype"]), int(fields["swizzle_mode"])
    shape, box = (fields[name][:rank][::-1].tolist() for name in ("global_dim", "box_dim"))
    if rank > 5 or not all(0 < extent <= 256 for extent in box) or not fields["global_address"]:
        return "it has not been filled in, or its box is larger than 256"
    steps = fields["element_stride"][:rank]
    if fields["interleave_layout"] or fields["swizzle_atomicity"] or mode > 3 or (steps != 1).any():
        return "the emulator knows no interleaving, element strides or special swizzles"
    if padded := code == _PADDED_FP4:
        shape[-1], box[-1], code = shape[-1] // 2, box[-1] // 2, 0
    if code >= len(_ELEMENTS):
        return f"the emulator does not know element type {code}"
    size, address = DTYPES[_ELEMENTS[code]].itemsize, int(fields["global_address"])
    strides, row = fields["global_stride"][: rank - 1][::-1].tolist(), box[-1] * size * (1 + padded)
    if any(each % 16 for each in (address, row, *strides)):
        return "its base, its strides and the rows of its box must be multiples of 16 bytes"
    if mode and row > _SWIZZLES[mode]:
        return "the rows of its box are wider than its swizzle"
    nan_fill = bool(fields["fill_mode"])
    return TensorMap(
        address, _ELEMENTS[code], tuple(shape), (*strides, size), tuple(box), _SWIZZLES[mode], nan_fill, padded
    )


def _in_global(machine: Machine, address: int, verb: str) -> np.ndarray:
    if address % 64:
        raise machine.fault_here("misaligned", "a tensor map is not aligned to 64 bytes", verb)
    allocation = machine.memory.find(machine, address, SIZE, verb)
    if verb == "written":
        machine.memory.writable(machine, allocation, 1)
    return allocation.storage[address - allocation.start :][:SIZE]


def read(machine: Machine, address: int) -> TensorMap:
    found = _decode(_in_global(machine, address, "read").tobytes())
    if isinstance(found, str):
        kind = "misaligned" if "multiples" in found else "uninitialized"
        raise machine.fault_here(kind, f"a tensor descriptor cannot be used: {found}", "used")  # type: ignore[arg-type]
    return found


def _in_shared(machine: Machine, warp: int, address: int, writing: bool) -> np.ndarray:
    place, owner = machine.shared.span(warp, address, SIZE, SIZE, DATA)
    if machine.checks:
        access = machine.clocks.by_unit(machine.origin, THREADS, [warp], machine.clocks.column(THREADS, warp))
        check = machine.shared.check_write if writing else machine.shared.check_read
        check(np.arange(place // 16, (place + SIZE) // 16), 16, access, owner)
    return machine.shared.data[place : place + SIZE]


@instruction("tensormap.replace", "|".join([*(field[0] for field in _FIELDS), SHARED, "tile|global|b1024|b32|b64"]))
def _replace(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    name = op.pick(*(field[0] for field in _FIELDS))

    def run(machine: Machine, warp: int, address: int, *operands: int) -> None:
        shared = op.spaces == ["shared"] or address >> WINDOW_SHIFT
        raw = _in_shared(machine, warp, address, True) if shared else _in_global(machine, address, "written")
        raw.view(_LAYOUT)[name][(0, *operands[:-1])] = operands[-1]

    decoder.for_each_thread(run, decoder.place(args[0]), *(decoder.value(text, op.type) for text in args[1:]))


@instruction("tensormap.cp_fenceproxy", rf"global|{SHARED}|tensormap::generic|{ORDERING}|sync|aligned")
def _publish(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    operands = decoder.place(args[0]), decoder.place(args[1])
    decoder.kernel.batchable = False

    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        for part, (target, source) in strand.alike(lanes, *operands):
            _in_global(machine, target, "written")[:] = _in_shared(machine, strand.warps_of(part)[0], source, False)

    decoder.effect(run, operands, together=32)
