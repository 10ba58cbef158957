"""Barriers in shared memory that count arrivals, and flip a phase each time the count is reached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gluon.core.dtypes import int64
from gluon.ir.nodes import Value
from gluon.language import casts, expect
from gluon.language.context import emit
from gluon.language.program import num_ctas
from gluon.language.shared import allocate_shared_memory, buffer, memory_descriptor, shared_memory_descriptor
from gluon.layouts import MBarrierLayout, gf2
from gluon.nvidia import ops

__all__ = ["MBarrierLayout", "allocate_mbarrier", "arrive", "arrive_per_warp", "init", "invalidate", "wait"]


def barrier_handle(mbarrier: Any) -> Value:
    return buffer(mbarrier, "the mbarrier").handle


def allocate_mbarrier(batch: int | None = None) -> shared_memory_descriptor:
    """One mbarrier in each CTA, or an array of `batch` to pick from with `.index(i)`. Each still needs `init`."""
    ctas = num_ctas()
    layout = MBarrierLayout([[1 << bit] for bit in range(gf2.log2(ctas))])
    return allocate_shared_memory(int64, [ctas] if batch is None else [batch, ctas], layout)


def init(mbarrier: shared_memory_descriptor, count: int) -> None:
    """Sets how many arrivals complete a phase."""
    emit(ops.init_barrier, barrier_handle(mbarrier), count=expect.integer(count, "an mbarrier's count"))


def invalidate(mbarrier: shared_memory_descriptor) -> None:
    """Ends the barrier's life, so that its bytes can be used for something else."""
    emit(ops.inval_barrier, barrier_handle(mbarrier))


def wait(mbarrier: shared_memory_descriptor, phase: Any, pred: Any = True, deps: Sequence[Any] = ()) -> None:
    """Waits until the phase of this parity has completed. The buffers in `deps` stay allocated until then."""
    noun = "a buffer in shared or tensor memory"
    kept = [
        expect.instance(x, memory_descriptor, "each of `deps`", noun).handle for x in expect.sequence(deps, "`deps`")
    ]
    emit(
        ops.wait_barrier,
        barrier_handle(mbarrier),
        casts.index(phase, "the phase"),
        casts.optional_predicate(pred),
        kept,
    )


def arrive(mbarrier: shared_memory_descriptor, pred: Any = True) -> None:
    """One arrival for the whole partition, once all its threads are here."""
    emit(ops.arrive_barrier, barrier_handle(mbarrier), casts.optional_predicate(pred), count=1)


def arrive_per_warp(mbarrier: shared_memory_descriptor, pred: Any = True, ctas: int = 1) -> None:
    """One arrival for each warp, so that none waits for another; on the barrier of each of the first `ctas` CTAs."""
    emit(
        ops.arrive_per_warp,
        barrier_handle(mbarrier),
        casts.optional_predicate(pred),
        ctas=expect.integer(ctas, "`ctas`"),
    )
