"""Flash attention for Hopper: the kernel of the backward pass.

A program takes one tile of keys after another, and keeps their dK and dV in registers. It works on the transposed
scores, so P and dS come out as the A operands that dV and dK need. Each step's share of dQ is added to the sums of
hopper_ledger.py, in whatever order the programs get there.

Up to a head size of 128, each warpgroup has 64 keys of its own. dQ needs the dS of both, which so goes through a ring
and is used a step late. Nothing else ties them together, and one has the tensor cores while the other finds its P.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels.flash.hopper_key_tiles import NOWHERE, ROWS, Tiles, allocate_rings, load, read
from gluon.kernels.flash.hopper_keys import accumulator_columns
from gluon.kernels.flash.hopper_ledger import (
    PIECE,
    QUERIES,
    anew,
    close_records,
    count_sums,
    execute,
    in_fragments,
    open_records,
    pulled_back,
)
from gluon.kernels.flash.rows import load_rows, store_rows
from gluon.language.nvidia import hopper
from gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from gluon.pipeline import Channel

MERGED = gl.constexpr(8)  # keys of a program of `merge_kernel`


class Output(NamedTuple):
    """dk or dv."""

    blocks: Any  # its descriptor, or None if `rows` has the float32 sums of each part
    rows: Any  # for packed sequences, whose ends TMA does not know, also its `Rows`


@gluon.constexpr_function
def mma_layout(columns, warps):
    """Two warpgroups in one partition stand side by side."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, columns * 4 // warps, 16])


@gluon.jit
def zeros(columns: gl.constexpr):
    return gl.zeros([ROWS, columns], gl.float32, mma_layout(columns, gl.num_warps()))


@gluon.jit
def product(a, b):
    return warpgroup_mma(a, b, zeros(b.shape[1]), is_async=True)


@gluon.jit
def scores_of(own, k, q):
    """Starts their products."""
    if own.tiling.depth < own.tiling.width:
        k, q = [x.slice(0, own.tiling.depth, dim=1) for x in (k, q)]
    return product(k, q.permute([1, 0]))


@gluon.jit
def coordinates(own, products, note, INDEX: gl.constexpr):
    """The head, the first query and the rows from there, and the keys."""
    head, block, _, _ = read(note)
    start = pulled_back(own.sequence, block * QUERIES, own.sequence.queries, QUERIES)
    first, rows = accumulator_columns(0, products)
    return head, start + anew(first, own.column), rows, own.columns(INDEX, products.type.layout)[:, None]


@gluon.jit
def per_query(statistic, START: gl.constexpr = 0, END: gl.constexpr = None):
    """Parts of a statistic, as `gl.cat` takes them. A warpgroup's columns are never cut apart."""
    PART: gl.constexpr = 8 * gl.num_warps()
    starts: gl.constexpr = gl.static_range(START * PART, QUERIES if END is None else END * PART, PART)
    layout: gl.constexpr = gl.SliceLayout(0, mma_layout(QUERIES, gl.num_warps()))
    return [statistic.slice(start, PART).load(layout)[None, :] for start in starts]


@gluon.jit
def completed(statistic, parts=()):
    parts = [*parts, *per_query(statistic, len(parts))]
    return gl.cat(parts, dim=1) if len(parts) > 1 else parts[0]


@gluon.jit
def differentiate_plain(own, k, v, slot, INDEX: gl.constexpr, MASKED: gl.constexpr):
    """Only the first part of each statistic is loaded before its wait: more would spill."""
    q, do, statistics, note = slot.buffers
    exponents, delta = statistics.index(0), statistics.index(1)
    products, dp = scores_of(own, k, q), product(v, do.permute([1, 0]))
    early = per_query(exponents, END=1)
    products = warpgroup_mma_wait(1, deps=[products])
    p = gl.exp2(products * own.sequence.factor - completed(exponents, early))
    if MASKED:
        head, first, rows, columns = coordinates(own, products, note, INDEX)
        p = gl.where(own.sequence.seeing(head, rows, columns, first), p, 0)
    early = per_query(delta, END=1)
    dp, p = warpgroup_mma_wait(0, deps=[dp, p])
    ds = (p * (dp - completed(delta, early))).to(q.dtype)
    return p.to(q.dtype), ds


