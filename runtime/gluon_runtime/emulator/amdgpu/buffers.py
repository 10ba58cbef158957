"""Buffer resources, and the accesses through them. A resource is two registers: its base and its size in bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gluon_runtime.emulator.amdgpu.arithmetic import resize
from gluon_runtime.emulator.amdgpu.atomics import note_flag, update_of
from gluon_runtime.emulator.amdgpu.decoder import Decoder
from gluon_runtime.emulator.amdgpu.memory import piece_size, stored_as, to_rows, written_bytes
from gluon_runtime.emulator.amdgpu.registry import Call, amdgcn
from gluon_runtime.emulator.amdgpu.types import I64, Unsupported, Value, integer
from gluon_runtime.emulator.amdgpu.workgroups import Workgroups
from gluon_runtime.emulator.core.atomics import update_global
from gluon_runtime.emulator.core.clocks import THREADS, Unit
from gluon_runtime.emulator.core.flags import VOLATILE, Ordering
from gluon_runtime.emulator.core.registers import ALL, Lanes, Vector
from gluon_runtime.emulator.core.strand import Strand
from gluon_runtime.emulator.core.tracked import PIECES, as_bytes

_UNBOUNDED = (1 << 31) - 16  # a resource this large bounds no array: it only drops the masked lanes
_NEGATIVE = 3 << 30  # masked lanes have offsets just above 2 ** 31, so these come from a negative index
_VOLATILE = 1 << 31
_ADDS_THREAD_ID = 1 << 23
_ATOMICS = {"swap": "xchg", "cmpswap": "cmpxchg", "smax": "max", "smin": "min", "inc": "uinc_wrap", "dec": "udec_wrap"}
_ATOMICS |= {name: name for name in ("add", "sub", "umax", "umin", "and", "or", "xor", "fadd", "fmax", "fmin")}


@amdgcn("make.buffer.rsrc")
def _make_resource(d: Decoder, call: Call) -> Value:
    base, _, size, flags = call.args
    if d.target.startswith("gfx9") and d.immediate(flags) & _ADDS_THREAD_ID:
        raise Unsupported("buffer resources that add the thread's id")
    return Value(call.type, base.registers + resize(d, size, I64).registers)


class BufferAccess:
    """`size` bytes per lane, at `base + offset + scalar offset`. The range check leaves the scalar offset out."""

    def __init__(self, d: Decoder, args: Sequence[Value], size: int, element: int, verb: str, shift: int = 0) -> None:
        (self.base, self.limit), self.offset, self.scalar = args[0].registers, args[1].register, args[2].register
        self.reads = (self.base, self.offset, self.scalar)
        self.size, self.verb, self.shift = size, verb, shift
        self.whole, self.element = piece_size(size), piece_size(size, element)
        self.arguments = d.provenance(self.base)

    def pieces(
        self, cohort: Workgroups, strand: Strand, lanes: Lanes
    ) -> Iterator[tuple[slice | np.ndarray, Lanes, np.ndarray, int, int]]:
        """For each piece: which of `lanes` are in range, those lanes, their addresses, its offset and its size."""
        offsets = (strand.get(self.offset, "u32", lanes) + self.shift).astype(np.int64)
        limits = strand.get(self.limit, "s64", lanes)
        addresses = strand.get(self.base, "s64", lanes) + offsets + strand.get(self.scalar, "u32", lanes)
        room = limits - offsets
        inside = room >= self.size
        everyone = np.count_nonzero(inside) == len(inside)
        is_signed = (limits >= _UNBOUNDED) & (limits < _NEGATIVE)  # a larger resource means its offsets to be unsigned
        if not everyone and np.count_nonzero(negative := (offsets >= _NEGATIVE) & is_signed):
            headline = f"a buffer instruction has the negative offset {offsets[negative][0] - (1 << 32)}, in bytes"
            raise cohort.fault_here("out-of-bounds", headline, self.verb, advice="Check the mask and the offsets.")
        # The hardware checks each dword by itself, and takes wide accesses at any element.
        straddles = not everyone and np.count_nonzero(~inside & (room > 0))
        askew = np.bitwise_or.reduce(addresses if everyone else addresses[inside]) & self.whole - 1
        piece = min(self.element, 4) if straddles else self.element if askew else self.whole
        for at in range(0, self.size, piece):
            if everyone:
                yield ALL, lanes, addresses, at, piece
            elif len(chosen := np.flatnonzero(room >= at + piece)):
                yield chosen, chosen if isinstance(lanes, slice) else lanes[chosen], addresses[chosen], at, piece

    def load(
        self, cohort: Workgroups, strand: Strand, lanes: Lanes, ordering: Ordering | None = None, unit: Unit = THREADS
    ) -> np.ndarray:
        """As [lane, byte], with zeros where it is out of range."""
        data = np.zeros((len(strand.ids(lanes)), self.size), np.uint8)
        for chosen, active, addresses, at, piece in self.pieces(cohort, strand, lanes):
            part = cohort.load_global(strand, active, addresses, at, piece, self.arguments(), ordering, unit)
            data[chosen, at : at + piece] = as_bytes(part)
        return data


@amdgcn("raw.ptr.buffer.load", "raw.ptr.atomic.buffer.load")
def _load(d: Decoder, call: Call) -> Value:
    result = d.new(stored_as(call.type))
    registers = Vector(result.registers)
    access = BufferAccess(d, call.args, sum(result.type.widths) // 8, 1 << registers.bank, "read")
    ordering = Ordering() if "atomic" in call.name else VOLATILE if d.immediate(call.args[3]) & _VOLATILE else None
    if ordering:
        note_flag(d, ordering, polls=True)

    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> None:
        data = access.load(cohort, strand, lanes, ordering)
        strand.put(registers, lanes, to_rows(data, registers))
        if ordering:
            cohort.poll(strand, lanes, strand.get(access.offset, "u32", lanes), data)

    d.effect(run, access.reads, result=result)
    return d.bitcast(result, call.type)


@amdgcn("raw.ptr.buffer.store")
def _store(d: Decoder, call: Call) -> None:
    value = d.bitcast(call.args[0], stored_as(call.args[0].type))
    registers = Vector(value.registers)
    access = BufferAccess(d, call.args[1:], sum(value.type.widths) // 8, 1 << registers.bank, "written")

    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> None:
        for _, active, addresses, at, piece in access.pieces(cohort, strand, lanes):
            values = written_bytes(cohort, strand, active, registers).view(PIECES[piece])[:, at // piece]
            cohort.store_global(strand, active, addresses, at, values, access.arguments())

    d.effect(run, access.reads, value.registers)


@amdgcn(*(f"raw.ptr.buffer.atomic.{name}" for name in _ATOMICS))
def _atomic(d: Decoder, call: Call) -> Value:
    whole, update = integer(call.type.bits), update_of(_ATOMICS[call.name.rpartition(".")[2]], call.type)
    # `cmpswap` takes the new value first.
    data = Vector([d.bitcast(each, whole).register for each in reversed(call.args[:-4])])
    access = BufferAccess(d, call.args[-4:], whole.size, whole.size, "updated atomically")
    result, polls = d.new(whole), d.is_used(call.rest)
    registers = Vector(result.registers)
    note_flag(d, relaxed := Ordering(), polls)

    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> None:
        seen = np.zeros(len(strand.ids(lanes)), PIECES[whole.size])
        for chosen, active, addresses, _, piece in access.pieces(cohort, strand, lanes):
            if piece == whole.size:
                operands = list(written_bytes(cohort, strand, active, data).view(seen.dtype).T)
                seen[chosen] = update_global(
                    cohort, strand, active, addresses, 0, update, operands, access.arguments(), relaxed, polls
                )
        strand.put(registers, lanes, seen[None])
        if polls:
            cohort.poll(strand, lanes, strand.get(access.offset, "u32", lanes), seen)

    d.effect(run, access.reads, data.registers, result, compares=len(data) > 1)
    return d.bitcast(result, call.type)
