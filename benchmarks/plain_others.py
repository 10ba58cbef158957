"""Kernels in other styles than those of `plain_kernels.py`. `plain_other_cases.py` has their launches."""

import triton
import triton.language as tl


@triton.jit
def pointwise(x_ptr, bias_ptr, res_ptr, out_ptr, numel, WIDTH: tl.constexpr, XBLOCK: tl.constexpr):
    index = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    mask = index < numel
    x = tl.load(x_ptr + index, mask).to(tl.float32)
    x += tl.load(bias_ptr + index % WIDTH, mask, eviction_policy="evict_last").to(tl.float32)
    y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    tl.store(out_ptr + index, y + tl.load(res_ptr + index, mask).to(tl.float32), mask)


@triton.jit
def row_softmax(out_ptr, x_ptr, x_stride, out_stride, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + cols, mask=cols < n, other=-float("inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x, axis=0))
    tl.store(out_ptr + row * out_stride + cols, e / tl.sum(e, axis=0), mask=cols < n)


@triton.jit
def rows_norm(x_ptr, res_ptr, w_ptr, out_ptr, rstd_ptr, m, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (rows < m) & (cols < n)
    x = tl.load(x_ptr + rows * n + cols, mask, 0.0).to(tl.float32) + tl.load(res_ptr + rows * n + cols, mask, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / n + 1e-6)
    tl.store(rstd_ptr + rows, rstd, rows < m)
    tl.store(out_ptr + rows * n + cols, x * rstd * tl.load(w_ptr + cols, cols < n).to(tl.float32), mask)


@triton.jit
def three_pass_norm(x_ptr, y_ptr, w_ptr, b_ptr, mean_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x_ptr += row * n
    y_ptr += row * n
    sums = tl.zeros([BLOCK], dtype=tl.float32)
    for off in range(0, n, BLOCK):
        cols = off + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + cols, mask=cols < n, other=0.0).to(tl.float32)
    mean = tl.sum(sums, axis=0) / n
    squares = tl.zeros([BLOCK], dtype=tl.float32)
    for off in range(0, n, BLOCK):
        cols = off + tl.arange(0, BLOCK)
        x = tl.where(cols < n, tl.load(x_ptr + cols, mask=cols < n, other=0.0).to(tl.float32) - mean, 0.0)
        squares += x * x
    rstd = 1 / tl.sqrt(tl.sum(squares, axis=0) / n + 1e-5)
    tl.store(mean_ptr + row, mean)
    for off in range(0, n, BLOCK):
        cols = off + tl.arange(0, BLOCK)
        w, b = tl.load(w_ptr + cols, mask=cols < n), tl.load(b_ptr + cols, mask=cols < n)
        x = tl.load(x_ptr + cols, mask=cols < n, other=0.0).to(tl.float32)
        tl.store(y_ptr + cols, (x - mean) * rstd * w + b, mask=cols < n)


@triton.jit
def norm_gradient(x_ptr, dy_ptr, w_ptr, stat_ptr, dx_ptr, dw_ptr, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    mask = cols < n
    x = tl.load(x_ptr + row * n + cols, mask=mask, other=0).to(tl.float32)
    dy = tl.load(dy_ptr + row * n + cols, mask=mask, other=0).to(tl.float32)
    mean, rstd = tl.load(stat_ptr + 2 * row), tl.load(stat_ptr + 2 * row + 1)
    unit = tl.where(mask, (x - mean) * rstd, 0.0)
    scaled = tl.where(mask, tl.load(w_ptr + cols, mask=mask).to(tl.float32) * dy, 0.0)
    dx = (scaled - (unit * tl.sum(unit * scaled) / n + tl.sum(scaled) / n)) * rstd
    tl.store(dx_ptr + row * n + cols, dx, mask=mask)
    tl.atomic_add(dw_ptr + row % 64 * n + cols, dy * unit, mask=mask, sem="relaxed")


@triton.jit
def merge_moments(mean_a, m2_a, count_a, mean_b, m2_b, count_b):
    count, delta = count_a + count_b, mean_b - mean_a
    share = tl.where(count == 0, 0.0, count_b / count)
    return mean_a + delta * share, m2_a + m2_b + delta * delta * count_a * share, count


@triton.jit
def variance(x_ptr, out_ptr, m, n, XBLOCK: tl.constexpr, RBLOCK: tl.constexpr):
    rows, base = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None], tl.arange(0, RBLOCK)[None, :]
    mean = tl.zeros([XBLOCK, RBLOCK], tl.float32)
    m2, count = tl.zeros_like(mean), tl.zeros_like(mean)
    for start in range(0, n, RBLOCK):
        mask = (rows < m) & (start + base < n)
        x = tl.load(x_ptr + rows * n + start + base, mask, other=0.0, eviction_policy="evict_first").to(tl.float32)
        delta = x - mean
        moved = mean + delta / (count + 1)
        m2, mean = tl.where(mask, m2 + delta * (x - moved), m2), tl.where(mask, moved, mean)
        count = tl.where(mask, count + 1, count)
    mean, m2, count = tl.reduce((mean, m2, count), 1, merge_moments)
    tl.store(out_ptr + rows, (m2 / count)[:, None], rows < m)


@triton.jit
def greedy(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    best, place = -float("inf"), 0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + tl.program_id(0) * n + cols, cols < n, -float("inf")).to(tl.float32)
        peak, at = tl.max(x, 0, return_indices=True)
        place, best = tl.where(peak > best, start + at, place), tl.maximum(best, peak)
    tl.store(out_ptr + tl.program_id(0), place)


@triton.jit
def matvec(w_ptr, x_ptr, y_ptr, k, BN: tl.constexpr, BK: tl.constexpr):
    rows, acc = tl.program_id(0) * BN + tl.arange(0, BN), tl.zeros([BN], tl.float32)
    for start in range(0, k, BK):
        steps = start + tl.arange(0, BK)
        w = tl.load(w_ptr + rows[:, None] * k + steps[None, :]).to(tl.float32)
        acc += tl.sum(w * tl.load(x_ptr + steps).to(tl.float32)[None, :], axis=1)
    tl.store(y_ptr + rows, acc)


@triton.jit
def token_quantize(x_ptr, q_ptr, scale_ptr, group, BLOCK: tl.constexpr):
    start, cols = tl.program_id(0).to(tl.int64) * group, tl.arange(0, BLOCK)
    x = tl.load(x_ptr + start + cols, mask=cols < group, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-10) / 448.0
    tl.store(q_ptr + start + cols, tl.clamp(x / scale, -448.0, 448.0).to(q_ptr.dtype.element_ty), mask=cols < group)
    tl.store(scale_ptr + tl.program_id(0), scale)


@triton.jit
def unpack_nibbles(q_ptr, scale_ptr, out_ptr, n, ROWS: tl.constexpr, BYTES: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * BYTES + tl.arange(0, BYTES)
    q = tl.load(q_ptr + rows[:, None] * (n // 2) + cols[None, :])
    codes = tl.interleave(q & 15, q >> 4).to(tl.float32) - 8
    wide = tl.program_id(1) * 2 * BYTES + tl.arange(0, 2 * BYTES)
    scale = tl.load(scale_ptr + rows[:, None] * (n // 64) + wide[None, :] // 64)
    tl.store(out_ptr + rows[:, None] * n + wide[None, :], codes * scale)


@triton.jit
def paired_rotary(x_ptr, cos_ptr, sin_ptr, out_ptr, heads, D: tl.constexpr, ROWS: tl.constexpr):
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, D)
    offs = (rows[:, None] * heads + tl.program_id(1)) * D + dims[None, :]
    angles = rows[:, None] * (D // 2) + tl.arange(0, D // 2)[None, :]
    cos, sin = tl.load(cos_ptr + angles), tl.load(sin_ptr + angles)
    even, odd = tl.split(tl.reshape(tl.load(x_ptr + offs).to(tl.float32), [ROWS, D // 2, 2]))
    tl.store(out_ptr + offs, tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), [ROWS, D]))


@triton.jit
def running_sums(x_ptr, out_ptr, length, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr):
    start, carry = tl.program_id(1) * length * D, tl.zeros([BD], tl.float32)
    for t in range(0, length, BT):
        src = tl.make_block_ptr(x_ptr + start, (length, D), (D, 1), (t, tl.program_id(0) * BD), (BT, BD), (1, 0))
        dst = tl.make_block_ptr(out_ptr + start, (length, D), (D, 1), (t, tl.program_id(0) * BD), (BT, BD), (1, 0))
        x = tl.load(src, boundary_check=(0, 1)).to(tl.float32)
        tl.store(dst, (tl.cumsum(x, axis=0) + carry[None, :]).to(dst.dtype.element_ty), boundary_check=(0, 1))
        carry += tl.sum(x, axis=0)


@triton.jit
def chain(gate_a, x_a, gate_b, x_b):
    return gate_a * gate_b, x_a * gate_b + x_b


@triton.jit
def recurrence(gate_ptr, x_ptr, out_ptr, LENGTH: tl.constexpr):
    offs = tl.program_id(0) * LENGTH + tl.arange(0, LENGTH)
    gate = tl.sigmoid(tl.load(gate_ptr + offs).to(tl.float32))
    _, out = tl.associative_scan((gate, tl.load(x_ptr + offs).to(tl.float32)), 0, chain)
    tl.store(out_ptr + offs, out)


@triton.jit
def recurrent_attention(q_ptr, k_ptr, v_ptr, o_ptr, length, D: tl.constexpr, BV: tl.constexpr):
    start = tl.program_id(1) * length * D
    keys, values = start + tl.arange(0, D), start + tl.program_id(0) * BV + tl.arange(0, BV)
    q_ptrs, k_ptrs, v_ptrs, o_ptrs = q_ptr + keys, k_ptr + keys, v_ptr + values, o_ptr + values
    state = tl.zeros([BV, D], tl.float32)
    for _ in range(length):
        k, v, q = tl.load(k_ptrs).to(tl.float32), tl.load(v_ptrs).to(tl.float32), tl.load(q_ptrs).to(tl.float32)
        state = state * 0.9 + k[None, :] * v[:, None]
        tl.store(o_ptrs, tl.sum(state * q[None, :], axis=1).to(o_ptrs.dtype.element_ty))
        q_ptrs += D
        k_ptrs += D
        v_ptrs += D
        o_ptrs += D


@triton.jit
def short_convolution(x_ptr, w_ptr, out_ptr, length, d, WIDTH: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr):
    times, dims = tl.program_id(1) * BT + tl.arange(0, BT), tl.program_id(0) * BD + tl.arange(0, BD)
    acc = tl.zeros([BT, BD], tl.float32)
    for tap in tl.static_range(WIDTH):
        x = tl.load(x_ptr + (times - tap)[:, None] * d + dims[None, :], (times % length >= tap)[:, None], 0.0)
        acc += x.to(tl.float32) * tl.load(w_ptr + dims * WIDTH + tap).to(tl.float32)[None, :]
    tl.store(out_ptr + times[:, None] * d + dims[None, :], acc * tl.sigmoid(acc))


@triton.jit
def adam(p_ptr, g_ptr, m_ptr, v_ptr, out_ptr, rate, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < n
    g = tl.load(g_ptr + offs, mask=mask).to(tl.float32)
    m = 0.9 * tl.load(m_ptr + offs, mask=mask) + 0.1 * g
    v = 0.99 * tl.abs(tl.load(v_ptr + offs, mask=mask)) + 0.01 * g * g
    tl.store(out_ptr + offs, tl.load(p_ptr + offs, mask=mask) - rate * m / (tl.sqrt(v) + 1e-3), mask=mask)


@triton.jit
def route(score_ptr, weight_ptr, id_ptr, EXPERTS: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr):
    rows, experts = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, EXPERTS)
    x = tl.load(score_ptr + rows[:, None] * EXPERTS + experts[None, :])
    e = tl.exp(x - tl.max(x, 1)[:, None])
    total = tl.sum(e, 1)
    for k in tl.static_range(K):
        best = tl.argmax(x, 1)
        tl.store(id_ptr + rows * K + k, best)
        tl.store(weight_ptr + rows * K + k, tl.sum(tl.where(experts[None, :] == best[:, None], e, 0.0), 1) / total)
        x = tl.where(experts[None, :] == best[:, None], -float("inf"), x)


@triton.jit
def sort_rows(x_ptr, out_ptr, ROWS: tl.constexpr, N: tl.constexpr):
    offs = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out_ptr + offs, tl.sort(tl.load(x_ptr + offs), descending=True))


@triton.jit
def linear(
    a_ptr, b_ptr, bias_ptr, c_ptr, M, N, K, stride_ab, stride_am, stride_ak, stride_bb, stride_bk, stride_bn,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr = None,
):  # fmt: skip
    batch, tile = tl.program_id(1), tl.program_id(0)
    tile_m, tile_n = tl.swizzle2d(tile // tl.cdiv(N, BN), tile % tl.cdiv(N, BN), tl.cdiv(M, BM), tl.cdiv(N, BN), 8)
    rm, rn = tile_m * BM + tl.arange(0, BM), tile_n * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), dtype=tl.int32 if a_ptr.dtype.element_ty == tl.int8 else tl.float32)
    for k in range(0, K, BK):
        rk = k + tl.arange(0, BK)
        a_at = rm[:, None] * stride_am + rk[None, :] * stride_ak
        b_at = rk[:, None] * stride_bk + rn[None, :] * stride_bn
        a = tl.load(a_ptr + batch * stride_ab + a_at, mask=(rm[:, None] < M) & (rk[None, :] < K), other=0)
        b = tl.load(b_ptr + batch * stride_bb + b_at, mask=(rk[:, None] < K) & (rn[None, :] < N), other=0)
        acc += tl.dot(a, b.to(a.dtype), input_precision=PRECISION)
    y = acc.to(tl.float32) + tl.load(bias_ptr + rn, mask=rn < N, other=0.0)[None, :]
    c_ptrs = c_ptr + batch * M * N + rm[:, None] * N + rn[None, :]
    tl.store(c_ptrs, tl.where(y > 0, y, 0.01 * y), mask=(rm[:, None] < M) & (rn[None, :] < N))


@triton.jit
def block_matmul(a_ptr, b_ptr, c_ptr, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    top, left = tl.program_id(0) * BM, tl.program_id(1) * BN
    a = tl.make_block_ptr(a_ptr, (M, K), (K, 1), (top, 0), (BM, BK), (1, 0))
    b = tl.make_block_ptr(b_ptr, (K, N), (N, 1), (0, left), (BK, BN), (1, 0))
    acc = tl.zeros((BM, BN), dtype=tl.float32)
    for _ in range(0, K, BK):
        acc += tl.dot(tl.load(a, boundary_check=(0, 1)), tl.load(b, boundary_check=(0, 1)))
        a, b = tl.advance(a, (0, BK)), tl.advance(b, (BK, 0))
    c = tl.make_block_ptr(c_ptr, (M, N), (N, 1), (top, left), (BM, BN), (1, 0))
    tl.store(c, acc.to(tl.float16), boundary_check=(0, 1))


@triton.jit
def persistent_matmul(
    a_ptr, b_ptr, c_ptr, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FLATTEN: tl.constexpr
):
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=FLATTEN):
        tile_m, tile_n = tl.swizzle2d(tile // across, tile % across, down, across, 8)
        rm, rn = tile_m * BM + tl.arange(0, BM), tile_n * BN + tl.arange(0, BN)
        rows = tl.max_contiguous(tl.multiple_of(tl.where(rm < M, rm, 0), BM), BM)
        cols = tl.max_contiguous(tl.multiple_of(tl.where(rn < N, rn, 0), BN), BN)
        acc = tl.zeros((BM, BN), dtype=tl.float32)
        for i in range(tl.cdiv(K, BK)):
            rk = i * BK + tl.arange(0, BK)
            a = tl.load(a_ptr + rows[:, None] * K + rk[None, :], mask=rk[None, :] < K, other=0.0)
            b = tl.load(b_ptr + rk[:, None] + cols[None, :] * K, mask=rk[:, None] < K, other=0.0)
            acc = tl.dot(a, b, acc)
        tl.store(c_ptr + rm[:, None] * N + rn[None, :], acc.to(tl.float16), (rm[:, None] < M) & (rn[None, :] < N))


@triton.jit
def grouped_matmul(a_ptr, b_ptr, c_ptr, size_ptr, groups, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    tile, seen, top = tl.program_id(0), 0, 0
    for group in range(groups):
        rows = tl.load(size_ptr + group)
        tiles = tl.cdiv(rows, BM) * (N // BN)
        while tile < seen + tiles:
            rm = (tile - seen) // (N // BN) * BM + tl.arange(0, BM)
            rn, rk = (tile - seen) % (N // BN) * BN + tl.arange(0, BN), tl.arange(0, BK)
            a_ptrs = a_ptr + (top + rm)[:, None] * K + rk[None, :]
            b_ptrs = b_ptr + group * K * N + rk[:, None] * N + rn[None, :]
            acc = tl.zeros((BM, BN), dtype=tl.float32)
            for _ in range(tl.cdiv(K, BK)):
                acc += tl.dot(tl.load(a_ptrs, mask=rm[:, None] < rows, other=0.0), tl.load(b_ptrs))
                a_ptrs += BK
                b_ptrs += BK * N
            tl.store(c_ptr + (top + rm)[:, None] * N + rn[None, :], acc.to(tl.float16), mask=rm[:, None] < rows)
            tile += tl.num_programs(0)
        seen += tiles
        top += rows


@triton.jit
def gated_matmul(x_ptr, u_ptr, g_ptr, out_ptr, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rm, rn, rk = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, BK)
    up, gate = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        x, at = tl.load(x_ptr + rm[:, None] * K + k + rk[None, :]), rn[:, None] * K + k + rk[None, :]
        up = tl.dot(x, tl.trans(tl.load(u_ptr + at)), up)
        gate = tl.dot(x, tl.trans(tl.load(g_ptr + at)), gate)
    tl.store(out_ptr + rm[:, None] * N + rn[None, :], (up * gate * tl.sigmoid(gate)).to(tl.bfloat16))


@triton.jit
def convolution(
    x_ptr, w_ptr, out_ptr, H, W, C, F, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    pixels, filters = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    image, y, x = pixels // (H * W), pixels // W % H, pixels % W
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(R * R * (C // BK)):
        tap, channels = step // (C // BK), step % (C // BK) * BK + tl.arange(0, BK)
        yy, xx = y + tap // R - R // 2, x + tap % R - R // 2
        inside = (yy >= 0) & (yy < H) & (xx >= 0) & (xx < W)
        a = tl.load(x_ptr + ((image * H + yy) * W + xx)[:, None] * C + channels[None, :], inside[:, None], 0.0)
        acc += tl.dot(a, tl.load(w_ptr + (tap * C + channels)[:, None] * F + filters[None, :]))
    tl.store(out_ptr + pixels[:, None] * F + filters[None, :], acc)


@triton.jit
def flash_steps(acc, total, m, q, keys, values, lo, hi, scale, rows, N: tl.constexpr, DIAGONAL: tl.constexpr):
    keys, values = tl.advance(keys, (0, lo)), tl.advance(values, (lo, 0))
    for start in range(lo, hi, N):
        qk = tl.dot(q, tl.load(keys))
        if DIAGONAL:
            qk = qk * scale + tl.where(rows[:, None] >= start + tl.arange(0, N)[None, :], 0, -1.0e6)
            m_new = tl.maximum(m, tl.max(qk, 1))
            qk -= m_new[:, None]
        else:
            m_new = tl.maximum(m, tl.max(qk, 1) * scale)
            qk = qk * scale - m_new[:, None]
        p, alpha = tl.exp2(qk), tl.exp2(m - m_new)
        total = total * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(q.dtype), tl.load(values), acc * alpha[:, None])
        m = m_new
        keys, values = tl.advance(keys, (0, N)), tl.advance(values, (N, 0))
    return acc, total, m


@triton.jit
def flash(Q, K, V, Out, Lse, n, scale, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr, CAUSAL: tl.constexpr):
    top, head = tl.program_id(0) * M, tl.program_id(1).to(tl.int64) * n * D
    q = tl.load(tl.make_block_ptr(Q + head, (n, D), (D, 1), (top, 0), (M, D), (1, 0)))
    keys = tl.make_block_ptr(K + head, (D, n), (1, D), (0, 0), (D, N), (0, 1))
    values = tl.make_block_ptr(V + head, (n, D), (D, 1), (0, 0), (N, D), (1, 0))
    rows, acc = top + tl.arange(0, M), tl.zeros([M, D], tl.float32)
    m, total = tl.zeros([M], tl.float32) - float("inf"), tl.zeros([M], tl.float32) + 1.0
    acc, total, m = flash_steps(acc, total, m, q, keys, values, 0, top if CAUSAL else n, scale, rows, N, False)
    if CAUSAL:
        acc, total, m = flash_steps(acc, total, m, q, keys, values, top, top + M, scale, rows, N, True)
    tl.store(Lse + tl.program_id(1) * n + rows, m + tl.log2(total))
    out = tl.make_block_ptr(Out + head, (n, D), (D, 1), (top, 0), (M, D), (1, 0))
    tl.store(out, (acc / total[:, None]).to(Out.type.element_ty))


@triton.jit
def prefill(Q, K, V, Out, Lengths, longest, heads, scale, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    batch, head, top = tl.program_id(2), tl.program_id(1), tl.program_id(0) * M
    length, first = tl.load(Lengths + batch), batch * longest
    if top >= length:
        return
    rows, dims = top + tl.arange(0, M), tl.arange(0, D)
    own = ((first + rows[:, None]) * heads + head) * D + dims[None, :]
    q = tl.load(Q + own, mask=rows[:, None] < length, other=0.0)
    m, total, acc = tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32), tl.zeros([M, D], tl.float32)
    for start in range(0, tl.minimum(top + M, length), N):
        cols = start + tl.arange(0, N)
        at = ((first + cols[:, None]) * heads + head // 4) * D + dims[None, :]
        qk = tl.dot(q, tl.trans(tl.load(K + at, mask=cols[:, None] < length, other=0.0))) * scale
        qk = tl.where((rows[:, None] >= cols[None, :]) & (cols[None, :] < length), qk, -float("inf"))
        m_new = tl.maximum(m, tl.max(qk, 1))
        p, alpha = tl.exp(qk - m_new[:, None]), tl.exp(m - m_new)
        total = total * alpha + tl.sum(p, 1)
        v = tl.load(V + at, mask=cols[:, None] < length, other=0.0)
        acc = acc * alpha[:, None] + tl.dot(p.to(v.dtype), v)
        m = m_new
    tl.store(Out + own, acc / total[:, None], mask=rows[:, None] < length)


@triton.jit
def biased_attention(Q, K, V, Bias, Out, n, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    head, rows, dims = tl.program_id(1) * n * D, tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, D)
    q = (tl.load(Q + head + rows[:, None] * D + dims[None, :]) * 0.125).to(Q.dtype.element_ty)
    m, total, acc = tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32), tl.zeros([M, D], tl.float32)
    for start in range(0, n, N):
        cols = start + tl.arange(0, N)
        qk = tl.dot(q, tl.load(K + head + cols[None, :] * D + dims[:, None]))
        qk += tl.load(Bias + rows[:, None] * n + cols[None, :]).to(tl.float32)
        m_new = tl.maximum(m, tl.max(qk, 1))
        p, alpha = tl.exp(qk - m_new[:, None]), tl.exp(m - m_new)
        total, m = total * alpha + tl.sum(p, 1), m_new
        acc *= alpha[:, None]
        acc += tl.dot(p.to(q.dtype), tl.load(V + head + cols[:, None] * D + dims[None, :]))
    tl.store(Out + head + rows[:, None] * D + dims[None, :], acc / total[:, None])


@triton.jit
def query_gradient(Q, K, V, DO, Lse, Delta, DQ, n, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    head, dims = tl.program_id(1) * n, tl.arange(0, D)
    rows = tl.program_id(0) * M + tl.arange(0, M)
    own = (head + rows)[:, None] * D + dims[None, :]
    q, do, dq = tl.load(Q + own), tl.load(DO + own), tl.zeros([M, D], tl.float32)
    lse, delta = tl.load(Lse + head + rows)[:, None], tl.load(Delta + head + rows)
    at = (head + tl.arange(0, N))[None, :] * D + dims[:, None]
    k_ptrs, v_ptrs = K + at, V + at
    for _ in range(n // N):
        kt, vt = tl.load(k_ptrs), tl.load(v_ptrs)
        p = tl.exp2(tl.dot(q, kt) * 0.05 - lse)
        ds = p * (tl.dot(do, vt).to(tl.float32) - delta[:, None])
        dq += tl.dot((ds * 0.01).to(tl.float16), tl.trans(kt))
        k_ptrs += N * D
        v_ptrs += N * D
    tl.store(DQ + own, dq)


@triton.jit
def vector_decode(Q, K, V, Slots, Out, n, D: tl.constexpr, N: tl.constexpr):
    head, dims = tl.program_id(0), tl.arange(0, D)
    q, acc, m, total = tl.load(Q + head * D + dims), tl.zeros([D], tl.float32), -float("inf"), 0.0
    for start in range(0, n, N):
        cols = start + tl.arange(0, N)
        at = tl.load(Slots + head * n + cols, mask=cols < n, other=0)[:, None] * D + dims[None, :]
        qk = tl.sum(q[None, :] * tl.load(K + at, mask=cols[:, None] < n, other=0.0).to(tl.float32), 1) * 0.1
        qk = tl.where(cols < n, qk, -float("inf"))
        m_new = tl.maximum(tl.max(qk, 0), m)
        p, alpha = tl.exp(qk - m_new), tl.exp(m - m_new)
        acc = acc * alpha + tl.sum(p[:, None] * tl.load(V + at, mask=cols[:, None] < n, other=0.0), 0)
        total, m = total * alpha + tl.sum(p, 0), m_new
    tl.store(Out + head * D + dims, acc / total)


@triton.jit
def chunk_states(k, v, g, h, T, D: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    i_k, i_v, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    state = tl.zeros([BK, BV], dtype=tl.float32)
    for i in range(tl.cdiv(T, BT)):
        p_k = tl.make_block_ptr(k + head * T * D, (D, T), (1, D), (i_k * BK, i * BT), (BK, BT), (0, 1))
        p_v = tl.make_block_ptr(v + head * T * D, (T, D), (D, 1), (i * BT, i_v * BV), (BT, BV), (1, 0))
        at = h + (head * tl.cdiv(T, BT) + i) * D * D
        p_h = tl.make_block_ptr(at, (D, D), (D, 1), (i_k * BK, i_v * BV), (BK, BV), (1, 0))
        tl.store(p_h, state.to(p_h.dtype.element_ty), boundary_check=(0, 1))
        keys, values = tl.load(p_k, boundary_check=(0, 1)), tl.load(p_v, boundary_check=(0, 1))
        last = -tl.abs(tl.load(g + head * T + i * BT + BT - 1))
        decay = tl.exp(last - tl.abs(tl.load(g + head * T + i * BT + tl.arange(0, BT))))
        state *= tl.exp(last)
        state += tl.dot(keys, (values * decay[:, None]).to(values.dtype))


@triton.jit
def chunk_outputs(q, k, v, h, g, o, T, D: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    i_v, i_t, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    out, scores = tl.zeros([BT, BV], dtype=tl.float32), tl.zeros([BT, BT], dtype=tl.float32)
    for i_k in range(tl.cdiv(D, BK)):
        p_q = tl.make_block_ptr(q + head * T * D, (T, D), (D, 1), (i_t * BT, i_k * BK), (BT, BK), (1, 0))
        p_k = tl.make_block_ptr(k + head * T * D, (D, T), (1, D), (i_k * BK, i_t * BT), (BK, BT), (0, 1))
        at = h + (head * tl.cdiv(T, BT) + i_t) * D * D
        p_h = tl.make_block_ptr(at, (D, D), (D, 1), (i_k * BK, i_v * BV), (BK, BV), (1, 0))
        queries = tl.load(p_q, boundary_check=(0, 1))
        out += tl.dot(queries, tl.load(p_h, boundary_check=(0, 1)))
        scores += tl.dot(queries, tl.load(p_k, boundary_check=(0, 1)))
    decay = tl.load(tl.make_block_ptr(g + head * T, (T,), (1,), (i_t * BT,), (BT,), (0,)), boundary_check=(0,)) * 0.1
    steps = tl.arange(0, BT)
    scores = tl.where(steps[:, None] >= steps[None, :], scores * tl.exp(decay[:, None] - decay[None, :]), 0)
    p_v = tl.make_block_ptr(v + head * T * D, (T, D), (D, 1), (i_t * BT, i_v * BV), (BT, BV), (1, 0))
    p_o = tl.make_block_ptr(o + head * T * D, (T, D), (D, 1), (i_t * BT, i_v * BV), (BT, BV), (1, 0))
    values = tl.load(p_v, boundary_check=(0, 1))
    out = out * tl.exp(decay)[:, None] * 0.1 + tl.dot(scores.to(values.dtype), values) * 0.1
    tl.store(p_o, out.to(p_o.dtype.element_ty), boundary_check=(0, 1))


@triton.jit
def delta_states(k, w, u, fresh, h, T, D: tl.constexpr, BT: tl.constexpr, BV: tl.constexpr):
    head, values = tl.program_id(1) * T * D, tl.program_id(0) * BV + tl.arange(0, BV)
    dims, state = tl.arange(0, D), tl.zeros([D, BV], tl.float32)
    for start in range(0, T, BT):
        rows = head + (start + tl.arange(0, BT)) * D
        known = tl.dot(tl.load(w + rows[:, None] + dims[None, :]), state.to(tl.bfloat16))
        new = (tl.load(u + rows[:, None] + values[None, :]) - known * 0.001).to(tl.bfloat16)
        tl.store(fresh + rows[:, None] + values[None, :], new)
        state += tl.dot(tl.load(k + rows[None, :] + dims[:, None]), new)
    tl.store(h + (tl.program_id(1) * D + dims[:, None]) * D + values[None, :], state)


@triton.jit
def triangular_inverse(a_ptr, out_ptr, N: tl.constexpr):
    at, start = tl.arange(0, N), tl.program_id(0) * N * N
    a = -tl.where(at[:, None] > at[None, :], tl.load(a_ptr + start + at[:, None] * N + at[None, :]) * 0.1, 0)
    for i in range(1, N):
        row = -tl.where(at < i, tl.load(a_ptr + start + i * N + at) * 0.1, 0)
        row += tl.sum(row[:, None] * a, 0)
        a = tl.where((at == i)[:, None], row[None, :], a)
    tl.store(out_ptr + start + at[:, None] * N + at[None, :], a + (at[:, None] == at[None, :]))
