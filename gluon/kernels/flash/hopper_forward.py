"""Flash attention for Hopper: the kernel of the forward pass.

A program takes one tile of queries after another. One warp loads Q, K and V by TMA, and each warpgroup owns 64 rows.
Softmax costs about as much as the products, so it is hidden twice: a warpgroup starts `P @ V` of the last block of keys
before the softmax of the next, and the warpgroups take turns on the tensor cores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels.flash import hopper_fp8
from gluon.kernels.flash.hopper_keys import KeyBlock, accumulator_columns, masked_scores
from gluon.kernels.flash.hopper_softmax import ROWS, ThreadSoftmax, for_rows, mma_layout
from gluon.kernels.flash.hopper_tiles import Work, schedules
from gluon.kernels.flash.rows import elements, store_rows
from gluon.language.nvidia import hopper
from gluon.language.nvidia.ampere import async_copy
from gluon.language.nvidia.hopper import fence_async_shared, named_barrier, tma, warpgroup_mma, warpgroup_mma_wait
from gluon.pipeline import Channel

# The shuffle tells the assembler that all lanes have the same number.
WARPGROUP = gl.constexpr("mov.u32 $0, %tid.x; shr.u32 $0, $0, 7; shfl.sync.idx.b32 $0, $0, 0, 31, -1;")


class Outputs(NamedTuple):
    """With split keys, `rows` and `lse` are the parts' sums and their LSEs."""

    blocks: Any  # the descriptor of o, or None if TMA stores nothing
    rows: Any  # o as `Rows`, or None if TMA stores everything
    lse: Any


@gluon.jit
def load_queries(ring, q, tile, T: gl.constexpr):
    sequence, (slot, ring) = tile.sequence, ring.acquire()
    slot.commit()
    for index in gl.static_range(T.warpgroups):
        corner = [sequence.q_outer, tile.place.head, sequence.q_start + tile.place.row + index * ROWS, 0]
        tma.async_load(q, corner, slot.full, slot.buffer.index(index))
    return ring


@gluon.jit
def load(schedule, rings, q, k, v):
    """Loads in the order of use: each block of V after the next block of K."""
    work, (q_ring, k_ring, v_ring) = schedule.work, rings
    schedule = schedule.start()
    if not schedule.more():
        return
    behind = KeyBlock.first_of(work.tile(schedule.place()), work).at(-1)
    while schedule.more():
        tile = work.tile(schedule.place())
        block = KeyBlock.first_of(tile, work)
        k_ring = block.load(k_ring, k)
        if q_ring is not None:
            q_ring = load_queries(q_ring, q, tile, work.tiling)
        if behind.column >= 0:
            v_ring = behind.load_values(v_ring, v)
        last = block.column
        for i in range(tile.first + 1, tile.end):
            column = tile.column(i)
            k_ring = block.at(column).load(k_ring, k)
            v_ring, last = block.at(last).load_values(v_ring, v), column
        behind, schedule = block.at(last), schedule.next()
    behind.load_values(v_ring, v)


