"""Kernels in the plain API of Triton 3.6's Gluon. `versus_triton.py` loads this one source under both compilers."""

import gluon
import gluon.language as gl
from gluon.language.nvidia.ampere import async_copy, mma_v2
from gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from gluon.nvidia.hopper import TensorDescriptor


def describe(array, block):
    return TensorDescriptor.from_tensor(array, block, gl.NVMMASharedLayout.get_default_for(block, gl.float16))


@gluon.constexpr_function
def line(per_thread, warps):
    return gl.BlockedLayout([per_thread], [32], [warps], [0])


@gluon.constexpr_function
def plane(per_thread, lanes_across, warps):
    return gl.BlockedLayout([1, per_thread], [32 // lanes_across, lanes_across], [warps, 1], [1, 0])


@gluon.jit
def indices(M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, M, gl.SliceLayout(1, layout))[:, None], gl.arange(0, N, gl.SliceLayout(0, layout))[None, :]


# Elementwise work


@gluon.jit
def copy(src, dst, n, BLOCK: gl.constexpr):
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, line(4, gl.num_warps()))
    gl.store(dst + i, gl.load(src + i, mask=i < n), mask=i < n)


@gluon.jit
def swiglu(gate_ptr, up_ptr, out, n, BLOCK: gl.constexpr):
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, line(8, gl.num_warps()))
    gate = gl.load(gate_ptr + i, mask=i < n).to(gl.float32)
    up = gl.load(up_ptr + i, mask=i < n).to(gl.float32)
    gl.store(out + i, gate / (1 + gl.exp(-gate)) * up, mask=i < n)


@gluon.jit
def gelu(x_ptr, out, n, BLOCK: gl.constexpr):
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, line(8, gl.num_warps()))
    x = gl.load(x_ptr + i, mask=i < n).to(gl.float32)
    gl.store(out + i, 0.5 * x * (1 + gl.erf(x * 0.7071067811865476)), mask=i < n)


@gluon.jit
def divide(a_ptr, out, n, divisor, BLOCK: gl.constexpr):
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, line(4, gl.num_warps()))
    a = gl.load(a_ptr + i, mask=i < n)
    gl.store(out + i, a // divisor + a % divisor + a // 8 + i % 3, mask=i < n)


@gluon.jit
def quantize(x, out, scales, n, ROWS: gl.constexpr):
    """Each run of 128 elements to fp8, with a scale of its own."""
    layout: gl.constexpr = plane(8, 16, gl.num_warps())
    rows, cols = indices(ROWS, 128, layout)
    rows += gl.program_id(0) * ROWS
    tile = gl.load(x + rows * 128 + cols, mask=rows < n).to(gl.float32)
    scale = gl.max(gl.abs(tile), 1)[:, None] / 448
    gl.store(out + rows * 128 + cols, (tile / scale).to(gl.float8e4nv), mask=rows < n)
    gl.store(scales + rows, scale, mask=rows < n)


@gluon.jit
def scatter_add(keys, values, sums, n, BLOCK: gl.constexpr):
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, line(4, gl.num_warps()))
    key, value = gl.load(keys + i, mask=i < n, other=0), gl.load(values + i, mask=i < n, other=0)
    gl.atomic_add(sums + key, value, mask=i < n, sem="relaxed")


# Moving tiles between layouts


@gluon.jit
def transpose(src, dst, m, n, TILE: gl.constexpr, VECTOR: gl.constexpr):
    by_rows: gl.constexpr = plane(VECTOR, 8, gl.num_warps())
    by_columns: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [8, 4], [1, gl.num_warps()], [0, 1])
    top, left = gl.program_id(0) * TILE, gl.program_id(1) * TILE
    rows, cols = indices(TILE, TILE, by_rows)
    tile = gl.load(src + (top + rows) * n + left + cols, mask=(top + rows < m) & (left + cols < n))
    rows, cols = indices(TILE, TILE, by_columns)
    inside = (top + rows < m) & (left + cols < n)
    gl.store(dst + (left + cols) * m + top + rows, gl.convert_layout(tile, by_columns), mask=inside)


