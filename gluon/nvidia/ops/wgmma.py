"""Hopper's asynchronous warpgroup MMA."""

from gluon.core.dtypes import DType
from gluon.ir.backend import Site
from gluon.ir.declare import Keeps, ReadsAsync, Trait, op
from gluon.ir.ops.rules import check_mask, check_matmul
from gluon.ir.ops.shared import check_pending
from gluon.ir.ops.spellings import (
    INPUT_PRECISION,
)
from gluon.ir.syntax import Attr, Syntax
from gluon.ir.types import SharedType, TensorType, Type


@op(
    "ttng.warp_group_dot",
    Trait.ORDERED | Trait.COMMITS,
    needs="wgmma",
    queue="wgmma",
    syntax=Syntax(
        "$a, $b, $acc[[, $use_acc]] attr-dict : type($a) * type($b) -> type(result)",
        input_precision=INPUT_PRECISION,
        max_num_imprecise_acc=Attr("maxNumImpreciseAcc", default=0),
        is_async=Attr("isAsync", default=False),
    ),
)
def warpgroup_mma(
    a: ReadsAsync[SharedType | TensorType],
    b: ReadsAsync[SharedType],
    acc: TensorType,
    use_acc: DType | None = None,
    *,
    input_precision: str = "tf32",
    max_num_imprecise_acc: int = 0,
    is_async: bool = False,
    site: Site,
) -> Type:
    """Unless `is_async`, it has finished for its own warpgroup when it returns.

    The back end turns that form into the asynchronous one and a wait before it plans barriers.
    """
    from gluon.nvidia.plans.wgmma import plan_wgmma

    check_matmul(a, b, acc)
    check_mask(use_acc)
    plan_wgmma(a, b, acc, site.num_warps)
    return acc


@op(
    "ttng.warp_group_dot_wait",
    Trait.ORDERED | Trait.COMPLETES | Trait.FORWARDS,
    needs="wgmma",
    queue="wgmma",
    syntax="$deps attr-dict : type($deps)",
)
def warpgroup_mma_wait(deps: list[Keeps[SharedType | TensorType]], *, pendings: int) -> list[Type]:
    check_pending(pendings)
    return list(deps)


@op("glx.settle", Trait.ORDERED | Trait.FORWARDS | Trait.IN_THREAD, needs="wgmma")
def settle(tiles: list[TensorType]) -> list[Type]:
    """Gives the tiles back. Neither LLVM nor the assembler starts a later operation before they are computed."""
    return list(tiles)


@op("glx.await_turn", Trait.ORDERED, needs="wgmma")
def await_turn(*, only: int = -1) -> None:
    """Each of two warpgroups, or `only` one, waits until the other has passed the turn."""


@op("glx.pass_turn", Trait.ORDERED, needs="wgmma")
def pass_turn(*, only: int = -1) -> None:
    """Lets the other of two warpgroups go on, and waits for nothing."""