@gluon.jit
def differentiate_changed(own, k, v, slot, INDEX: gl.constexpr, MASKED: gl.constexpr):
    """For scores that are more than products. They need the registers of dP, which so comes after them."""
    sequence, (q, do, statistics, note) = own.sequence, slot.buffers
    products = warpgroup_mma_wait(0, deps=[scores_of(own, k, q)])
    head, first, rows, columns = coordinates(own, products, note, INDEX)
    scores, slopes = sequence.scores_and_slopes(products, head, first + rows, columns)
    exponents = completed(statistics.index(0))
    p = gl.exp2(scores * sequence.factor - exponents)
    if MASKED:
        p = gl.where(sequence.seeing(head, rows, columns, first), p, 0)
    if sequence.rules.settings.score_mod is not None:  # it may give anything for a hidden key, or with no query
        p = gl.where(exponents < math.inf, p, 0)
        slopes = gl.where(p == 0, 0, slopes)
    # Nothing is in flight, but this wait keeps the arithmetic above the next product.
    p, sloped = warpgroup_mma_wait(0, deps=[p.to(q.dtype), (p * slopes).to(q.dtype)])
    dp = warpgroup_mma_wait(0, deps=[product(v, do.permute([1, 0]))])
    return p, (sloped * (dp - completed(statistics.index(1)))).to(q.dtype)


@gluon.jit
def differentiate(own, *args):
    """P and dS."""
    function = differentiate_changed if own.sequence.rules.settings.kind.changes_scores else differentiate_plain
    return function(own, *args)


@gluon.jit
def store(own, output, staging, result, INDEX: gl.constexpr):
    sequence = own.sequence
    if output.blocks is not None and (output.rows is None or own.is_whole()):
        tma.store_wait(0)
        staging.store(result.to(staging.dtype))
        fence_async_shared()
        row = sequence.k_start + own.column + INDEX * ROWS
        tma.async_store(output.blocks, [sequence.k_outer, own.head, row, 0], staging)
    else:
        columns = own.columns(INDEX, result.type.layout)
        outer = sequence.k_outer if own.grid.parts is None else sequence.k_outer * own.grid.parts + own.part
        store_rows(output.rows, outer, own.head, sequence.k_start + columns, columns < sequence.keys, result)


@gluon.aggregate
class Adder:
    """Finds a piece of dQ's columns from the ring of dS, and adds it to a record."""

    sums: gl.base_value
    staging: gl.shared_memory_descriptor
    piece: gl.constexpr

    @staticmethod
    @gluon.jit
    def of(sums, piece: gl.constexpr):
        return Adder(sums, gl.allocate_shared_memory(gl.float32, sums.block_shape[1:], sums.layout), piece)

    @gluon.jit
    def start(self, reader, k):
        slot, reader = reader.wait()
        return product(slot.buffer.permute([1, 0]), k.slice(self.piece * PIECE, PIECE, dim=1)), slot, reader

    @gluon.jit
    def send(self, share, record):
        tma.store_wait(0)
        self.staging.store(in_fragments(share).reshape(self.staging.shape))
        fence_async_shared()
        tma.async_atomic_add(self.sums, [record, self.piece * self.staging.shape[0], 0], self.staging)

    @gluon.jit
    def add(self, reader, k, record):
        share, slot, reader = self.start(reader, k)
        share = warpgroup_mma_wait(0, deps=[share])
        slot.release()
        self.send(share, record)
        return reader


@gluon.jit
def help_with_dq(tiles, rings, reader, sums):
    """The third warpgroup."""
    (places, kv_ring, _), adder = rings, Adder.of(sums, 0)
    place, places = tiles.take(places)
    while place[0] >= 0:
        own, (kv_slot, kv_ring) = tiles.at(place), kv_ring.wait()
        for turn in range(2):
            for first in range(*own.walks()):
                blocks, steps = own.steps(first, turn == 0)
                for i in range(*steps):
                    reader = adder.add(reader, kv_slot.buffer, own.record(*own.visit(first, blocks, i)))
        kv_slot.release()
        tiles.report(own.family())
        place, places = tiles.take(places)


