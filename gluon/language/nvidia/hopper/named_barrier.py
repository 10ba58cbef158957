"""The hardware's numbered barriers, on which partitions take turns at less cost than on an mbarrier."""

from typing import Any

from gluon.language import casts, expect
from gluon.language.context import emit
from gluon.nvidia import ops

__all__ = ["arrive", "sync"]


def sync(id: Any, warps: int) -> None:
    """Waits until `warps` warps, this partition's among them, have synced or arrived on barrier `id`."""
    emit(ops.named_barrier_sync, casts.index(id, "the barrier's id"), warps=expect.integer(warps, "`warps`"))


def arrive(id: Any, warps: int) -> None:
    """Counts this partition's warps towards the `warps` of barrier `id`, without waiting."""
    emit(ops.named_barrier_arrive, casts.index(id, "the barrier's id"), warps=expect.integer(warps, "`warps`"))
