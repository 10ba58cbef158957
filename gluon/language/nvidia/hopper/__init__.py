"""Builtins for sm_90: TMA, warpgroup MMA, clusters and dependent launches."""

from gluon.language import expect
from gluon.language.context import emit
from gluon.language.nvidia.ampere import async_copy, mma_v2
from gluon.language.nvidia.hopper import cluster, mbarrier, named_barrier, tma
from gluon.language.nvidia.hopper.mbarrier import allocate_mbarrier
from gluon.language.nvidia.hopper.wgmma import (
    warpgroup_mma,
    warpgroup_mma_accumulator,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from gluon.nvidia import ops

__all__ = [
    "allocate_mbarrier",
    "async_copy",
    "cluster",
    "fence_async_shared",
    "grid_dependency_wait",
    "launch_dependents",
    "mbarrier",
    "mma_v2",
    "named_barrier",
    "tma",
    "warpgroup_mma",
    "warpgroup_mma_accumulator",
    "warpgroup_mma_init",
    "warpgroup_mma_wait",
]


def fence_async_shared(cluster: bool = False) -> None:
    """Orders the threads' accesses to shared memory before later ones by TMA or a warpgroup MMA."""
    emit(ops.fence_async_shared, cluster=expect.flag(cluster, "`cluster`"))


def grid_dependency_wait() -> None:
    """Under `launch_pdl`, waits until the kernels before this one in the stream have finished."""
    emit(ops.grid_dependency_wait)


def launch_dependents() -> None:
    """Lets the next kernel in the stream start early, if it is launched with `launch_pdl`."""
    emit(ops.launch_dependents)
