"""`wgmma`: four warps multiply asynchronously, into registers."""

from __future__ import annotations

from functools import cache

import numpy as np

from gluon_runtime.emulator.core.registers import Lanes
from gluon_runtime.emulator.core.strand import Strand
from gluon_runtime.emulator.core.undefined import fill
from gluon_runtime.emulator.ptx.decoder import Decoder
from gluon_runtime.emulator.ptx.machine import WGMMA, Machine
from gluon_runtime.emulator.ptx.matrices import Operand, accumulate, either, product_undefined, shared_operand
from gluon_runtime.emulator.ptx.mma import register_operand
from gluon_runtime.emulator.ptx.opcodes import Opcode, Unsupported, instruction

_ROWS, _WARPS, _LANES = 64, 4, 128


@cache
def _register_order(columns: int, packed: bool) -> np.ndarray:
    """For each [register, lane], the index of its element in the row-major product; two a lane if they are f16."""
    warp, half, group, block, pair, odd = range(6)
    elements = np.arange(_ROWS * columns).reshape(_WARPS, 2, 8, columns // 8, 4, 2)
    if packed:
        return elements.transpose(block, half, warp, group, pair, odd).reshape(columns // 4, -1)
    return elements.transpose(block, half, odd, warp, group, pair).reshape(columns // 2, -1)


@instruction("wgmma.mma_async", r"sync|aligned|m64n\d+k\d+|satfinite|b?f16|f32|tf32|[su]8|s32|e4m3|e5m2")
def _multiply(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    (columns,), (result, a_kind, b_kind) = op.numbers(r"m64n(\d+)k\d+"), op.types
    d = decoder.vector(args[0], "b32")
    a_registers = decoder.vector(args[1], "b32") if args[1].startswith("{") else None
    a, b = decoder.value("0" if a_registers else args[1], "b64"), decoder.value(args[2], "b64")
    keep = decoder.value(args[3], "pred")
    immediates = [int(text, 0) for text in args[4:]] or [1, 1]
    negate = immediates[0] * immediates[1] < 0
    transpose_a, transpose_b = map(bool, [0, 0, *immediates[2:]][-2:])
    order, accumulators, saturate = _register_order(columns, result == "f16"), frozenset(d.registers), "satfinite" in op
    if len(order) != len(d) or columns % 8:
        raise Unsupported("its accumulator does not fit its shape")
    decoder.kernel.batchable = False

    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        for warp, part in strand.groups(lanes, _LANES):
            if len(ids := strand.ids(part)) != _LANES:
                raise machine.fault_here("deadlock", "a warpgroup MMA needs all four warps of its group", "issued")
            multiply(machine, strand, part, range(warp, warp + _WARPS), ids.item(0) - strand.window.start)

    def multiply(machine: Machine, strand: Strand, lanes: Lanes, warps: range, first: int) -> None:
        window, cta, access = strand.window, warps.start // machine.warps_per_cta, None
        if machine.checks:
            clocks = machine.clocks
            access = clocks.by_unit(machine.origin, WGMMA, warps, clocks.column(WGMMA, warps.start), fenced=True)
            machine.in_flight.issue(accumulators, warps, machine.origin)
            machine.warpgroup_clocks[warps.start] = clocks.release(warps)
        if a_registers:
            left = register_operand(strand, a_registers, lanes, a_kind, 2)
            left = Operand(
                left.values.reshape(_ROWS, -1), left.undefined and left.undefined.like(left.undefined.bits.ravel())
            )
        else:
            left = shared_operand(machine, cta, window["u64"][a].item(first), _ROWS, access, "a", a_kind, transpose_a)
        right = shared_operand(machine, cta, window["u64"][b].item(first), columns, access, "b", b_kind, transpose_b)
        product = ((-left.values if negate else left.values) @ right.values.T).take(order)
        adding = window.bits(keep).item(first)
        total = accumulate(product, window.gather(d, lanes) if adding else None, result, saturate)
        if spoiled := product_undefined(left, right):
            spoiled = spoiled.like(fill(spoiled.bits.take(order), total.dtype).view(np.uint32))
        strand.put(d, lanes, total.view(np.uint32), either(spoiled, strand.undefined(d, lanes) if adding else None))

    data = a_registers.registers if a_registers else ()
    decoder.effect(run, (a, b, keep), data=data, writes=d.registers, together=_LANES)


@instruction("wgmma.fence", "sync|aligned")
def _fence(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    """It orders accesses to registers, which the assembler checks for itself."""


@instruction("wgmma.commit_group", "sync|aligned")
def _commit(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        if machine.checks:
            warps = strand.warps_of(lanes)
            # An MMA cannot end before all four warps have issued it, so its end follows all that they did before.
            machine.groups[WGMMA].commit(warps, [machine.warpgroup_clocks.get(w - w % _WARPS) for w in warps])
            machine.in_flight.commit(warps)

    decoder.effect(run, together=32)


@instruction("wgmma.wait_group", "sync|aligned")
def _wait(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    pending = int(args[0], 0)

    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        if machine.checks:
            machine.groups[WGMMA].wait(strand.warps_of(lanes), pending)
            machine.in_flight.retire(strand.warps_of(lanes), pending)

    decoder.effect(run, together=32)