@gluon.aggregate
class Warpgroup:
    """One of two with keys of their own. If it has an `adder`, it finds a piece of dQ too, a step late.

    `behind` holds the ring of dS to read, and the record of the last step. Between tiles that is instead `-2 - family`:
    the last tile is reported in the next one's first step, when its sums have long arrived.
    """

    tiles: Tiles
    adder: Any
    index: gl.constexpr

    @gluon.jit
    def catch_up(self, behind, k):
        reader, record = behind
        if record >= 0:
            reader = self.adder.add(reader, k, record)
        else:
            self.tiles.report(-2 - record)
        return reader

    @gluon.jit
    def step(self, own, state, operands, MASKED: gl.constexpr):
        """A step that is not masked is never the first, so it can find the last one's dQ under its own products."""
        (ring, writer, behind, dk, dv), (k, v, whole_k) = state, operands
        OVERLAPS: gl.constexpr = self.adder is not None and not MASKED
        slot, ring = ring.wait()
        p, ds = differentiate(own, k, v, slot, self.index, MASKED)
        operand: gl.constexpr = gl.DotOperandLayout(0, dk.type.layout, 2)
        p_operand, ds_operand = gl.convert_layout(p, operand), gl.convert_layout(ds, operand)
        if OVERLAPS and not own.tiling.has_spares:  # ptxas would start dQ beside these variants' softmax, and spill
            p_operand, ds_operand = warpgroup_mma_wait(0, deps=[p_operand, ds_operand])
            execute("pmevent 0")
        if OVERLAPS:
            share, last, reader = self.adder.start(behind[0], whole_k)
        dv = warpgroup_mma(p_operand, slot.buffers[1], dv, is_async=True)
        dk = warpgroup_mma(ds_operand, slot.buffers[0], dk, is_async=True)
        writer = self.publish(writer, ds)
        if OVERLAPS:
            share = warpgroup_mma_wait(2, deps=[share])
            last.release()
            self.adder.send(share, behind[1])
        dk, dv, _, _ = warpgroup_mma_wait(0, deps=[dk, dv, p_operand, ds_operand])
        record = read(slot.buffers[3])[2]
        slot.release()
        if self.adder is not None:
            behind = reader if OVERLAPS else self.catch_up(behind, whole_k), record
        return ring, writer, behind, dk, dv

    @gluon.jit
    def publish(self, writer, ds):
        slot, writer = writer.acquire()
        slot.buffer.slice(self.index * ROWS, ROWS).store(ds)
        fence_async_shared()
        mbarrier.arrive_per_warp(slot.full)
        return writer

    @gluon.jit
    def tile(self, own, state, kv_slot, outputs, staging):
        k, v = [x.slice(self.index * ROWS, ROWS) for x in kv_slot.buffers]
        k = k.load(gl.DotOperandLayout(0, mma_layout(QUERIES, 4), 2)) if own.tiling.held > 0 else k
        v = v.load(gl.DotOperandLayout(0, mma_layout(QUERIES, 4), 2)) if own.tiling.held > 1 else v
        state = *state, zeros(k.shape[1]), zeros(v.shape[1])
        for MASKED in (True, False):  # outermost, so that the loops do not hold each other's addresses in registers
            for first in range(*own.walks()):
                for _ in range(*own.steps(first, MASKED)[1]):
                    state = self.step(own, state, (k, v, kv_slot.buffer), MASKED)
        ring, writer, behind, dk, dv = state
        store(own, outputs[1], staging, dv, self.index)
        if self.adder is not None:
            behind = self.catch_up(behind, kv_slot.buffer), -2 - own.family()
        kv_slot.release()
        store(own, outputs[0], staging, dk * own.sequence.true_scale(), self.index)
        return ring, writer, behind

    @gluon.jit
    def run(self, rings, ds_ring, outputs):
        (places, kv_ring, ring), tiles = rings, self.tiles
        keys = kv_ring.buffers[0]
        shape: gl.constexpr = ROWS, tiles.tiling.width
        if tiles.tiling.width == PIECE:
            staging = gl.allocate_shared_memory(keys.dtype, shape, keys.layout)
        else:  # no other memory is left
            staging = self.adder.staging._reinterpret(keys.dtype, shape, keys.layout)
        state = ring, ds_ring, (ds_ring, -1)
        place, places = tiles.take(places)
        while place[0] >= 0:
            own, (kv_slot, kv_ring) = tiles.at(place), kv_ring.wait()
            state = self.tile(own, state, kv_slot, outputs, staging)
            place, places = tiles.take(places)
        if self.adder is not None:
            tiles.report(-2 - state[2][1])