@gluon.aggregate
class Warpgroup:
    """What one warpgroup does with its 64 rows of a tile."""

    tiling: gl.constexpr
    index: gl.tensor
    # Its own buffers, or None: for the output, and for a block of V in fp16.
    staging: Any
    widened: Any

    @gluon.jit
    def take_turn(self):
        if self.tiling.warpgroups > 1:
            named_barrier.sync(self.index, warps=8)

    @gluon.jit
    def pass_turn(self):
        if self.tiling.warpgroups > 1:
            named_barrier.arrive(gl.where(self.index == self.tiling.warpgroups - 1, 0, self.index + 1), warps=8)

    @gluon.jit
    def rows(self, tile, layout: gl.constexpr):
        """The head and the query of each row."""
        G: gl.constexpr = self.tiling.group
        rows = tile.place.row + self.index * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        return (tile.place.head, rows) if G == 1 else (tile.place.head * G + rows % G, rows // G)

    @gluon.jit
    def queries(self, source, tile):
        if self.tiling.group > 1:
            return self.gather_queries(*source, tile), source
        else:
            slot, q_ring = source.wait()
            return slot.buffer.index(self.index).slice(0, self.tiling.depth, dim=1), q_ring

    @gluon.jit
    def gather_queries(self, q, buffers, tile):
        """A group may have any number of heads, so these rows are no box that TMA could load."""
        sequence, buffer = tile.sequence, buffers.index(self.index)
        head, rows = self.rows(tile, gl.BlockedLayout([1, 16 // self.tiling.itemsize], [8, 4], [4, 1], [1, 0]))
        pointers, mask = elements(q, sequence.q_outer, head, sequence.q_start + rows, rows < sequence.queries)
        async_copy.async_load(buffer, pointers, mask)
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        return buffer.slice(0, self.tiling.depth, dim=1)

    @gluon.jit
    def start_scores(self, q, k_ring):
        N: gl.constexpr = self.tiling.keys
        slot, k_ring = k_ring.wait()
        self.take_turn()
        keys = slot.buffer.slice(0, self.tiling.depth, dim=1)
        zeros = gl.zeros([ROWS, N], gl.float32, mma_layout(N, self.tiling.itemsize))
        return warpgroup_mma(q, keys.permute([1, 0]), zeros, is_async=True), slot, k_ring

    @gluon.jit
    def start_output(self, p, v_ring, out):
        slot, v_ring = v_ring.wait()
        v = slot.buffer.permute([1, 0]) if self.tiling.p_itemsize == 1 else slot.buffer
        if self.widened is not None:
            v = hopper_fp8.widen(v, self.widened)
        return warpgroup_mma(p, v.slice(0, self.tiling.columns, dim=1), out, is_async=True), slot, v_ring

    @gluon.jit
    def scores(self, products, tile, column, MASKED: gl.constexpr):
        sequence, layout = tile.sequence, products.type.layout
        head, rows = self.rows(tile, layout)
        head, rows = head[:, None] if self.tiling.group > 1 else head, rows[:, None]
        if MASKED:
            return masked_scores(sequence, products, head, rows, column, self.tiling)
        else:
            first, columns = accumulator_columns(column, products)
            return sequence.scores(products, head, rows, first + columns, WHOLE=True)

    @gluon.jit
    def first_softmax(self, products, tile, column, dtype):
        T: gl.constexpr = self.tiling
        settings = tile.sequence.rules.settings
        may_be_whole: gl.constexpr = T.warpgroups == 2 and not T.several_masks and settings.right is None
        if may_be_whole and tile.blocks.masked <= tile.first < tile.end:
            scores = products
        else:
            scores = self.scores(products, tile, column, MASKED=True)
        return ThreadSoftmax.start(scores, tile.sequence.factor, dtype, settings.score_mod is not None, T)

    @gluon.jit
    def multiply(self, q, rings, p, out):
        """One turn on the tensor cores. It gives this block's products, while the last block's `P @ V` runs on."""
        products, k_slot, k_ring = self.start_scores(q, rings[0])
        out, v_slot, v_ring = self.start_output(p, rings[1], out)
        self.pass_turn()
        products = warpgroup_mma_wait(1, deps=[products])
        k_slot.release()
        return products, out, v_slot, (k_ring, v_ring)

    @gluon.jit
    def steps(self, state, q, tile, start, stop, MASKED: gl.constexpr):
        """Each adds the last block's `P @ V` to the output, and meanwhile finds P of its own block."""
        rings, softmax, p, out = state
        for i in range(start, stop):
            column = tile.column(i)
            products, pending, v_slot, rings = self.multiply(q, rings, p, out)
            softmax, weights, decay = softmax.add(self.scores(products, tile, column, MASKED), tile.sequence.factor)
            out, _, weights = warpgroup_mma_wait(0, deps=[pending, p, weights])
            v_slot.release()
            p, out = softmax.as_p(weights), out * for_rows(decay, out)
        return rings, softmax, p, out

    @gluon.jit
    def later_blocks(self, state, q, tile):
        T: gl.constexpr = self.tiling
        whole = tile.first + 1
        if T.several_masks:
            state = self.steps(state, q, tile, whole, min(tile.blocks.masked, tile.end), MASKED=True)
            whole = max(whole, tile.blocks.masked)
        return self.steps(state, q, tile, whole, tile.end, MASKED=False)

    @gluon.jit
    def store_blocks(self, o, tile, result):
        PIECE: gl.constexpr = self.tiling.piece
        sequence, place, staging = tile.sequence, tile.place, self.staging
        for column in gl.static_range(0, self.tiling.columns, PIECE):
            COUNT: gl.constexpr = min(PIECE, self.tiling.columns - column)
            tma.store_wait(0)
            staging.slice(0, COUNT, dim=1).store(result.slice(column, COUNT, dim=1).to(o.dtype))
            fence_async_shared()
            row = sequence.q_start + place.row + self.index * ROWS
            tma.async_store(o, [sequence.q_outer, place.head, row, column], staging)

    @gluon.jit
    def finish(self, outputs, work, place, softmax, out):
        tile = work.tile(place)
        sequence, (o, o_rows, lse) = tile.sequence, outputs
        head, rows = self.rows(tile, softmax.peak.type.layout.parent)
        factors, logs = softmax.finish(sequence.factor, sequence.sink(head, place.part == 0))
        if lse is not None:
            at = sequence.statistic_at(head, rows) * work.parts() + place.part
            gl.store(lse + at, logs, rows < sequence.queries)

        result = out * for_rows(factors * sequence.v_descale, out)
        # TMA clips at the end of the array, not at that of a packed sequence.
        if o is not None and (o_rows is None or place.row + (self.index + 1) * ROWS <= sequence.queries):
            self.store_blocks(o, tile, result)
        elif o_rows is not None:
            head, rows = self.rows(tile, result.type.layout)
            row = (sequence.q_start + rows) * work.parts() + place.part
            store_rows(o_rows, sequence.q_outer, head, row, rows < sequence.queries, result)

    @gluon.jit
    def run(self, schedule, queries, k_ring, v_ring, outputs):
        """A tile's last product runs under the next tile's first softmax, so the pipeline never drains."""
        T: gl.constexpr = self.tiling
        work, o = schedule.work, outputs.blocks
        dtype = gl.float8e4nv if T.p_itemsize == 1 else gl.float16 if T.widens else v_ring.buffers[0].dtype
        schedule = schedule.start()
        if not schedule.more():
            return
        if self.index == T.warpgroups - 1:
            self.pass_turn()

        tile = work.tile(schedule.place())
        column, (q, queries) = tile.first_column(), self.queries(queries, tile)
        products, k_slot, k_ring = self.start_scores(q, k_ring)
        self.pass_turn()
        products = warpgroup_mma_wait(0, deps=[products])
        k_slot.release()
        softmax, weights = self.first_softmax(products, tile, column, dtype)
        rings, p = (k_ring, v_ring), softmax.as_p(weights)

        while schedule.more():
            zeros = gl.zeros([ROWS, T.columns], gl.float32, mma_layout(T.columns, T.p_itemsize))
            rings, sums, p, out = self.later_blocks((rings, softmax, p, zeros), q, tile)
            if T.group == 1:
                queries.previous().release()
            finished, schedule = schedule, schedule.next()
            if schedule.more():
                tile = work.tile(schedule.place())
                q, queries, rings, softmax, p, out = self.turn_over(queries, rings, tile, p, out)
            else:
                out, _ = warpgroup_mma_wait(0, deps=[self.start_output(p, rings[1], out)[0], p])
                softmax = sums
            self.finish(outputs, work, finished.place(), sums, out)
        if o is not None:
            tma.store_wait(0)

    @gluon.jit
    def turn_over(self, queries, rings, tile, p, out):
        """The step between two tiles: it completes the output of the last one, and finds the first P of `tile`."""
        column, (q, queries) = tile.first_column(), self.queries(queries, tile)
        products, out, v_slot, rings = self.multiply(q, rings, p, out)
        softmax, weights = self.first_softmax(products, tile, column, p.dtype)
        out, _, weights = warpgroup_mma_wait(0, deps=[out, p, weights])
        v_slot.release()
        return q, queries, rings, softmax, softmax.as_p(weights), out


@gluon.jit
def compute(schedule, queries, k_ring, v_ring, outputs, buffers):
    """Each warpgroup finds its own number, so that all are the same partition to the compiler, and share their code."""
    T: gl.constexpr = schedule.work.tiling
    index = gl.inline_asm(WARPGROUP, ("=r",), [], gl.int32) if T.warpgroups > 1 else 0
    own = [None if each is None else each.index(index) for each in buffers]
    Warpgroup(T, index, *own).run(schedule, queries, k_ring, v_ring, outputs)


@gluon.jit
def for_each_warpgroup(dtype, shape: gl.constexpr, layout: gl.constexpr, T: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [T.warpgroups, *shape], layout)


@gluon.jit
def ring_of(descriptor, stages: gl.constexpr, shape: gl.constexpr, T: gl.constexpr):
    buffers = gl.allocate_shared_memory(descriptor.dtype, [stages, *shape], descriptor.layout)
    return Channel.over([buffers], 4 * T.warpgroups, buffers.nbytes // stages)


@gluon.jit(do_not_specialize=["q", "outputs", "rules", "grid"])
def forward_kernel(q, k, v, outputs, rules, grid, counter, T: gl.constexpr):
    """`q` is a descriptor, or `Rows` if tiles hold groups of heads."""
    loading, computing = schedules(Work(rules, grid, T), counter)
    q_ring = ring_of(q, T.q_stages, (T.warpgroups, ROWS, T.width), T) if T.group == 1 else None
    k_ring = ring_of(k, T.stages, (T.keys, T.width), T)
    v_ring = ring_of(v, T.stages, (T.value_width, T.keys) if T.p_itemsize == 1 else (T.keys, T.value_width), T)
    queries = q_ring if T.group == 1 else (q, for_each_warpgroup(k.dtype, (ROWS, T.width), k.layout, T))
    o = outputs.blocks
    buffers = (
        None if o is None else for_each_warpgroup(o.dtype, (ROWS, T.piece), o.layout, T),
        for_each_warpgroup(gl.float16, (T.keys, T.value_width), hopper_fp8.WIDENED, T) if T.widens else None,
    )
    hopper.grid_dependency_wait()
    hopper.launch_dependents()
    computes = [(compute, (computing, queries, k_ring, v_ring, outputs, buffers))] * T.warpgroups
    gl.warp_specialize(
        [*computes, (load, (loading, (q_ring, k_ring, v_ring), q, k, v))],
        worker_num_warps=[4] * (T.warpgroups - 1) + [1],
        worker_num_regs=T.worker_registers,
    )
