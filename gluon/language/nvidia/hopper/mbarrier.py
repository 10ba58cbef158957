"""mbarriers that also count bytes, and that other CTAs of the cluster can arrive on."""

from __future__ import annotations

from typing import Any

from gluon.core.errors import CompilationError
from gluon.language import casts
from gluon.language.context import emit
from gluon.language.expect import integer
from gluon.language.nvidia.ampere.mbarrier import (
    MBarrierLayout,
    allocate_mbarrier,
    arrive_per_warp,
    barrier_handle,
    init,
    invalidate,
    wait,
)
from gluon.language.shared import shared_memory_descriptor
from gluon.nvidia import ops

__all__ = ["MBarrierLayout", "allocate_mbarrier", "arrive", "arrive_per_warp", "expect", "init", "invalidate", "wait"]


def expect(
    mbarrier: shared_memory_descriptor, bytes: int | None = None, pred: Any = True, *, bytes_per_cta: int | None = None
) -> None:
    """One arrival, after which the phase also waits for `bytes` from asynchronous copies into this CTA."""
    if (bytes is None) == (bytes_per_cta is None):
        raise CompilationError("mbarrier.expect takes one number of bytes, as the argument `bytes` or `bytes_per_cta`")
    size = integer(bytes_per_cta if bytes is None else bytes, "the number of bytes")
    emit(ops.barrier_expect, barrier_handle(mbarrier), casts.predicate(pred), size=size)


def arrive(mbarrier: shared_memory_descriptor, count: int = 1, pred: Any = True, cta: Any = None) -> None:
    """`count` arrivals for the whole partition, once all its threads are here; with `cta`, in the CTA of that rank."""
    barrier, count, pred = barrier_handle(mbarrier), integer(count, "`count`"), casts.optional_predicate(pred)
    if cta is None:
        emit(ops.arrive_barrier, barrier, pred, count=count)
    else:
        emit(ops.arrive_remote, barrier, casts.index(cta, "the CTA's rank"), pred, count=count)
