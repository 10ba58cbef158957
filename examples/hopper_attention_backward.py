"""Flash attention for Hopper: the backward pass.

A program owns 128 keys, keeps their dK and dV in registers, and streams all queries past them. It works on the
transposed scores, so P and dS come out as the A operands that dV and dK need. Each step's share of dQ is added to a
float32 array by TMA, in whatever order the programs get there.
"""

import math

import gluon
import gluon.language as gl
from gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait
from gluon.pipeline import Channel
from hopper_attention import describe

KEYS = gl.constexpr(128)


@gluon.constexpr_function
def mma_layout(rows, columns):
    """For two warpgroups: one above the other if the tile is tall enough, else side by side."""
    across = 128 // rows
    return gl.NVMMADistributedLayout([3, 0], [8 // across, across], [16, columns // across, 16])


@gluon.jit
def product(a, b):
    zeros = gl.zeros([a.shape[0], b.shape[1]], gl.float32, mma_layout(a.shape[0], b.shape[1]))
    return warpgroup_mma(a, b, zeros, is_async=True)


@gluon.jit
def shuffle_columns(x):
    """Gives each thread of an accumulator 8 neighbouring columns, which it stores with no bank conflict.

    The float32 dQ is kept in this order. A second shuffle undoes the first.
    """
    return x.reshape([x.shape[0], x.shape[1] // 32, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(x.shape)


@gluon.aggregate
class Keys:
    """This program's keys, and the queries that see them."""

    batch: gl.tensor
    head: gl.tensor
    first: gl.tensor
    group: gl.tensor  # query heads that share them
    first_query: gl.tensor
    first_unmasked: gl.tensor
    queries: gl.tensor
    keys: gl.tensor
    causal: gl.constexpr


@gluon.jit
def load(own, kv_ring, ring, q, k, v, do, statistics):
    once, _ = kv_ring.acquire()
    once.commit()
    tma.async_load(k, [own.batch, own.head, own.first, 0], once.full, once.buffers[0])
    tma.async_load(v, [own.batch, own.head, own.first, 0], once.full, once.buffers[1])
    for head in range(own.head * own.group, (own.head + 1) * own.group):
        for row in range(own.first_query, own.queries, q.block_shape[2]):
            slot, ring = ring.acquire()
            slot.commit()
            tma.async_load(q, [own.batch, head, row, 0], slot.full, slot.buffers[0])
            tma.async_load(do, [own.batch, head, row, 0], slot.full, slot.buffers[1])
            tma.async_load(statistics, [own.batch, head, 0, row], slot.full, slot.buffers[2])


@gluon.jit
def step(own, state, buffers, dq, scale, head, row, MASKED: gl.constexpr):
    ring, dk, dv = state
    k, v, ds_buffer, dq_buffer = buffers
    slot, ring = ring.wait()
    q, do, statistics = slot.buffers
    layout = mma_layout(KEYS, q.shape[0])
    operand = gl.DotOperandLayout(0, dk.type.layout, 2)

    scores, dp = product(k, q.permute([1, 0])), product(v, do.permute([1, 0]))
    lse = statistics.index(0).load(gl.SliceLayout(0, layout))
    p = gl.exp2(warpgroup_mma_wait(1, deps=[scores]) * scale - lse[None, :])
    if MASKED:
        keys = own.first + gl.arange(0, KEYS, gl.SliceLayout(1, layout))
        first_seeing = gl.where(keys < own.keys, keys - row if own.causal else 0, q.shape[0])
        p = gl.where(gl.arange(0, q.shape[0], gl.SliceLayout(0, layout))[None, :] >= first_seeing[:, None], p, 0)
    delta = statistics.index(1).load(gl.SliceLayout(0, layout))
    dp, p = warpgroup_mma_wait(0, deps=[dp, p])
    ds = (p * (dp - delta[None, :])).to(q.dtype)
    p_operand = gl.convert_layout(p.to(q.dtype), operand)
    dv = warpgroup_mma(p_operand, do, dv, is_async=True)

    ds_buffer.store(ds)
    fence_async_shared()
    tma.store_wait(0)  # here, so that one barrier serves both buffers
    dq_share = product(ds_buffer.permute([1, 0]), k)
    ds_operand = gl.convert_layout(ds, operand)
    dk = warpgroup_mma(ds_operand, q, dk, is_async=True)
    dq_share, dv, _ = warpgroup_mma_wait(1, deps=[dq_share, dv, p_operand])
    dq_buffer.store(shuffle_columns(dq_share))
    fence_async_shared()
    tma.async_atomic_add(dq, [own.batch, head, row, 0], dq_buffer)
    dk, _ = warpgroup_mma_wait(0, deps=[dk, ds_operand])
    slot.release()
    return ring, dk, dv


@gluon.jit
def compute(own, kv_ring, ring, dq, dk_out, dv_out, scale):
    M: gl.constexpr = dq.block_shape[2]
    D: gl.constexpr = dq.block_shape[3]
    ds_buffer = gl.allocate_shared_memory(dk_out.dtype, [KEYS, M], gl.NVMMASharedLayout(128, 16))
    dq_buffer = gl.allocate_shared_memory(gl.float32, [M, D], dq.layout)
    zeros = gl.zeros([KEYS, D], gl.float32, mma_layout(KEYS, D))
    slot, _ = kv_ring.wait()
    k, v = slot.buffers
    state, buffers, log2_scale = (ring, zeros, zeros), (k, v, ds_buffer, dq_buffer), scale * math.log2(math.e)
    for head in range(own.head * own.group, (own.head + 1) * own.group):
        for row in range(own.first_query, min(own.first_unmasked, own.queries), M):
            state = step(own, state, buffers, dq, log2_scale, head, row, True)
        for row in range(own.first_unmasked, own.queries, M):
            state = step(own, state, buffers, dq, log2_scale, head, row, False)
    _, dk, dv = state
    k.store((dk * scale).to(k.dtype))
    v.store(dv.to(v.dtype))
    fence_async_shared()
    tma.async_store(dk_out, [own.batch, own.head, own.first, 0], k)
    tma.async_store(dv_out, [own.batch, own.head, own.first, 0], v)
    tma.store_wait(0)


@gluon.jit
def backward_kernel(q, k, v, do, statistics, dq, dk, dv, scale, CAUSAL: gl.constexpr):
    queries, keys, blocks = q.shape[2], k.shape[2], gl.cdiv(k.shape[2], KEYS)
    head, first = gl.program_id(0) // blocks, gl.program_id(0) % blocks * KEYS
    first_query = first if CAUSAL else 0
    first_unmasked = gl.where(first + KEYS > keys, queries, first + KEYS if CAUSAL else 0)
    group = q.shape[1] // k.shape[1]
    own = Keys(head // k.shape[1], head % k.shape[1], first, group, first_query, first_unmasked, queries, keys, CAUSAL)
    kv_ring, ring = Channel.allocate(1, [k, v], 8), Channel.allocate(2, [q, do, statistics], 8)
    gl.warp_specialize(
        [(compute, (own, kv_ring, ring, dq, dk, dv, scale)), (load, (own, kv_ring, ring, q, k, v, do, statistics))],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )


@gluon.jit
def rows_of_program(queries, ROWS: gl.constexpr, D: gl.constexpr, layout: gl.constexpr):
    """A head, some of its rows, and their elements' places in a contiguous array."""
    blocks = gl.cdiv(queries, ROWS)
    head = (gl.program_id(0) // blocks).to(gl.int64)
    rows = gl.program_id(0) % blocks * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    columns = gl.arange(0, D, gl.SliceLayout(0, layout))
    return head, rows, columns, (head * queries + rows)[:, None] * D + columns[None, :]


@gluon.jit
def prepare_kernel(o, do, do_strides, lse, statistics, dq, heads, queries, padded, ROWS: gl.constexpr, D: gl.constexpr):
    """Puts each row's log-sum and its `o . do` where one TMA load finds both, and clears dQ."""
    head, rows, columns, at = rows_of_program(queries, ROWS, D, gl.blocked_layout_for([ROWS, D], o.dtype.element_ty))
    inside = rows < queries
    do += head // heads * do_strides[0] + head % heads * do_strides[1] + rows[:, None].to(gl.int64) * do_strides[2]
    products = gl.load(o + at, inside[:, None]).to(gl.float32) * gl.load(do + columns[None, :], inside[:, None])
    gl.store(statistics + head * 2 * padded + rows, gl.load(lse + head * queries + rows, inside), inside)
    gl.store(statistics + (head * 2 + 1) * padded + rows, gl.sum(products, 1), inside)
    _, rows, _, at = rows_of_program(queries, ROWS, D, gl.blocked_layout_for([ROWS, D], gl.float32))
    gl.store(dq + at, 0.0, (rows < queries)[:, None])


@gluon.jit
def finish_kernel(sums, dq, scale, queries, ROWS: gl.constexpr, D: gl.constexpr):
    _, rows, _, at = rows_of_program(queries, ROWS, D, gl.blocked_layout_for([ROWS, D], gl.float32))
    result = shuffle_columns((gl.load(sums + at, (rows < queries)[:, None]) * scale).to(dq.dtype.element_ty))
    layout = gl.blocked_layout_for([ROWS, D], result.dtype)
    _, rows, _, at = rows_of_program(queries, ROWS, D, layout)
    gl.store(dq + at, gl.convert_layout(result, layout), (rows < queries)[:, None])


def backward(q, k, v, o, lse, do, causal, scale):
    """The gradients of q, k and v. `o` and `lse` are what the forward pass wrote."""
    batches, heads, queries, size = q.shape
    rows, padded = 8192 // size, gluon.cdiv(queries, 4) * 4
    dq, dk, dv = map(gluon.empty_like, (q, k, v))
    sums = gluon.empty_like(q, dtype="float32")
    statistics = gluon.empty_like(q, (batches, heads, 2, padded), "float32")
    by_rows = (batches * heads * gluon.cdiv(queries, 32),)
    strides = gluon.array_info(do).strides[:3]
    prepare_kernel[by_rows](o, do, strides, lse, statistics, sums, heads, queries, padded, 32, size)
    by_statistics = describe(statistics, 2, rows)
    by_statistics.shape[3] = queries  # so that TMA reads zeros instead of the padding
    backward_kernel[(batches * k.shape[1] * gluon.cdiv(k.shape[2], 128),)](
        *(describe(q, rows, size), describe(k, 128, size), describe(v, 128, size), describe(do, rows, size)),
        *(by_statistics, describe(sums, rows, size), describe(dk, 128, size), describe(dv, 128, size)),
        *(scale, causal),
        num_warps=8,
    )
    finish_kernel[by_rows](sums, dq, scale, queries, 32, size)
    return dq, dk, dv
