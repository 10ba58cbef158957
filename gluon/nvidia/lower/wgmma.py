"""wgmma. A product is one statement of inline PTX from its fence to its commit.

That leaves LLVM no room to sink arithmetic below the fence, which would make the assembler serialize it.
See workarounds.PTXAS_SERIALIZES_WGMMAS.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from gluon.codegen.emitter import SHARED_BASE
from gluon.codegen.lower.control import lower_for, lower_while
from gluon.codegen.lower.dot import Fragments
from gluon.codegen.lower.shared import view_address
from gluon.codegen.values import FALSE, TRUE, Reg, Tile, const, i32, llvm_type
from gluon.ir import ops
from gluon.ir.nodes import Op
from gluon.ir.types import SharedType, TensorType
from gluon.layouts import gf2
from gluon.nvidia import ops as nv
from gluon.nvidia.lower.asm import Asm, braces
from gluon.nvidia.lower.emitter import NvidiaEmitter, nvidia_lowers
from gluon.nvidia.lower.mma import accumulator_values, accumulator_words
from gluon.nvidia.plans.matrix_descriptor import MatrixDescriptor
from gluon.nvidia.plans.wgmma import PTX_TYPES, WgmmaPlan, plan_wgmma

# The assembler moves nothing across this instruction, which only signals a performance counter.
_KEEP_ORDER = "pmevent 0"


def descriptor_start(e: NvidiaEmitter, type: SharedType, view: Tile, offset: Reg | int = 0) -> Reg:
    """The address field. The mask drops the CTA's rank, which a shared address holds in a cluster."""
    base = e.lshr(e.and_(e.bitcast(SHARED_BASE, "i32"), 0x3FFFF), 4)
    address = view_address(e, type, view, offset)
    if address.const is not None or address.offset < 0:
        return e.add(base, e.lshr(address, 4))
    varying = e.binary("ashr", address.base, const("i32", 4))  # negative in `ring.index(i + 1)` where i is -1
    return e.add(e.add(base, varying), address.offset >> 4)


def descriptor_lines(asm: Asm, name: str, start: Reg, bits: int) -> list[str]:
    """Builds a matrix descriptor next to its use, where LLVM cannot hoist it into registers that live long.

    Each gets registers of its own; see workarounds.PTXAS_DROPS_MMAS.
    """
    bits += start.offset
    return [
        f".reg .b32 {name}_low",
        f".reg .b64 {name}",
        f"add.u32 {name}_low, {asm(start.base)}, {bits & 0xFFFFFFFF}",
        f"mov.b64 {name}, {{{name}_low, {bits >> 32}}}",
    ]


@dataclass
class _SharedOperand:
    descriptor: MatrixDescriptor
    start: Reg  # the address field for this warpgroup

    def load(self, asm: Asm, name: str, mn: int, k: int) -> list[str]:
        return descriptor_lines(asm, name, self.start, self.descriptor.bits + (self.descriptor.start(mn, k) >> 4))


def _shared_operand(e: NvidiaEmitter, op: Op, name: str, view: Tile, descriptor: MatrixDescriptor) -> _SharedOperand:
    groups = [base["ab".index(name)] for base in op.result.type.linear.coords("warp")[2:]]
    offset = e.linear([0, 0, *(gf2.apply(descriptor.mn, coord) for coord in groups)], e.warp)
    return _SharedOperand(descriptor, descriptor_start(e, op[name].type, view, offset))


def _suffix(op: Op, plan: WgmmaPlan) -> str:
    """The operands after scale-d: the signs of A and B, and for 16-bit types whether each is transposed."""
    dtype = op["b"].type.dtype
    transposes = [str(int(not side.k_major)) for side in (plan.a, plan.b) if side] if dtype.itemsize == 2 else []
    return "".join(f", {flag}" for flag in ([] if dtype.is_int() else ["1", "1", *transposes]))


def _issue(
    e: NvidiaEmitter,
    op: Op,
    plan: WgmmaPlan,
    a: _SharedOperand | Fragments,
    b: _SharedOperand,
    acc: Tile | None,
    use: Reg,
    depths: Sequence[int],
    corners: Sequence[tuple[int, int]],
) -> Tile:
    """Starts the instructions at these corners of the result. `acc` and the result are in the order of `_places`."""
    a_type, b_type, result = op["a"].type.dtype, op["b"].type.dtype, op.result.type
    total = "s32" if result.dtype.is_int() else result.dtype.ir_name
    name = (
        f"wgmma.mma_async.sync.aligned.m64n{plan.n}k{plan.k}.{total}.{PTX_TYPES[a_type.name]}.{PTX_TYPES[b_type.name]}"
    )
    type = llvm_type(result.dtype)
    words = accumulator_words(e, acc or [const(type, 0)] * len(_places(plan, corners)))
    asm, count = Asm(e, words if acc else [word.type for word in words]), len(words) // len(corners)
    lines = ["wgmma.fence.sync.aligned"]
    for number, (m, n) in enumerate(corners):
        outputs = braces(asm.outputs[number * count :][:count])
        for k in depths:
            left, right = f"a{number}_{k}", f"b{number}_{k}"
            lines += b.load(asm, right, n, k)
            if isinstance(a, Fragments):
                left = braces(map(asm, _fragment_words(e, a, m, k, plan.k)))
            else:
                lines += a.load(asm, left, m, k)
            scale = 1 if k != depths[0] else asm(use) if use.const is None else use.const
            lines.append(f"{name} {outputs}, {left}, {right}, {scale}{_suffix(op, plan)}")
    return accumulator_values(e, asm.run(*lines, "wgmma.commit_group.sync.aligned"), type)


