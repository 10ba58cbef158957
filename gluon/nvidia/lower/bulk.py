"""cp.async.bulk, between a plain pointer and a dense buffer."""

from __future__ import annotations

from math import prod

from gluon.codegen.lower.shared import view_address
from gluon.codegen.values import TRUE, Reg, Tile, i32
from gluon.ir.nodes import Op
from gluon.ir.types import SharedType
from gluon.nvidia import ops as nv
from gluon.nvidia.lower.asm import Asm
from gluon.nvidia.lower.emitter import NvidiaEmitter, nvidia_lowers
from gluon.nvidia.lower.sync import counting_address


def _extent(e: NvidiaEmitter, type: SharedType, pred: Tile, count: Tile | None) -> tuple[Reg, Reg]:
    """The bytes to copy, and whether there are any."""
    size = i32(prod(type.shape))
    if count:
        size = e.intrinsic("smax", e.intrinsic("smin", count[0], size), i32(0))
    return e.mul(size, type.dtype.itemsize), e.all_of(pred[0], e.compare("sgt", size, 0) if count else None)


@nvidia_lowers(nv.bulk_load)
def _load(e: NvidiaEmitter, op: Op, ptr: Tile, barrier: Tile, view: Tile, pred: Tile, count: Tile | None) -> None:
    asm, type = Asm(e), op["dst"].type
    (size, wanted), (scope, counter) = _extent(e, type, pred, count), counting_address(asm, op["barrier"].type, barrier)
    if op.attrs["expects"]:
        first = Asm(e)
        place = counting_address(first, op["barrier"].type, barrier)[1]
        first.run_elected(pred[0], f"mbarrier.arrive.expect_tx.shared::cta.b64 _, {place}, {first(size)}")
    operands = asm.shared(view_address(e, type, view)), asm.address(ptr[0]), asm(size), counter
    asm.run_elected(wanted, f"cp.async.bulk.shared::{scope}.global.mbarrier::complete_tx::bytes {', '.join(operands)}")


@nvidia_lowers(nv.bulk_store)
def _store(e: NvidiaEmitter, op: Op, ptr: Tile, view: Tile, pred: Tile, count: Tile | None) -> None:
    """Each CTA of a program has the whole buffer, and the first one stores it."""
    asm, type = Asm(e), op["src"].type
    size, wanted = _extent(e, type, pred, count)
    operands = asm.address(ptr[0]), asm.shared(view_address(e, type, view)), asm(size)
    asm.run_elected(e.all_of(wanted, e.leads(-1)), f"cp.async.bulk.global.shared::cta.bulk_group {', '.join(operands)}")
    Asm(e).run("cp.async.bulk.commit_group")


@nvidia_lowers(nv.prefetch)
def _prefetch(e: NvidiaEmitter, op: Op, pointers: Tile, masks: Tile | None) -> None:
    """One address stands for each of a thread's runs of neighbours."""
    for i in range(0, len(pointers), e.plan.hoped_width(op["ptr"]) if len(pointers) > 1 else 1):
        asm = Asm(e)
        asm.run(f"{asm.guard(masks[i] if masks else TRUE)}prefetch.global.L2 {asm.address(pointers[i])}")