@gluon.jit
def transpose_shared(src, dst, m, n, TILE: gl.constexpr):
    layout: gl.constexpr = plane(4, 8, gl.num_warps())
    top, left = gl.program_id(0) * TILE, gl.program_id(1) * TILE
    rows, cols = indices(TILE, TILE, layout)
    tile = gl.load(src + (top + rows) * n + left + cols)
    buffer = gl.allocate_shared_memory(tile.dtype, [TILE, TILE], gl.SwizzledSharedLayout(4, 4, 8, [1, 0]), tile)
    gl.store(dst + (left + rows) * m + top + cols, buffer.permute((1, 0)).load(layout))


# Reductions and scans


@gluon.jit
def softmax(x, out, n, BLOCK: gl.constexpr, VECTOR: gl.constexpr):
    cols = gl.arange(0, BLOCK, line(VECTOR, gl.num_warps()))
    start = gl.program_id(0) * n
    row = gl.load(x + start + cols, mask=cols < n, other=-float("inf")).to(gl.float32)
    weights = gl.exp(row - gl.max(row, 0))
    gl.store(out + start + cols, weights / gl.sum(weights, 0), mask=cols < n)


@gluon.jit
def softmax_tiles(x, out, m, n, ROWS: gl.constexpr, BLOCK: gl.constexpr):
    rows, cols = indices(ROWS, BLOCK, gl.BlockedLayout([1, 2], [2, 16], [2, 2], [1, 0]))
    rows += gl.program_id(0) * ROWS
    tile = gl.load(x + gl.minimum(rows, m - 1) * n + cols, mask=cols < n, other=-float("inf"))
    weights = gl.exp(tile - gl.max(tile, 1)[:, None])
    gl.store(out + rows * n + cols, weights / gl.sum(weights, 1)[:, None], mask=(rows < m) & (cols < n))


@gluon.jit
def layer_norm(x, weight, bias, out, n, BLOCK: gl.constexpr):
    cols = gl.arange(0, BLOCK, line(8, gl.num_warps()))
    start, inside = gl.program_id(0) * n, cols < n
    row = gl.load(x + start + cols, mask=inside, other=0).to(gl.float32)
    centered = gl.where(inside, row - gl.sum(row, 0) / n, 0)
    normal = centered / gl.sqrt(gl.sum(centered * centered, 0) / n + 1e-5)
    result = normal * gl.load(weight + cols, mask=inside) + gl.load(bias + cols, mask=inside)
    gl.store(out + start + cols, result, mask=inside)


@gluon.jit
def add(a, b):
    return a + b


@gluon.jit
def prefix_sums(x, out, BLOCK: gl.constexpr):
    i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, line(4, gl.num_warps()))
    gl.store(out + i, gl.associative_scan(gl.load(x + i), 0, add))


@gluon.jit
def chain(decay, value, next_decay, next_value):
    return decay * next_decay, value * next_decay + next_value


@gluon.jit
def recurrence(decays, values, out, ROWS: gl.constexpr, LENGTH: gl.constexpr):
    """h[t] = decays[t] * h[t - 1] + values[t], along each row."""
    rows, cols = indices(ROWS, LENGTH, gl.BlockedLayout([1, 8], [1, 32], [2, 2], [1, 0]))
    at = (gl.program_id(0) * ROWS + rows) * LENGTH + cols
    pair = gl.load(decays + at).to(gl.float32), gl.load(values + at).to(gl.float32)
    gl.store(out + at, gl.associative_scan(pair, 1, chain)[1])


@gluon.jit
def row_sums(x, out, n, ROWS: gl.constexpr, BLOCK: gl.constexpr):
    layout: gl.constexpr = plane(8, 32, gl.num_warps())
    rows, cols = indices(ROWS, BLOCK, layout)
    rows += gl.program_id(0) * ROWS
    total = gl.zeros([ROWS, BLOCK], gl.float32, layout)
    for start in range(0, n, BLOCK):
        total += gl.load(x + rows * n + start + cols, mask=start + cols < n, other=0).to(gl.float32)
    gl.store(out + rows, gl.sum(total, 1)[:, None])