@gluon.jit
def wide_step(own, state, kv, buffers, ledger, MASKED: gl.constexpr):
    """Each warpgroup needs all of P and dS. No buffer for dQ fits, so the threads add it."""
    (ring, dk, dv), (k, v), (p_buffer, ds_buffer) = state, kv, buffers
    slot, ring = ring.wait()
    p, ds = differentiate(own, k, v, slot, 0, MASKED)
    ds_buffer.store(ds)
    p_buffer.store(p)
    fence_async_shared()
    share = product(ds_buffer.permute([1, 0]), k)
    dv = warpgroup_mma(p_buffer, slot.buffers[1], dv, is_async=True)
    dk = warpgroup_mma(ds_buffer, slot.buffers[0], dk, is_async=True)
    share, record = in_fragments(warpgroup_mma_wait(2, deps=[share])), read(slot.buffers[3])[2]
    offsets = gl.arange(0, share.numel, share.type.layout)
    mask = own.sequence.rules.listing is None or record < NOWHERE
    if count_sums(ledger.dq.form) < share.numel:
        mask &= offsets < count_sums(ledger.dq.form)
    gl.atomic_add(gl.multiple_of(ledger.sums, 16) + record.to(gl.int64) * share.numel + offsets, share, mask, "relaxed")
    dk, dv = warpgroup_mma_wait(0, deps=[dk, dv])
    slot.release()
    return ring, dk, dv


@gluon.jit
def compute_wide(tiles, rings, ledger, outputs):
    """dK and dV go out through the buffers of K and V."""
    (places, kv_ring, ring), layout = rings, gl.NVMMASharedLayout(128, 16)
    buffers = [gl.allocate_shared_memory(ring.buffers[0].dtype, [ROWS, QUERIES], layout) for _ in gl.static_range(2)]
    place, places = tiles.take(places)
    while place[0] >= 0:
        own, (kv_slot, kv_ring) = tiles.at(place), kv_ring.wait()
        k, v = kv_slot.buffers
        state = ring, zeros(k.shape[1]), zeros(v.shape[1])
        for MASKED in (True, False):
            for first in range(*own.walks()):
                for _ in range(*own.steps(first, MASKED)[1]):
                    state = wide_step(own, state, (k, v), buffers, ledger, MASKED)
        ring, dk, dv = state
        store(own, outputs[0], k, dk * own.sequence.true_scale(), 0)
        store(own, outputs[1], v, dv, 0)
        tma.store_wait(0)
        kv_slot.release()
        place, places = tiles.take(places)


@gluon.jit(do_not_specialize=["outputs", "ledger", "rules", "grid"])
def backward_kernel(sources, sums, outputs, ledger, rules, grid, T: gl.constexpr):
    """`sums` is the descriptor of the ledger's."""
    tiles, rings = Tiles(rules, grid, ledger.counters, T), allocate_rings(sources, T)
    if T.is_wide:
        partitions = [(compute_wide, (tiles, rings, ledger, outputs))]
    else:
        shape: gl.constexpr = [2 + T.has_helper, T.keys, QUERIES]
        ds = gl.allocate_shared_memory(sources.q.dtype, shape, gl.NVMMASharedLayout(128, 16))
        ds_ring, partitions = Channel.over([ds], 4 * T.adders, producers=8), []
        for index in gl.static_range(2):
            warpgroup = Warpgroup(tiles, None if T.has_helper or index >= T.adders else Adder.of(sums, index), index)
            partitions += [(warpgroup.run, (rings, ds_ring, outputs))]
    if T.has_helper:
        partitions += [(help_with_dq, (tiles, rings, ds_ring, sums))]
    if T.has_spares:
        partitions += [(open_records, (ledger, rules, grid)), (close_records, (ledger, rules, grid, T.adders))]
    hopper.grid_dependency_wait()
    hopper.launch_dependents()
    gl.warp_specialize([*partitions, (load, (tiles, rings, sources))], T.workers[0], T.workers[1])


@gluon.jit(choose_layouts=True, do_not_specialize=["pairs", "parts", "heads", "keys"])
def merge_kernel(pairs, parts, heads, keys):
    """Adds up the parts of dK and dV."""
    blocks = gl.cdiv(keys, MERGED)
    family, rows = gl.program_id(0) // blocks, gl.program_id(0) % blocks * MERGED + gl.arange(0, MERGED)
    outer, at = family // heads, (family % heads, rows, rows < keys)
    for shares, result in pairs:
        total = load_rows(shares, outer * parts, *at)
        for part in range(1, parts):
            total += load_rows(shares, outer * parts + part, *at)
        store_rows(result, outer, *at, total)
