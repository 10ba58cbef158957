"""The producer of Hopper's matmul: which tiles a CTA takes, and how their operands reach its ring."""

import gluon
import gluon.language as gl
from gluon.kernels.gemm.epilogues import factor_addresses
from gluon.kernels.gemm.problem import shared_layout
from gluon.kernels.gemm.schedules import Schedule, Work, is_grouped_by
from gluon.language.nvidia import hopper
from gluon.language.nvidia.hopper import async_copy, cluster, grid_dependency_wait, launch_dependents, tma
from gluon.pipeline import Channel

FACTORS_LAYOUT = gl.SwizzledSharedLayout(1, 1, 1, [0])  # of block scales
PREFETCHED_STEPS = gl.constexpr(4)  # more would hold up the first loads, which queue behind them in TMA
EVICT_FIRST = gl.constexpr(hopper.CachePolicy(l2=hopper.FractionalEvictionPolicy("evict_first", 1.0)))


@gluon.jit
def pulled_back(start, size, EXTENT: gl.constexpr, GRAIN: gl.constexpr):
    """A tile's start and end on one axis. The last tile ends with the axis, and the others store only up to its start.

    TMA is slow to fill in rows past the end. A CTA that lags for it no longer shares its neighbours' reads from L2.
    """
    if GRAIN:
        last = gl.cdiv(size - EXTENT, GRAIN) * GRAIN
        return min(start, last), size if start < size and size <= start + EXTENT else last
    else:
        return start, size


@gluon.aggregate
class Share:
    """The tiles of this CTA, and its steps along K."""

    schedule: Schedule
    tiling: gl.constexpr

    @gluon.jit
    def first(self):
        return gl.program_id(0) // self.tiling.ctas

    @gluon.jit
    def stride(self):
        return gl.num_programs(0) // self.tiling.ctas

    @gluon.jit
    def place(self):
        """Where the CTA stands in its cluster, along M, N and K."""
        T: gl.constexpr = self.tiling
        rank = gl.program_id(0) % T.ctas
        return rank % T.cluster, rank // T.cluster % T.across, rank // T.sharers

    @gluon.jit
    def work(self, tile):
        """A tile as the kernel sees it, perhaps swapped."""
        T: gl.constexpr = self.tiling
        if T.once:  # the grid has an axis for M and one for N, since divisions would delay the first load
            work = self.schedule.work_at(0, tile, gl.program_id(1))
        else:
            work = self.schedule.work(tile)
        down, across, _ = self.place()
        along_m = pulled_back(work.row + down * T.extents[0], work.row_end, T.extents[0], T.grains[0])
        along_n = pulled_back(work.column + across * T.extents[1], work.column_end, T.extents[1], T.grains[1])
        (row, row_end), (column, column_end) = (along_n, along_m) if T.swapped else (along_m, along_n)
        return Work(work.group, row, column, row_end, column_end, work.k_start, work.k_end)

    @gluon.jit
    def steps(self, work):
        """The first, and their number. TMA reads zeros past the end of K."""
        T: gl.constexpr = self.tiling
        count = max(gl.cdiv(work.k_end - work.k_start, T.k * T.splits), T.pieces if T.defers else 1)
        return self.place()[2] * count, count


@gluon.constexpr_function
def total_of(numbers):
    return sum(numbers)


@gluon.jit
def open_ring(a, b, tables, groups, T: gl.constexpr):
    """A slot holds a block of each operand, and then int4 weights' scales and zero points, or block scales."""
    dtypes = [x.base.dtype.element_ty if is_grouped_by(groups, "k") else x.dtype for x in (a, b)]
    tiles = [gl.allocate_shared_memory(x, [T.stages, *y], shared_layout(y, x)) for x, y in zip(dtypes, T.blocks)]
    by_tma = [*tiles, *[gl.allocate_shared_memory(x.dtype, [T.stages, *x.block_shape], x.layout) for x in tables]]
    nbytes: gl.constexpr = total_of([buffer.nbytes for buffer in by_tma]) // T.stages
    factors = [gl.allocate_shared_memory(gl.float32, [T.stages, count], FACTORS_LAYOUT) for count in T.factors]
    return Channel.over([*by_tma, *factors], 4 * T.warpgroups, nbytes, ctas=T.ctas if T.sharers > 1 else 1)


@gluon.jit
def corner(descriptor, group, row, column, TRANSPOSED: gl.constexpr):
    at = (column, row) if TRANSPOSED else (row, column)
    return (group, *at)[-len(descriptor.shape) :]