@gluon.jit
def larger(value, index, other, other_index):
    wins = (value > other) | ((value == other) & (index < other_index))
    return gl.where(wins, value, other), gl.where(wins, index, other_index)


@gluon.jit
def argmax(x, out, BLOCK: gl.constexpr):
    cols = gl.arange(0, BLOCK, line(8, gl.num_warps()))
    row = gl.load(x + gl.program_id(0) * BLOCK + cols).to(gl.float32)
    gl.store(out + gl.program_id(0), gl.reduce((row, cols), 0, larger)[1])


@gluon.jit
def variances(x, out, m, n):
    """Welford's method down each column, without every third row."""
    i = gl.program_id(0) * 128 + gl.arange(0, 128, line(1, 4))
    count, mean, squares = 0, gl.zeros_like(i, dtype=gl.float32), gl.zeros_like(i, dtype=gl.float32)
    for row in range(m):
        if row % 3 != 1:
            value = gl.load(x + row * n + i)
            delta = value - mean
            count += 1
            mean += delta / count
            squares += delta * (value - mean)
    gl.store(out + i, squares / count)


@gluon.jit
def histogram(x, out, BLOCK: gl.constexpr, BINS: gl.constexpr):
    values = gl.load(x + gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, line(4, 4)))
    counts = gl.histogram(values, BINS, layout=line(1, 4))
    gl.store(out + gl.program_id(0) * BINS + gl.arange(0, BINS, line(1, 4)), counts)


# Ampere's matrix instructions


