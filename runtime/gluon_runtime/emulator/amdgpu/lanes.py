"""Instructions by which the lanes of a wave see one another's registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gluon_runtime.emulator.amdgpu.arithmetic import join, resize, select
from gluon_runtime.emulator.amdgpu.decoder import Decoder
from gluon_runtime.emulator.amdgpu.registry import Call, amdgcn
from gluon_runtime.emulator.amdgpu.types import I1, I32, Unsupported, Value
from gluon_runtime.emulator.amdgpu.workgroups import Workgroups
from gluon_runtime.emulator.core.registers import ALL, Lanes, Vector
from gluon_runtime.emulator.core.strand import Blocked, Strand

# Given the active lanes and some operands, all as [wave, lane]: the lane that each one reads, or -1 for none.
Route = Callable[..., np.ndarray]


def exchange(
    d: Decoder, value: Value, route: Route, operands: Sequence[Value] = (), old: Value | None = None, idle: bool = False
) -> Value:
    """A lane without a source takes `old`, or zero. So does one whose source is idle, unless `idle` allows that."""
    result, size = d.new(value.type), d.wave_size
    source, target = Vector(value.registers), Vector(result.registers)
    fallback = Vector((old or d.constant(value.type, 0)).registers)
    controls = [each.register for each in operands]

    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> Blocked | None:
        if blocked := cohort.converge(strand, lanes):
            return blocked
        window = strand.window
        active = np.ones(len(window.lane_ids), bool) if strand.mask is None else strand.mask
        picks = route(active.reshape(-1, size), *(window.bits(each).reshape(-1, size) for each in controls))
        places = picks.astype(np.intp) + np.arange(0, len(active), size)[:, None]
        places, valid = (np.broadcast_to(each, (len(strand.warps), size)).ravel() for each in (places, picks >= 0))
        if strand.mask is not None and not idle:
            valid = valid & active[places]
        values = np.where(valid, window.gather(source, ALL).take(places, 1), window.gather(fallback, ALL))
        moved, kept = strand.undefined(source, ALL), strand.undefined(fallback, ALL)
        if undefined := moved or kept:
            bits = np.where(valid, moved.bits.take(places, 1) if moved else 0, kept.bits if kept else 0)
            undefined = undefined.like(bits[:, lanes])
        strand.put(target, lanes, values[:, lanes], undefined)
        return None

    d.effect(run, controls, value.registers, result, may_block=True)
    return result


def permute(d: Decoder, value: Value, picks: np.ndarray, old: Value | None = None, idle: bool = False) -> Value:
    return exchange(d, value, lambda active: picks, (), old, idle)


@amdgcn("readfirstlane")
def _read_first_lane(d: Decoder, call: Call) -> Value:
    return exchange(d, call.args[0], lambda active: active.argmax(1)[:, None])


@amdgcn("readlane")
def _read_lane(d: Decoder, call: Call) -> Value:
    last = d.wave_size - 1
    return exchange(d, call.args[0], lambda active, lane: lane & last, call.args[1:], idle=True)


@amdgcn("writelane")
def _write_lane(d: Decoder, call: Call) -> Value:
    value, lane, old = call.args
    last = d.wave_size - 1
    return select(d, d.map(lambda own, chosen: own == chosen & last, I1, [d.input(I32, "lane"), lane]), value, old)


@amdgcn("ds.bpermute", "ds.bpermute.fi.b32")
def _gather(d: Decoder, call: Call) -> Value:
    last = d.wave_size - 1
    return exchange(d, call.args[1], lambda active, at: at >> 2 & last, call.args[:1], idle="fi" in call.name)


@amdgcn("ds.permute")
def _scatter(d: Decoder, call: Call) -> Value:
    def route(active: np.ndarray, at: np.ndarray) -> np.ndarray:
        picks = np.full(active.shape, -1)
        waves, lanes = active.nonzero()
        picks[waves, at[active] >> 2 & active.shape[1] - 1] = lanes
        return picks

    return exchange(d, call.args[1], route, call.args[:1])


def _in_quads(lane: np.ndarray, selects: int) -> np.ndarray:
    return lane & ~3 | selects >> 2 * (lane & 3) & 3


@amdgcn("ds.swizzle")
def _swizzle(d: Decoder, call: Call) -> Value:
    pattern, lane = d.immediate(call.args[1]), np.arange(d.wave_size)
    if pattern >= 0xC000:
        raise Unsupported("the rotating and FFT modes of `ds.swizzle`")
    by_masks = lane & 32 | (lane & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
    return permute(d, call.args[0], _in_quads(lane, pattern) if pattern & 0x8000 else by_masks)


def _dpp_sources(d: Decoder, control: int) -> np.ndarray:
    lane = np.arange(d.wave_size)
    row, column, amount = lane & ~15, lane & 15, control & 15
    if control < 0x100:
        return _in_quads(lane, control)
    by_row = {
        0x100: np.where(column + amount < 16, lane + amount, -1),
        0x110: np.where(column >= amount, lane - amount, -1),
        0x120: row | column - amount & 15,
        0x150: row | amount,
    }
    others = {0x140: lane ^ 15, 0x141: lane ^ 7}
    if d.target.startswith("gfx9"):
        others |= {
            0x130: np.where(lane < 63, lane + 1, -1),
            0x134: lane + 1 & 63,
            0x138: lane - 1,
            0x13C: lane - 1 & 63,
        }
        others |= {0x142: row - 1, 0x143: np.where(lane >= 32, 31, -1)}
    else:
        by_row[0x160] = lane ^ amount
    picks = by_row.get(control & ~15, others.get(control))
    if picks is None:
        raise Unsupported(f"the DPP control {control:#x} on {d.target}")
    return picks


@amdgcn("update.dpp", "mov.dpp")
def _dpp(d: Decoder, call: Call) -> Value:
    old, value = call.args[0], call.args[-5]
    control, rows, banks, zero_fill = map(d.immediate, call.args[-4:])
    picks, lane = _dpp_sources(d, control), np.arange(d.wave_size)
    enabled = (rows >> (lane >> 4) & banks >> (lane >> 2 & 3) & 1).astype(bool)
    if not zero_fill:
        return permute(d, value, np.where(enabled, picks, -1), old)
    moved = permute(d, value, picks)
    return moved if enabled.all() else select(d, d.map(enabled.take, I1, [d.input(I32, "lane")]), moved, old)


@amdgcn("mov.dpp8")
def _dpp8(d: Decoder, call: Call) -> Value:
    lane = np.arange(d.wave_size)
    return permute(d, call.args[0], lane & ~7 | d.immediate(call.args[1]) >> 3 * (lane & 7) & 7)


@amdgcn("permlane16", "permlanex16", "permlane16.var", "permlanex16.var")
def _permute_rows(d: Decoder, call: Call) -> Value:
    old, value, *selects = call.args[:-2]
    idle, zero_fill = map(d.immediate, call.args[-2:])
    lane = np.arange(d.wave_size)
    row = lane & ~15 ^ (16 if "x" in call.name else 0)

    def route(active: np.ndarray, low: np.ndarray, high: np.ndarray | None = None) -> np.ndarray:
        return row | (low if high is None else np.where(lane & 8, high, low) >> 4 * (lane & 7)) & 15

    return exchange(d, value, route, selects, None if zero_fill else old, bool(idle))


@amdgcn("permlane64")
def _swap_halves(d: Decoder, call: Call) -> Value:
    return permute(d, call.args[0], np.arange(d.wave_size) ^ d.wave_size & 32, idle=True)


@amdgcn("permlane16.swap", "permlane32.swap")
def _swap_rows(d: Decoder, call: Call) -> Value:
    """The odd rows of the first operand change places with the even rows of the second."""
    first, second, lane = call.args[0], call.args[1], np.arange(d.wave_size)
    row, idle = 16 if "16" in call.name else 32, bool(d.immediate(call.args[2]))
    new_first = permute(d, second, np.where(lane & row, lane - row, -1), first, idle)
    return join(call.type, [new_first, permute(d, first, np.where(lane & row, -1, lane + row), second, idle)])


@amdgcn("ballot")
def _ballot(d: Decoder, call: Call) -> Value:
    result, size, predicate = d.new(call.type), d.wave_size, Vector(call.args[0].registers)
    target, weights = Vector(result.registers), 1 << np.arange(size, dtype=np.uint64)

    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> Blocked | None:
        def vote(flags: np.ndarray) -> np.ndarray:
            flags = flags[0] != 0 if strand.mask is None else (flags[0] != 0) & strand.mask
            return np.repeat(flags.reshape(-1, size) @ weights, size)[None, lanes]

        if blocked := cohort.converge(strand, lanes):
            return blocked
        undefined = strand.undefined(predicate, ALL)
        votes = vote(strand.window.gather(predicate, ALL))
        strand.put(target, lanes, votes, undefined and undefined.like(vote(undefined.bits)))
        return None

    d.effect(run, (), predicate.registers, result, may_block=True)
    return result


@amdgcn("inverse.ballot")
def _own_bit(d: Decoder, call: Call) -> Value:
    mask = call.args[0]
    return d.map(lambda bits, lane: bits >> lane & 1, I1, [mask, resize(d, d.input(I32, "lane"), mask.type)])