@gluon.jit
def corners(a, b, work, k, T: gl.constexpr):
    left = corner(a, work.group, work.row, k // 8 if T.int4_group else k, T.by_columns[0])
    return left, corner(b, work.group, k, work.column, T.by_columns[1])


@gluon.jit
def rows_up_to(end, base, width, stride, BLOCK: gl.constexpr):
    layout = shared_layout(BLOCK, base.dtype.element_ty)
    return tma.make_tensor_descriptor(base, [end, width], [stride, 1], BLOCK, layout)


@gluon.jit
def clipped(a, b, work, sizes, T: gl.constexpr):
    """Descriptors that end with a group along K, and where it starts in them. They cannot be empty."""
    end = max(work.k_end, 1)
    left = rows_up_to(end, a.base, sizes[0], a.strides[1], T.blocks[0])
    right = rows_up_to(end, b.base, sizes[1], b.strides[0], T.blocks[1])
    return left, right, work.k_start if work.k_start < work.k_end else end


@gluon.jit
def load_block(source, at, tile, full, step, place, COUNT: gl.constexpr, APART: gl.constexpr, HINT: gl.constexpr):
    """COUNT CTAs, whose ranks lie APART, need this block. They take turns to load it for all."""
    if COUNT == 1:
        tma.async_load(source, at, full, tile, cache_policy=HINT)
    else:
        ranks = total_of([1 << i * APART for i in gl.static_range(COUNT)]) << cluster.rank() - place * APART
        tma.async_load(source, at, full, tile, step % COUNT == place, ranks, HINT)


@gluon.jit
def load_step(slot, share, a, b, tables, work, k):
    T: gl.constexpr = share.tiling
    down, across, _ = share.place()
    tokens, weights = [*zip((a, b), corners(a, b, work, k, T), slot.buffers)][:: -1 if T.swapped else 1]
    load_block(*weights, slot.full, k // T.k, down, T.cluster, 1, EVICT_FIRST if T.streams else None)
    load_block(*tokens, slot.full, k // T.k, across, T.across, T.cluster, None)
    for table, tile in zip(tables, slot.buffers[2:]):
        tma.async_load(table, [k // T.int4_group, work.row], slot.full, tile)


@gluon.jit
def load_factors(slot, scales, work, block):
    """Scales have any strides, so TMA cannot load them. They must join the slot's barrier before it is committed."""
    for scale, first, buffer in zip(scales, (work.row, work.column), slot.buffers[2:]):
        lines = first + scale.span * gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [1], [0]))
        async_copy.async_load(buffer, factor_addresses(scale, work.group, lines, block))
    async_copy.mbarrier_arrive(slot.full)


@gluon.jit
def load_tile(ring, share, work, a, b, scales, tables):
    T: gl.constexpr = share.tiling
    first, steps = share.steps(work)
    if is_grouped_by(share.schedule.groups, "k"):
        left, right, start = clipped(a, b, work, share.schedule.sizes, T)
    else:
        left, right, start = a, b, first * T.k
    for k in range(start, start + steps * T.k, T.k):
        slot, ring = ring.acquire()
        if scales is not None:
            load_factors(slot, scales, work, k // T.k)
        slot.commit()
        load_step(slot, share, left, right, tables, work, k)
    return ring


@gluon.jit
def prefetch(share, a, b):
    """Keeps memory busy while the kernel before this one ends. L2 is coherent, so that kernel may still write them.

    The CTAs that need the same weights share out the steps.
    """
    T: gl.constexpr = share.tiling
    WEIGHTS: gl.constexpr = 0 if T.swapped else 1
    work = share.work(share.first())
    (first, steps), turn = share.steps(work), share.first() * T.cluster + share.place()[0]
    for step in range(first + turn, first + min(steps, PREFETCHED_STEPS), share.schedule.rows * T.cluster):
        tma.prefetch((a, b)[WEIGHTS], corners(a, b, work, step * T.k, T)[WEIGHTS])


@gluon.jit
def load(ring, share, a, b, scales, tables):
    if share.tiling.once:
        prefetch(share, a, b)
    grid_dependency_wait()  # all before this overlaps the end of the kernel before
    if share.tiling.once:
        load_tile(ring, share, share.work(share.first()), a, b, scales, tables)
    else:
        for tile in range(share.first(), share.schedule.count(), share.stride()):
            ring = load_tile(ring, share, share.work(tile), a, b, scales, tables)
    launch_dependents()  # any earlier, and the next kernel's CTAs would crowd onto the multiprocessors that are idle