@gluon.jit
def matmul_mma(a, b, c, m, n, k, BM: gl.constexpr, BN: gl.constexpr, BK: gl.constexpr, STAGES: gl.constexpr):
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, gl.num_warps() // 2], [16, 8])
    wide: gl.constexpr = plane(8, BN // 8, gl.num_warps())
    top, left = gl.program_id(0) * BM, gl.program_id(1) * BN
    a_rows, a_cols = indices(BM, BK, plane(8, BK // 8, gl.num_warps()))
    b_rows, b_cols = indices(BK, BN, wide)
    a_ptrs, b_ptrs = a + (top + a_rows) * k + a_cols, b + b_rows * n + left + b_cols
    a_ring = gl.allocate_shared_memory(
        gl.float16, [STAGES, BM, BK], gl.SwizzledSharedLayout(8, 64 // BK, BK // 8, [1, 0])
    )
    b_ring = gl.allocate_shared_memory(gl.float16, [STAGES, BK, BN], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    for i in gl.static_range(STAGES - 1):
        async_copy.async_copy_global_to_shared(a_ring.index(i), a_ptrs + i * BK, mask=i * BK + a_cols < k)
        async_copy.async_copy_global_to_shared(b_ring.index(i), b_ptrs + i * BK * n, mask=i * BK + b_rows < k)
        async_copy.commit_group()
    acc = gl.zeros([BM, BN], gl.float32, mma)
    for step in range(gl.cdiv(k, BK)):
        async_copy.wait_group(STAGES - 2)
        a_tile = a_ring.index(step % STAGES).load(gl.DotOperandLayout(0, mma, 2))
        b_tile = b_ring.index(step % STAGES).load(gl.DotOperandLayout(1, mma, 2))
        acc = mma_v2(a_tile, b_tile, acc)
        slot, ahead = (step + STAGES - 1) % STAGES, (step + STAGES - 1) * BK
        async_copy.async_copy_global_to_shared(a_ring.index(slot), a_ptrs + ahead, mask=ahead + a_cols < k)
        async_copy.async_copy_global_to_shared(b_ring.index(slot), b_ptrs + ahead * n, mask=ahead + b_rows < k)
        async_copy.commit_group()
    async_copy.wait_group(0)
    rows, cols = indices(BM, BN, wide)
    result = gl.convert_layout(acc.to(gl.float16), wide)
    gl.store(c + (top + rows) * n + left + cols, result, mask=(top + rows < m) & (left + cols < n))


@gluon.jit
def softmax_step(scores, peak, total):
    """In base 2: the block's weights, the factor for earlier blocks, and the new state."""
    new_peak = gl.maximum(peak, gl.max(scores, 1))
    weights, decay = gl.exp2(scores - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + gl.sum(weights, 1)


@gluon.jit
def attention_mma(q, k, v, out, length, scale, BM: gl.constexpr, BN: gl.constexpr, D: gl.constexpr):
    """Causal."""
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, mma, 2)
    blocked: gl.constexpr = plane(8, 8, gl.num_warps())
    top, head = gl.program_id(0) * BM, gl.program_id(1) * length * D
    q_rows, cols = indices(BM, D, blocked)
    queries = gl.convert_layout(gl.load(q + head + (top + q_rows) * D + cols), left)
    rows, _ = indices(BN, D, blocked)
    keys = gl.allocate_shared_memory(gl.float16, [BN, D], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    values = gl.allocate_shared_memory(gl.float16, [BN, D], gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
    peak = gl.full([BM], -float("inf"), gl.float32, gl.SliceLayout(1, mma))
    total, acc = gl.zeros_like(peak), gl.zeros([BM, D], gl.float32, mma)
    query_at, key_at = indices(BM, BN, mma)
    for start in range(0, top + BM, BN):
        keys.store(gl.load(k + head + (start + rows) * D + cols))
        values.store(gl.load(v + head + (start + rows) * D + cols))
        scores = mma_v2(queries, keys.permute((1, 0)).load(right), gl.zeros([BM, BN], gl.float32, mma))
        scores = gl.where(top + query_at >= start + key_at, scores * scale, -float("inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total)
        acc = mma_v2(gl.convert_layout(weights.to(gl.float16), left), values.load(right), acc * decay[:, None])
    gl.store(out + head + (top + q_rows) * D + cols, gl.convert_layout((acc / total[:, None]).to(gl.float16), blocked))


# Hopper's


@gluon.constexpr_function
def wgmma_layout(n, warps):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, n, 16])


@gluon.jit
def new_barriers(COUNT: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=1)
    return barriers


@gluon.jit
def new_ring(desc, STAGES: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [STAGES] + desc.block_shape, desc.layout)


@gluon.jit
def fetch_pair(a, a_at, a_slot, b, b_at, b_slot, full, pred=True):
    mbarrier.expect(full, a.block_type.nbytes + b.block_type.nbytes, pred=pred)
    tma.async_copy_global_to_shared(a, a_at, full, a_slot, pred=pred)
    tma.async_copy_global_to_shared(b, b_at, full, b_slot, pred=pred)


@gluon.jit
def put(desc, at, tile):
    buffer = gl.allocate_shared_memory(desc.dtype, desc.block_shape, desc.layout, tile.to(desc.dtype))
    fence_async_shared()
    tma.async_copy_shared_to_global(desc, at, buffer)
    tma.store_wait(0)


@gluon.jit
def matmul_wgmma(a, b, c, STAGES: gl.constexpr):
    BM: gl.constexpr = c.block_shape[0]
    BN: gl.constexpr = c.block_shape[1]
    BK: gl.constexpr = a.block_shape[1]
    top, left, steps = gl.program_id(0) * BM, gl.program_id(1) * BN, gl.cdiv(a.shape[1], BK)
    a_ring, b_ring, full = new_ring(a, STAGES), new_ring(b, STAGES), new_barriers(STAGES)
    for i in gl.static_range(STAGES - 1):
        fetch_pair(a, [top, i * BK], a_ring.index(i), b, [i * BK, left], b_ring.index(i), full.index(i), i < steps)
    acc = gl.zeros([BM, BN], gl.float32, wgmma_layout(BN, gl.num_warps()))
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), step // STAGES & 1)
        pending = warpgroup_mma(a_ring.index(slot), b_ring.index(slot), acc, is_async=True)
        acc = warpgroup_mma_wait(1, deps=[pending])
        ahead = step + STAGES - 1
        slot, k = ahead % STAGES, ahead * BK
        fetch_pair(a, [top, k], a_ring.index(slot), b, [k, left], b_ring.index(slot), full.index(slot), ahead < steps)
    acc = warpgroup_mma_wait(0, deps=[acc])
    a_ring._keep_alive()
    b_ring._keep_alive()
    put(c, [top, left], acc)


@gluon.jit
def produce(a, b, a_ring, b_ring, full, free):
    STAGES: gl.constexpr = full.shape[0]
    down, step = gl.cdiv(a.shape[0], a.block_shape[0]), 0
    for tile in range(gl.program_id(0), down * gl.cdiv(b.shape[1], b.block_shape[1]), gl.num_programs(0)):
        top, left = tile % down * a.block_shape[0], tile // down * b.block_shape[1]
        for k in range(0, a.shape[1], a.block_shape[1]):
            slot = step % STAGES
            mbarrier.wait(free.index(slot), (step // STAGES & 1) ^ 1)
            fetch_pair(a, [top, k], a_ring.index(slot), b, [k, left], b_ring.index(slot), full.index(slot))
            step += 1


@gluon.jit
def consume(c, depth, a_ring, b_ring, full, free):
    STAGES: gl.constexpr = full.shape[0]
    BM: gl.constexpr = c.block_shape[0]
    BN: gl.constexpr = c.block_shape[1]
    down, step = gl.cdiv(c.shape[0], BM), 0
    for tile in range(gl.program_id(0), down * gl.cdiv(c.shape[1], BN), gl.num_programs(0)):
        acc = gl.zeros([BM, BN], gl.float32, wgmma_layout(BN, gl.num_warps()))
        for _ in range(0, depth, a_ring.shape[2]):
            slot = step % STAGES
            mbarrier.wait(full.index(slot), step // STAGES & 1)
            acc = warpgroup_mma(a_ring.index(slot), b_ring.index(slot), acc)
            mbarrier.arrive(free.index(slot))
            step += 1
        put(c, [tile % down * BM, tile // down * BN], acc)


@gluon.jit
def matmul_specialized(a, b, c, STAGES: gl.constexpr):
    rings = new_ring(a, STAGES), new_ring(b, STAGES), new_barriers(STAGES), new_barriers(STAGES)
    gl.warp_specialize([(consume, (c, a.shape[1]) + rings), (produce, (a, b) + rings)], [1], [40])


@gluon.jit
def attention_wgmma(q, k, v, out, length, scale):
    BM: gl.constexpr = q.block_shape[0]
    BN: gl.constexpr = k.block_shape[0]
    D: gl.constexpr = q.block_shape[1]
    of_scores: gl.constexpr = wgmma_layout(BN, gl.num_warps())
    of_output: gl.constexpr = wgmma_layout(D, gl.num_warps())
    head = gl.program_id(1) * length
    top, steps = head + gl.program_id(0) * BM, length // BN
    queries, keys, values, full = new_ring(q, 1).index(0), new_ring(k, 2), new_ring(v, 2), new_barriers(3)
    mbarrier.expect(full.index(2), q.block_type.nbytes)
    tma.async_copy_global_to_shared(q, [top, 0], full.index(2), queries)
    fetch_pair(k, [head, 0], keys.index(0), v, [head, 0], values.index(0), full.index(0))
    peak = gl.full([BM], -float("inf"), gl.float32, gl.SliceLayout(1, of_scores))
    total, acc = gl.zeros_like(peak), gl.zeros([BM, D], gl.float32, of_output)
    mbarrier.wait(full.index(2), 0)
    for step in range(steps):
        slot, at = (step + 1) % 2, [head + (step + 1) * BN, 0]
        fetch_pair(k, at, keys.index(slot), v, at, values.index(slot), full.index(slot), step + 1 < steps)
        slot = step % 2
        mbarrier.wait(full.index(slot), step // 2 & 1)
        scores = gl.zeros([BM, BN], gl.float32, of_scores)
        scores = warpgroup_mma(queries, keys.index(slot).permute((1, 0)), scores, use_acc=False)
        weights, decay, peak, total = softmax_step(scores * scale, peak, total)
        acc *= gl.convert_layout(decay, gl.SliceLayout(1, of_output))[:, None]
        weights = gl.convert_layout(weights.to(gl.float16), gl.DotOperandLayout(0, of_output, 2))
        acc = warpgroup_mma(weights, values.index(slot), acc)
    put(out, [top, 0], acc / gl.convert_layout(total, gl.SliceLayout(1, of_output))[:, None])
