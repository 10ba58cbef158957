"""Reductions: within each thread, then across lanes, then once more after the warps have traded their results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gluon.codegen.emitter import Emitter
from gluon.codegen.lower.convert import Held, Move, scratch_for
from gluon.codegen.lower.tensor import by_index
from gluon.codegen.registry import lowers
from gluon.codegen.values import Tile
from gluon.core.dtypes import DType
from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import OpKind, Trait
from gluon.ir.nodes import Block, Op
from gluon.ir.types import TensorType
from gluon.layouts import gf2
from gluon.layouts.conversion import plain
from gluon.layouts.linear import LinearLayout, dim_mask, dim_shift
from gluon.layouts.ragged import ragged_bits

_WARPS_READ_BY_ONE_THREAD = 4  # one vector load; beyond that, idle lanes share the work
_EXTREMES = ops.maxnumf, ops.minnumf, ops.maximumf, ops.minimumf


def combine(e: Emitter, op: Op, first: Tile, second: Tile) -> Tile:
    """Runs the region on one element of each operand."""
    return [tile[0] for tile in e.lower_block(op.regions[0], [[reg] for reg in first + second])]


def zipped(tiles: Sequence[Held]) -> dict[int, Tile]:
    return {index: [held[index] for held in tiles] for index in tiles[0]}


def unzipped(rows: dict[int, Tile]) -> list[Held]:
    return [dict(zip(rows, column)) for column in zip(*rows.values())]


def without(
    layout: LinearLayout, bits: int, names: Sequence[str] = ("register", "lane", "warp", "block")
) -> LinearLayout:
    """The named inputs no longer select `bits`."""
    return layout.replace(**{name: [base & ~bits for base in layout[name]] for name in names})


@dataclass(frozen=True)
class _Plan:
    enter: Move  # to a layout whose bases do not mix the axis with other dimensions
    trade: Move  # brings together what different warps and CTAs have found
    leave: Move


def _plan(op: Op, site: Site, machine: type[Emitter]) -> _Plan:
    source, result, axis = op.operands[0].type, op.results[0].type, op.attrs["axis"]
    along, simple = dim_mask(source.shape, axis), plain(source.linear, ragged_bits(source.shape))
    partial = without(simple, along, ("register", "lane"))
    spread = [base for name in ("warp", "block") for base in partial[name] if base & along]
    to_lanes = spread[gf2.log2(_WARPS_READ_BY_ONE_THREAD) :]
    lanes = [base or (to_lanes.pop() if to_lanes else 0) for base in partial["lane"]]
    registers = [base for base in spread if base not in lanes] + list(partial["register"])
    together = without(partial, along).replace(register=registers, lane=lanes)
    final = reduced = without(together, along)
    if isinstance(result, TensorType):
        final = reduced.replace(**{name: [_widen(op, base) for base in bases] for name, bases in result.linear.inputs})
    steps = (source.linear, simple), (partial, together), (reduced, final)
    return _Plan(*(Move.of(op, src, dst, site, machine) for src, dst in steps))


def _widen(op: Op, index: int) -> int:
    """A flat index of the result as one of the source."""
    shape, axis = op.operands[0].type.shape, op.attrs["axis"]
    shift = dim_shift(shape, axis)
    return index >> shift << shift + gf2.log2(shape[axis]) | index & (1 << shift) - 1


def _single_op(op: Op) -> OpKind | None:
    """The one commutative operation that the region applies, if that is all it does."""
    body = op.regions[0]
    first = body.ops[0]
    is_plain = (
        len(body.ops) == 2 and set(first.operands) == set(body.args) and first.results == body.terminator.operands
    )
    return first.kind if is_plain and first.kind.traits & Trait.COMMUTATIVE else None


def _is_order_free(body: Block) -> bool:
    """Whether swapping the two sides leaves every bit of the result: nothing rounds, and no value only rides along.

    An index that rides along with a maximum would be that of either side in a tie.
    """
    computing = [op for op in body.ops[:-1] if op.kind is not ops.select]
    if any(op.regions or (op.kind not in _EXTREMES and _gives_floats(op)) for op in computing):
        return False
    return set(body.args) <= {value for op in computing for value in op.operands}


def _gives_floats(op: Op) -> bool:
    return any(isinstance(value.type, DType) and value.type.is_floating() for value in op.results)


def _across_lanes(e: Emitter, op: Op, total: Tile, flips: list[int]) -> Tile:
    """All lanes end with the same bits, since they may go on to branch on the result, or to use it as an address."""
    kind = _single_op(op)
    if kind and (native := e.reduce_lanes(kind, total[0], sum(flips))):
        return [native]
    # A lane would fuse its own product into the first sum, but get its neighbour's rounded.
    fused, e.contract = e.contract, "" if kind else e.contract
    for flip in reversed(flips):
        total = combine(e, op, total, [e.shuffle([reg], flip=flip)[0] for reg in total])
    e.contract = fused
    if kind or _is_order_free(op.regions[0]):
        return total
    first = e.and_(e.lane, ~sum(flips))
    return [e.shuffle([reg], first)[0] for reg in total]


def _within_warp(e: Emitter, op: Op, layout: LinearLayout, tiles: list[Held]) -> list[Held]:
    along = dim_mask(layout.shape, op.attrs["axis"])
    totals: dict[int, Tile] = {}
    # One chain a row, in order. A tree has less latency, but made attention kernels up to 11% slower on an H100.
    for index, item in sorted(zipped(tiles).items()):
        row = index & ~along
        totals[row] = combine(e, op, totals[row], item) if row in totals else item
    flips = [1 << bit for bit, base in enumerate(layout["lane"]) if base & along]
    return unzipped({row: _across_lanes(e, op, total, flips) if flips else total for row, total in totals.items()})


@lowers(ops.reduce, scratch=lambda *context: scratch_for(list(vars(_plan(*context)).values())))
def _reduce(e: Emitter, op: Op, operands: list[Tile]) -> list[Tile]:
    plan, source, result = _plan(op, e.site, type(e)), op.operands[0].type, op.results[0].type
    tiles = [by_index(source, tile) for tile in operands]
    for move in (plan.enter, plan.trade):
        tiles = _within_warp(e, op, move.dst, move.run(e, op, tiles))
    tiles = plan.leave.run(e, op, tiles)
    indices = result.layout.registers(result.shape) if isinstance(result, TensorType) else (0,)
    return [[held[_widen(op, index)] for index in indices] for held in tiles]
