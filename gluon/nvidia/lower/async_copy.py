"""cp.async: each thread copies 4, 8 or 16 bytes from global to shared memory."""

from __future__ import annotations

from gluon.codegen.lower.memory import access_width
from gluon.codegen.lower.shared import Transfer, place_tile
from gluon.codegen.values import TRUE, Reg, Tile
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.nodes import Op
from gluon.layouts.access import VECTOR_BYTES, accesses, vector_instructions
from gluon.nvidia.lower.asm import Asm, vector
from gluon.nvidia.lower.cache import l2_hints
from gluon.nvidia.lower.emitter import NvidiaEmitter, nvidia_lowers


def _plan(e: NvidiaEmitter, op: Op) -> Transfer:
    """The widest pieces whose elements are neighbours in both memories."""
    itemsize = op["dst"].type.dtype.itemsize
    width = access_width(e, op["ptr"], op["mask"], VECTOR_BYTES // itemsize)
    place, warps, ctas, offsets = place_tile(op["ptr"].type, op["dst"].type)
    for access in accesses(place, vector_instructions(itemsize, 32)):
        count, groups = 1 << len(access.moved), access.groups(offsets)
        if count <= width and groups and all(g == list(range(g[0] & -count, g[0] + count)) for _, g in groups):
            break
    if count * itemsize < 4:
        side = "the pointers and the mask" if width == count else "the shared layout"
        raise CompilationError(
            f"an asynchronous copy moves 4, 8 or 16 bytes at a time, but {side} keep only {count * itemsize} together",
            "give each thread more neighbouring elements (size_per_thread), aligned and under one mask value",
        )
    assert groups
    return Transfer(place, warps, ctas, access, groups)


@nvidia_lowers(ops.async_copy_global_to_shared)
def _copy(e: NvidiaEmitter, op: Op, pointers: Tile, view: Tile, masks: Tile | None, others: Tile | None) -> Tile:
    transfer = _plan(e, op)
    size = transfer.place.itemsize << len(transfer.access.moved)
    e.unit.note("accesses", op, op=op.kind.called, bits=8 * size, count=len(transfer.groups))
    cache = "cg" if size == 16 and op.attrs["cache"] != "ca" else "ca"  # only 16-byte copies can bypass L1
    fills_zeros = not others or all(other.const == 0 for other in others)

    def copy_all() -> None:
        for offset, registers in transfer.addresses(e, view):
            asm, mask = Asm(e), masks[registers[0]] if masks else TRUE
            operands = f"{asm.shared(offset)}, {asm.address(pointers[registers[0]])}, {size}"
            if fills_zeros and mask is not TRUE:
                operands += f", {asm(e.not_(mask))}"  # whether to ignore the source
            hint, policy = l2_hints(asm, op)
            asm.run(
                f"{asm.guard(TRUE if fills_zeros else mask)}cp.async.{cache}.shared.global{hint} {operands}{policy}"
            )
            if others and not fills_zeros and mask is not TRUE:
                _fill(e, offset, e.not_(mask), e.pack([others[register] for register in registers]))

    # One branch for the tile: ptxas branches around each copy that has both a guard and a mask.
    e.when(e.owns(op["ptr"].type, across_ctas=False), copy_all)
    return []


def _fill(e: NvidiaEmitter, offset: Reg, predicate: Reg, words: Tile) -> None:
    asm = Asm(e)
    count, operand = vector([*map(asm, words)])
    asm.run(f"{asm.guard(predicate)}st.shared{count}.b32 {asm.shared(offset)}, {operand}")


@nvidia_lowers(ops.commit_group)
def _commit(e: NvidiaEmitter, op: Op, tokens: list[Tile]) -> Tile:
    return Asm(e).run("cp.async.commit_group")


@nvidia_lowers(ops.wait_group)
def _wait(e: NvidiaEmitter, op: Op, tokens: list[Tile]) -> Tile:
    return Asm(e).run(f"cp.async.wait_group {op.attrs['num']}")
