"""A warp-specialized matmul for Hopper.

One warp feeds a ring of operand tiles by TMA, and one to three warpgroups each multiply some rows of the output tile.
The CTAs of a cluster take neighbouring tiles and share an operand by multicast, or split a tile along K, or both.
"""

from __future__ import annotations

from typing import Any

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.gemm import hopper_sums as sums
from gluon.kernels.gemm.hopper_loads import Share, load, open_ring
from gluon.kernels.gemm.hopper_rule import choose_tiling
from gluon.kernels.gemm.hopper_stores import Inbox, Outlet, Result, open_barrier
from gluon.kernels.gemm.hopper_tiles import Tiling, Traits, fitted, places
from gluon.kernels.gemm.problem import Problem
from gluon.kernels.gemm.schedules import Schedule, Work, groups_of, most_rows
from gluon.language.nvidia.hopper import grid_dependency_wait, mbarrier, tma, warpgroup_mma_init

TABLE_LAYOUT = gl.NVMMASharedLayout(0, 16)  # of the scales and zero points of int4 weights


@gluon.jit
def compute_deferred(ring, share, c, epilogue, TOP: gl.constexpr):
    """A finished tile stays in registers, and is stored piece by piece while the next one's first MMAs run."""
    T: gl.constexpr = share.tiling
    outlet, layout = Outlet.open(ring, share, c, epilogue, TOP), sums.accumulator_layout(T)
    result, work = gl.zeros([T.rows, T.n], outlet.staging.dtype, layout), Work(0, 0, 0, 0, 0, 0, 0)
    for tile in range(share.first(), share.schedule.count(), share.stride()):
        acc = warpgroup_mma_init(gl.zeros([T.rows, T.n], gl.float32, layout))
        for step in gl.static_range(T.pieces):
            ring, acc = sums.multiply(ring, acc, T, TOP, step == 0)
            if tile != share.first():
                outlet.store(outlet.piece_of(result, step), work, step)
        work = share.work(tile)
        ring, total = sums.finish(ring, acc, share.steps(work)[1] - T.pieces, T, TOP)
        result = outlet.finished(total, work)
    if share.schedule.groups is None or share.first() < share.schedule.count():
        for part in gl.static_range(T.pieces):
            outlet.store(outlet.piece_of(result, part), work, part)
    tma.store_wait(0)


@gluon.jit
def sum_tile(ring, share, work, TOP: gl.constexpr):
    steps = share.steps(work)[1]
    if share.tiling.int4_group:
        return sums.sum_int4(ring, steps, share.tiling, TOP)
    elif share.tiling.spans:
        return sums.sum_blocks(ring, steps, share.tiling, TOP)
    else:
        return sums.sum_plain(ring, steps, share.tiling, TOP)


@gluon.jit
def compute(ring, share, c, epilogue, TOP: gl.constexpr):
    """Stores each tile as soon as it is summed."""
    outlet = Outlet.open(ring, share, c, epilogue, TOP)
    for tile in range(share.first(), share.schedule.count(), share.stride()):
        work = share.work(tile)
        ring, total = sum_tile(ring, share, work, TOP)
        outlet.store_all(total, work)
    tma.store_wait(0)


