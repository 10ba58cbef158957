"""Ordinary Triton kernels, whose optimized TTGIR is input for our compiler. Only the oracle's process imports this."""

import triton
import triton.language as tl


@triton.jit
def softmax(x, y, rows, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    if row >= rows:
        return
    column = tl.arange(0, BLOCK)
    inside = column < columns
    scores = tl.load(x + row * columns + column, inside, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    tl.store(y + row * columns + column, weights / tl.sum(weights, 0), inside)


@triton.jit
def looping_softmax(x, y, rows, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=3):
        scores = tl.load(x + row * columns + column, column < columns, float("-inf"))
        tl.store(y + row * columns + column, tl.softmax(scores, 0), column < columns)


@triton.jit
def matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    depth = tl.arange(0, BK)
    left, right = a + rows * k + depth[None, :], b + depth[:, None] * n + columns
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, k, BK):
        lhs = tl.load(left, (rows < m) & (start + depth[None, :] < k), 0)
        rhs = tl.load(right, (start + depth[:, None] < k) & (columns < n), 0)
        total = tl.dot(lhs, rhs, total)
        left += BK
        right += BK * n
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def descriptor_matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [BM, BK])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [BK, BN])
    out = tl.make_tensor_descriptor(c, [m, n], [n, 1], [BM, BN])
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, k, BK):
        total = tl.dot(left.load([row, start]), right.load([start, column]), total)
    out.store([row, column], total)


@triton.jit
def attention(q, k, v, out, length, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr):
    head = tl.program_id(1) * length * D
    queries = tl.program_id(0) * BM + tl.arange(0, BM)
    feature = tl.arange(0, D)[None, :]
    query = tl.load(q + head + queries[:, None] * D + feature)
    peak = tl.full([BM], float("-inf"), tl.float32)
    mass = tl.zeros([BM], tl.float32)
    total = tl.zeros([BM, D], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BM if CAUSAL else length, BN):
        keys = tl.multiple_of(start, BN) + tl.arange(0, BN)
        where = head + keys[:, None] * D + feature
        scores = tl.dot(query, tl.load(k + where).T) * scale
        if CAUSAL:
            scores = tl.where(keys[None, :] <= queries[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(weights.to(v.dtype.element_ty), tl.load(v + where), total * fade[:, None])
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
    tl.store(out + head + queries[:, None] * D + feature, total / mass[:, None])


@triton.jit
def normalize(x, y, rows, columns, BLOCK: tl.constexpr):
    """Running sums of each row's standard scores."""
    column = tl.arange(0, BLOCK)
    inside, at = column < columns, tl.program_id(0) * columns + column
    values = tl.load(x + at, inside, 0)
    centred = tl.where(inside, values - tl.sum(values) / columns, 0)
    tl.store(y + at, tl.cumsum(centred * tl.rsqrt(tl.sum(centred * centred) / columns)), inside)
