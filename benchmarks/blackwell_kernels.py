"""Kernels for `blackwell_code.py`, in the part of the language that both compilers take."""

from shared_kernels import fetch_pair, new_barriers, new_ring, produce, put, softmax_step

import gluon
import gluon.language as gl
from gluon.language.nvidia import blackwell as bw
from gluon.language.nvidia.blackwell import mbarrier, tma


@gluon.jit
def new_tile(dtype: gl.constexpr, M: gl.constexpr, N: gl.constexpr):
    return bw.allocate_tensor_memory(dtype, [M, N], bw.TensorMemoryLayout((M, N), 1))


@gluon.jit
def read(tile):
    return tile.load(bw.get_tmem_reg_layout(tile.dtype, tile.shape, tile.layout, gl.num_warps()))


@gluon.jit
def write(tile, value):
    tile.store(gl.convert_layout(value, bw.get_tmem_reg_layout(tile.dtype, tile.shape, tile.layout, gl.num_warps())))


@gluon.jit
def matmul(a, b, c, STAGES: gl.constexpr):
    """One partition loads and multiplies."""
    BM: gl.constexpr = c.block_shape[0]
    BN: gl.constexpr = c.block_shape[1]
    BK: gl.constexpr = a.block_shape[1]
    top, left, steps = gl.program_id(0) * BM, gl.program_id(1) * BN, gl.cdiv(a.shape[1], BK)
    a_ring, b_ring, full, free = new_ring(a, STAGES), new_ring(b, STAGES), new_barriers(STAGES), new_barriers(STAGES)
    for i in gl.static_range(STAGES - 1):
        fetch_pair(a, [top, i * BK], a_ring.index(i), b, [i * BK, left], b_ring.index(i), full.index(i), i < steps)
    acc = new_tile(gl.float32, BM, BN)
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), step // STAGES & 1)
        bw.tcgen05_mma(a_ring.index(slot), b_ring.index(slot), acc, use_acc=step > 0, mbarriers=[free.index(slot)])
        ahead = step + STAGES - 1
        slot, k = ahead % STAGES, ahead * BK
        mbarrier.wait(free.index(slot), (ahead // STAGES & 1) ^ 1)
        fetch_pair(a, [top, k], a_ring.index(slot), b, [k, left], b_ring.index(slot), full.index(slot), ahead < steps)
    mbarrier.wait(free.index((steps - 1) % STAGES), (steps - 1) // STAGES & 1, deps=[a_ring, b_ring])
    put(c, [top, left], read(acc))


@gluon.jit
def multiply(c, depth, acc, handover, a_ring, b_ring, full, free):
    STAGES: gl.constexpr = full.shape[0]
    step, phase = 0, 0
    for _ in range(gl.program_id(0), count_tiles(c), gl.num_programs(0)):
        phase ^= 1
        mbarrier.wait(handover.index(1), phase)
        for k in range(0, depth, a_ring.shape[2]):
            slot = step % STAGES
            mbarrier.wait(full.index(slot), step // STAGES & 1)
            bw.tcgen05_mma(a_ring.index(slot), b_ring.index(slot), acc, use_acc=k > 0)
            bw.tcgen05_commit(free.index(slot))
            step += 1
        bw.tcgen05_commit(handover.index(0))


@gluon.jit
def count_tiles(c):
    return gl.cdiv(c.shape[0], c.block_shape[0]) * gl.cdiv(c.shape[1], c.block_shape[1])


@gluon.jit
def drain(c, acc, handover):
    down, phase = gl.cdiv(c.shape[0], c.block_shape[0]), 0
    for tile in range(gl.program_id(0), count_tiles(c), gl.num_programs(0)):
        mbarrier.wait(handover.index(0), phase)
        result = read(acc)
        mbarrier.arrive(handover.index(1))
        put(c, [tile % down * c.block_shape[0], tile // down * c.block_shape[1]], result)
        phase ^= 1


@gluon.jit
def matmul_specialized(a, b, c, STAGES: gl.constexpr):
    rings = new_ring(a, STAGES), new_ring(b, STAGES), new_barriers(STAGES), new_barriers(STAGES)
    result = new_tile(gl.float32, c.block_shape[0], c.block_shape[1]), new_barriers(2)
    gl.warp_specialize(
        [(drain, (c,) + result), (multiply, (c, a.shape[1]) + result + rings), (produce, (a, b) + rings)],
        [1, 1],
        [40, 40],
    )


@gluon.jit
def load_scales(pointer, first_row, first_group, groups, GROUPS: gl.constexpr):
    tile = bw.allocate_tensor_memory(gl.uint8, [128, GROUPS], bw.TensorMemoryScalesLayout())
    layout: gl.constexpr = bw.get_tmem_reg_layout(gl.uint8, tile.shape, tile.layout, gl.num_warps())
    rows = first_row + gl.arange(0, 128, gl.SliceLayout(1, layout))
    columns = first_group + gl.arange(0, GROUPS, gl.SliceLayout(0, layout))
    tile.store(gl.load(pointer + rows[:, None] * groups + columns[None, :]))
    return tile


@gluon.jit
def scaled_matmul(a, a_scales, b, b_scales, c, groups, FORMAT: gl.constexpr):
    BK: gl.constexpr = a.block_shape[1]
    GROUPS: gl.constexpr = BK // (16 if FORMAT == "e2m1" else 32)
    top, left, acc = gl.program_id(0) * 128, gl.program_id(1) * 128, new_tile(gl.float32, 128, 128)
    a_tile, b_tile, barriers = new_ring(a, 1).index(0), new_ring(b, 1).index(0), new_barriers(2)
    for step in range(gl.cdiv(a.shape[1], BK)):
        fetch_pair(a, [top, step * BK], a_tile, b, [left, step * BK], b_tile, barriers.index(0))
        of_a = load_scales(a_scales, top, step * GROUPS, groups, GROUPS)
        of_b = load_scales(b_scales, left, step * GROUPS, groups, GROUPS)
        mbarrier.wait(barriers.index(0), step & 1)
        bw.tcgen05_mma_scaled(a_tile, b_tile.permute((1, 0)), acc, of_a, of_b, FORMAT, FORMAT, use_acc=step > 0)
        bw.tcgen05_commit(barriers.index(1))
        mbarrier.wait(barriers.index(1), step & 1)
    put(c, [top, left], read(acc))


@gluon.jit
def attention(q, k, v, out, length, scale):
    BM: gl.constexpr = q.block_shape[0]
    BN: gl.constexpr = k.block_shape[0]
    D: gl.constexpr = q.block_shape[1]
    head = gl.program_id(1) * length
    top, steps = head + gl.program_id(0) * BM, length // BN
    queries, keys, values, barriers = new_ring(q, 1).index(0), new_ring(k, 2), new_ring(v, 2), new_barriers(4)
    mbarrier.expect(barriers.index(2), q.block_type.nbytes)
    tma.async_copy_global_to_shared(q, [top, 0], barriers.index(2), queries)
    fetch_pair(k, [head, 0], keys.index(0), v, [head, 0], values.index(0), barriers.index(0))
    scores, weights, acc = new_tile(gl.float32, BM, BN), new_tile(q.dtype, BM, BN), new_tile(gl.float32, BM, D)
    by_scores: gl.constexpr = bw.get_tmem_reg_layout(gl.float32, scores.shape, scores.layout, gl.num_warps())
    by_output: gl.constexpr = bw.get_tmem_reg_layout(gl.float32, acc.shape, acc.layout, gl.num_warps())
    peak = gl.full([BM], -float("inf"), gl.float32, gl.SliceLayout(1, by_scores))
    total, done = gl.zeros_like(peak), barriers.index(3)
    acc.store(gl.zeros([BM, D], gl.float32, by_output))
    mbarrier.wait(barriers.index(2), 0)
    for step in range(steps):
        slot, at = (step + 1) % 2, [head + (step + 1) * BN, 0]
        fetch_pair(k, at, keys.index(slot), v, at, values.index(slot), barriers.index(slot), step + 1 < steps)
        slot = step % 2
        mbarrier.wait(barriers.index(slot), step // 2 & 1)
        bw.tcgen05_mma(queries, keys.index(slot).permute((1, 0)), scores, use_acc=False, mbarriers=[done])
        mbarrier.wait(done, 0)
        p, decay, peak, total = softmax_step(read(scores) * scale, peak, total)
        write(weights, p.to(q.dtype))
        acc.store(read(acc) * gl.convert_layout(decay, gl.SliceLayout(1, by_output))[:, None])
        bw.tcgen05_mma(weights, values.index(slot), acc, mbarriers=[done])
        mbarrier.wait(done, 1)
    put(out, [top, 0], read(acc) / gl.convert_layout(total, gl.SliceLayout(1, by_output))[:, None])