@gluon.jit
def compute_once(ring, share, c, epilogue, TOP: gl.constexpr, drained, inbox):
    """Sums the CTA's only tile. Once nobody reads the ring any more, the tile leaves through its memory."""
    T: gl.constexpr = share.tiling
    outlet, work = Outlet.open(ring, share, c, epilogue, TOP), share.work(share.first())
    total = sum_tile(ring, share, work, TOP)[1]
    mbarrier.arrive_per_warp(drained, ctas=T.mergers)
    mbarrier.wait(drained, 0)
    if inbox is None:
        outlet.store_all(total, work)
    else:
        inbox.merge(outlet, total, work, share.place()[2])
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["m", "k", "groups", "scales", "epilogue"])
def matmul_kernel(a, b, c, m, n, k, groups, scales, tables, epilogue, T: gl.constexpr):
    ring = open_ring(a, b, tables, groups, T)
    consumer = compute_once if T.once else compute_deferred if T.defers else compute
    drained = open_barrier(4 * T.warpgroups * T.mergers) if T.once else None
    inboxes = [Inbox.open(ring, T, top) if T.splits > 1 else None for top in gl.static_range(0, T.m, T.rows)]
    endings = [(drained, inbox) if T.once else () for inbox in inboxes]
    if T.ctas > 1:
        mbarrier.sync_cluster_init()
    if groups is not None:  # the schedule reads their table
        grid_dependency_wait()
    share = Share(Schedule.over((m, n, k), groups, *T.covered, max(T.sweep // T.cluster, 1)), T)
    gl.warp_specialize(
        [
            *[(consumer, (ring, share, c, epilogue, i * T.rows, *ending)) for i, ending in enumerate(endings)],
            (load, (ring, share, a, b, scales, tables)),
        ],
        worker_num_warps=[4, 4, 1][-T.warpgroups :],
        worker_num_regs=T.registers,
    )


def orders_for(problem: Problem) -> tuple[bool | None, bool | None]:
    """Whether each operand has to lie by columns, or None if either order will do.

    wgmma takes fp8 only along K, and TMA cannot start at any element of a contiguous axis, as a group may.
    """
    if problem.grouping == "k":
        return True, False
    if problem.a.itemsize == 1 or problem.int4:
        return False, True
    return False if problem.grouping == "m" else None, None


def takes(problem: Problem) -> bool:
    is_clipped_fp8 = problem.grouping == "k" and problem.a.itemsize == 1
    has_readable_tables = all(x.addressable and not x.by_columns for x in problem.int4)
    return problem.is_native_to_nvidia and has_readable_tables and not is_clipped_fp8


def _operands(problem: Problem, tiling: Tiling) -> tuple[Any, Any]:
    a, b = (problem.b.T, problem.a.T) if tiling.swapped else (problem.a, problem.b)
    if problem.grouping == "k":
        return a.strided, b.strided
    return a.descriptor(tiling.blocks[0]), b.descriptor(tiling.blocks[1])


def _result(problem: Problem, tiling: Tiling) -> Result:
    """TMA cannot stop at the end of a group's rows."""
    c, has_descriptor = problem.c, problem.c.is_writable_by_tma
    strided = None if has_descriptor and problem.grouping != "m" else (c.T if tiling.swapped else c).strided
    if not has_descriptor:
        return Result(None, strided)
    m_ends, n_ends = (
        (size, gluon.cdiv(size - extent, grain) * grain) if grain else (size,)
        for size, extent, grain in zip(problem.sizes, tiling.extents, tiling.grains)
    )
    parts = [[c._replace(shape=(*c.shape[:-2], m, n)) for n in n_ends] for m in m_ends]
    return Result(tuple(tuple(part.descriptor(tiling.blocks[2]) for part in row) for row in parts), strided)


def _grid(problem: Problem, tiling: Tiling, device: gluon.Device) -> tuple[int, ...]:
    rows, columns = most_rows(problem, tiling.covered[0]), gluon.cdiv(problem.sizes[1], tiling.covered[1])
    if tiling.once:
        return rows * tiling.ctas, columns
    tiles, clusters = rows * columns, places(tiling, device.multiprocessors)
    if problem.grouping == "m":  # only the device knows how many tiles there are
        return (min(tiles, clusters),)
    waves = gluon.cdiv(tiles, clusters)
    return (gluon.cdiv(tiles, waves) * tiling.ctas,)  # no more than it takes: idle ones leave power to the rest


def launch(problem: Problem, device: gluon.Device, tiling: Tiling | None = None) -> Any:
    traits = Traits.of(problem, device)
    tiling = choose_tiling(traits) if tiling is None else fitted(tiling, traits)
    tables = (*(x.descriptor((tiling.k // tiling.int4_group, tiling.m), TABLE_LAYOUT) for x in problem.int4),)
    scales = problem.block_scales and problem.block_scales[:: -1 if tiling.swapped else 1]
    matrices = *_operands(problem, tiling), _result(problem, tiling), *problem.sizes
    extras = groups_of(problem, tiling.m), scales, tables, problem.epilogue
    options = {"cluster_size": tiling.ctas, "launch_pdl": True}
    if tiling.is_thin:
        options["maxnreg"] = 80 if tiling.warpgroups > 1 else 128
    return replays.launch(matmul_kernel, _grid(problem, tiling, device), *matrices, *extras, tiling, **options)