def _places(plan: WgmmaPlan, corners: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(m + row, n + j + i) for m, n in corners for j in range(0, plan.n, 8) for row in (0, 8) for i in (0, 1)]


def _fragment_words(e: NvidiaEmitter, a: Fragments, m: int, k: int, depth: int) -> Tile:
    starts = [(m + row, k + half) for half in (0, depth // 2) for row in (0, 8)]
    return [e.pack([a[row, column + i] for i in range(depth // 8)])[0] for row, column in starts]


@nvidia_lowers(nv.warpgroup_mma)
def _mma(e: NvidiaEmitter, op: Op, a_tile: Tile, b_tile: Tile, acc: Tile, use_acc: Tile | None) -> Tile:
    a_type, depth = op["a"].type, op["a"].type.shape[1]
    plan = plan_wgmma(a_type, op["b"].type, op.result.type, e.num_warps)
    a = _shared_operand(e, op, "a", a_tile, plan.a) if plan.a else Fragments(a_type, a_tile)
    b = _shared_operand(e, op, "b", b_tile, plan.b)
    use = FALSE if all(value.const == 0 for value in acc) else use_acc[0] if use_acc else TRUE
    held, run = Fragments(op.result.type, acc), op.attrs["max_num_imprecise_acc"]
    corners = [(m, n) for m, n in held.coords if not m & 8 and not n % plan.n]
    if not (a_type.dtype.is_fp8() and acc[0].type == "float" and 0 < run <= depth):
        places = _places(plan, corners)
        earlier = None if use is FALSE else [held[at] for at in places]
        held.update(places, _issue(e, op, plan, a, b, earlier, use, range(0, depth, plan.k), corners))
        return held.tile()
    # fp8 products are summed with fewer bits than a float has, so each run of them is added to the total apart.
    # All runs are tied to the registers of one instruction, or the assembler would overlap them and spill.
    run, part = -(-run // plan.k) * plan.k, None
    for corner, start in product(corners, range(0, depth, run)):
        depths, places = range(start, min(start + run, depth), plan.k), _places(plan, [corner])
        (part,) = _wait(e, [_issue(e, op, plan, a, b, part, FALSE, depths, [corner])], 0)
        adds = TRUE if start else use
        sums = [e.select(adds, e.binary("fadd", held[at], new), new) for at, new in zip(places, part)]
        sums, part = _pass_through(e, [sums, part], _KEEP_ORDER)
        held.update(places, sums)
    return held.tile()


def _pass_through(e: NvidiaEmitter, tiles: list[Tile], *lines: str) -> list[Tile]:
    """Ties the tiles to a statement, so that they are made before it and used after it."""
    words = [tile if tile[0].type in ("float", "i32") else e.pack(tile) for tile in tiles]
    passed = iter(Asm(e, [word for tile in words for word in tile]).run(*lines))
    results = [[next(passed) for _ in tile] for tile in words]
    return [new if old is tile else e.unpack(new, tile[0].type) for tile, old, new in zip(tiles, words, results)]


def _wait(e: NvidiaEmitter, tiles: list[Tile], pendings: int) -> list[Tile]:
    return _pass_through(e, tiles, f"wgmma.wait_group.sync.aligned {pendings}")


@nvidia_lowers(nv.warpgroup_mma_wait)
def _mma_wait(e: NvidiaEmitter, op: Op, deps: list[Tile]) -> list[Tile]:
    in_registers = [isinstance(value.type, TensorType) for value in op.operands]
    tiles = [tile for tile, held in zip(deps, in_registers) if held]
    waited = iter(_wait(e, tiles, op.attrs["pendings"]))
    return [next(waited) if held else tile for tile, held in zip(deps, in_registers)]


@nvidia_lowers(nv.await_turn, nv.pass_turn)
def _turn(e: NvidiaEmitter, op: Op) -> None:
    """Warpgroup g waits on the hardware barrier 1 + g. ptxas would move the threads' arithmetic into the turn."""
    asm, group = Asm(e), e.lshr(e.warp, 2)
    guard = asm.guard(e.compare("eq", group, op.attrs["only"])) if op.attrs["only"] >= 0 else ""
    if op.kind is nv.await_turn:
        asm.run(_KEEP_ORDER, f"{guard}bar.sync {asm(e.add(group, 1))}, 256")
    else:
        asm.run(f"{guard}bar.arrive {asm(e.sub(i32(2), group))}, 256", _KEEP_ORDER)


@nvidia_lowers(nv.settle)
def _settle(e: NvidiaEmitter, op: Op, tiles: list[Tile]) -> list[Tile]:
    return _pass_through(e, tiles, _KEEP_ORDER)


@nvidia_lowers(ops.for_, ops.while_)
def _loop(e: NvidiaEmitter, op: Op, *operands: Any) -> list[Tile]:
    """Sets constant accumulators before the loop's first test.

    LLVM would set them again on the path that skips the loop. The assembler takes that for a write to registers in
    flight, and serializes every wgmma.
    """
    *bounds, inits = operands
    totals = {inner.result.type for region in op.regions for inner in region.walk() if inner.kind is nv.warpgroup_mma}
    inits = [
        _pass_through(e, [tile])[0] if value.type in totals and tile[0].const is not None else tile
        for value, tile in zip(op["inits"], inits)
    ]
    return (lower_for if op.kind is ops.for_ else lower_while)(e, op, *[*bounds, inits])
