"""Kernels for `amd_code.py`, in the part of the language that both compilers take."""

import gluon
import gluon.language as gl
from gluon.language.amd import cdna3, cdna4, gfx1250, rdna3, rdna4


@gluon.constexpr_function
def line(per_thread, wave):
    return gl.BlockedLayout([per_thread], [wave], [4], [0])


@gluon.constexpr_function
def plane(per_thread, across, wave):
    return gl.BlockedLayout([1, per_thread], [wave // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def product_for(layout, wave):
    return cdna3.mfma if wave == 64 else (rdna3, rdna4, gfx1250)[layout.version - 1].wmma


@gluon.jit
def indices(M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr):
    return gl.arange(0, M, gl.SliceLayout(1, layout))[:, None], gl.arange(0, N, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def add(x, y, out, n, WAVE: gl.constexpr):
    i = gl.program_id(0) * 2048 + gl.arange(0, 2048, line(4, WAVE))
    gl.store(out + i, gl.load(x + i, i < n) + gl.load(y + i, i < n), i < n)


@gluon.jit
def convert(x, out, n, WAVE: gl.constexpr):
    for start in range(gl.program_id(0) * 4096, n, gl.num_programs(0) * 4096):
        i = start + gl.arange(0, 4096, line(16, WAVE))
        cdna3.buffer_store(cdna3.buffer_load(x, i, i < n).to(out.dtype.element_ty), out, i, i < n)


@gluon.jit
def softmax(x, out, rows, n, WAVE: gl.constexpr):
    i = gl.arange(0, 4096, line(4, WAVE))
    for row in range(gl.program_id(0), rows, gl.num_programs(0)):
        scores = gl.load(x + row * n + i, i < n, -float("inf"))
        weights = gl.exp(scores - gl.max(scores, 0))
        gl.store(out + row * n + i, weights / gl.sum(weights, 0), i < n)


@gluon.jit
def layer_norm(x, weight, out, n, WAVE: gl.constexpr):
    i = gl.arange(0, 4096, line(8, WAVE))
    at = gl.program_id(0) * n + i
    values = gl.load(x + at, i < n, 0).to(gl.float32)
    centred = gl.where(i < n, values - gl.sum(values, 0) / n, 0)
    scaled = centred * gl.rsqrt(gl.sum(centred * centred, 0) / n + 1e-5) * gl.load(weight + i, i < n).to(gl.float32)
    gl.store(out + at, scaled.to(out.dtype.element_ty), i < n)


@gluon.jit
def plus(a, b):
    return a + b


@gluon.jit
def running_sum(x, out, n, WAVE: gl.constexpr):
    carry = 0.0
    for start in range(0, n, 1024):
        i = start + gl.arange(0, 1024, line(4, WAVE))
        values = cdna3.buffer_load(x, i, i < n)
        cdna3.buffer_store(carry + gl.associative_scan(values, 0, plus), out, i, i < n)
        carry += gl.sum(values, 0)


@gluon.jit
def transpose(x, out, m, n, WAVE: gl.constexpr):
    top, left = gl.program_id(0) * 64, gl.program_id(1) * 64
    rows, columns = indices(64, 64, plane(8, 8, WAVE))
    tile = gl.load(x + (top + rows) * n + left + columns)
    gl.store(out + (left + rows) * m + top + columns, gl.convert_layout(tile.permute(1, 0), plane(8, 8, WAVE)))


@gluon.jit
def column_sums(x, out, rows, n, WAVE: gl.constexpr):
    layout: gl.constexpr = plane(4, 32, WAVE)
    row, column = indices(32, 128, layout)
    total = gl.zeros([32, 128], gl.float32, layout)
    for top in range(gl.program_id(0) * 32, rows, gl.num_programs(0) * 32):
        total += gl.load(x + (top + row) * n + column, top + row < rows, 0)
    gl.atomic_add(out + gl.arange(0, 128, gl.SliceLayout(0, layout)), gl.sum(total, 0), sem="relaxed")


@gluon.jit
def plain_matmul(a, b, c, n, k, MMA: gl.constexpr, K_WIDTH: gl.constexpr, WAVE: gl.constexpr):
    """Tensors of pointers and `convert_layout`, with no pipeline. B lies as [N, K]."""
    TILE: gl.constexpr = 2 * WAVE  # more would not fit the registers of four waves
    top, left = gl.program_id(0) * TILE, gl.program_id(1) * TILE
    per_thread: gl.constexpr = 128 // a.dtype.element_ty.primitive_bitwidth
    depth: gl.constexpr = 8 * per_thread
    rows, columns = indices(TILE, depth, plane(per_thread, 8, WAVE))
    a += (top + rows) * k + columns
    b += (left + rows) * k + columns
    acc = gl.zeros([TILE, TILE], c.dtype.element_ty, MMA)
    for _ in range(0, k, depth):
        x = gl.convert_layout(gl.load(a), gl.DotOperandLayout(0, MMA, K_WIDTH))
        y = gl.convert_layout(gl.load(b).permute(1, 0), gl.DotOperandLayout(1, MMA, K_WIDTH))
        acc = product_for(MMA, WAVE)(x, y, acc)
        a += depth
        b += depth
    rows, columns = indices(TILE, TILE, MMA)
    gl.store(c + (top + rows) * n + left + columns, acc)


@gluon.jit
def copy_pair(rings, slot, a, b, offsets, WAVE: gl.constexpr):
    if WAVE == 64:
        cdna4.async_copy.buffer_load_to_shared(rings[0].index(slot), a, offsets)
        cdna4.async_copy.buffer_load_to_shared(rings[1].index(slot), b, offsets)
    else:
        gfx1250.async_copy.global_to_shared(rings[0].index(slot), a + offsets)
        gfx1250.async_copy.global_to_shared(rings[1].index(slot), b + offsets)
    cdna4.async_copy.commit_group()


@gluon.jit
def ring_matmul(a, b, c, n, k, MMA: gl.constexpr, WIDTH: gl.constexpr, WAVE: gl.constexpr):
    """Three stages of direct copies to LDS. B lies as [N, K]."""
    shared: gl.constexpr = gl.SwizzledSharedLayout(8, 4, 4, [1, 0])
    a_ring = gl.allocate_shared_memory(gl.float16, [3, 128, 32], shared)
    b_ring = gl.allocate_shared_memory(gl.float16, [3, 128, 32], shared)
    top, left = gl.program_id(0) * 128, gl.program_id(1) * 128
    rows, columns = indices(128, 32, plane(WIDTH, 32 // WIDTH, WAVE))
    a, b, offsets = a + top * k, b + left * k, rows * k + columns
    for stage in gl.static_range(2):
        copy_pair((a_ring, b_ring), stage, a + stage * 32, b + stage * 32, offsets, WAVE)
    acc, steps = gl.zeros([128, 128], gl.float32, MMA), k // 32
    for step in range(steps):
        ahead = min(step + 2, steps - 1) * 32
        copy_pair((a_ring, b_ring), (step + 2) % 3, a + ahead, b + ahead, offsets, WAVE)
        cdna4.async_copy.wait_group(2)
        x = cdna4.async_copy.load_shared_relaxed(a_ring.index(step % 3), gl.DotOperandLayout(0, MMA, 8))
        y = cdna4.async_copy.load_shared_relaxed(b_ring.index(step % 3).permute([1, 0]), gl.DotOperandLayout(1, MMA, 8))
        acc = product_for(MMA, WAVE)(x, y, acc)
    cdna4.async_copy.wait_group(0)
    rows, columns = indices(128, 128, MMA)
    cdna3.buffer_store(acc, c + top * n + left, rows * n + columns)


@gluon.jit
def tdm_matmul(a, b, c, m, n, k, MMA: gl.constexpr):
    a_layout: gl.constexpr = gl.PaddedSharedLayout.with_identity_for([[64, 8]], [128, 64], [1, 0])
    b_layout: gl.constexpr = gl.PaddedSharedLayout.with_identity_for([[128, 16]], [64, 128], [1, 0])
    left = gfx1250.tdm.make_tensor_descriptor(a, (m, k), (k, 1), (128, 64), a_layout)
    right = gfx1250.tdm.make_tensor_descriptor(b, (k, n), (n, 1), (64, 128), b_layout)
    a_ring = gl.allocate_shared_memory(gl.float16, [2, 128, 64], a_layout)
    b_ring = gl.allocate_shared_memory(gl.float16, [2, 64, 128], b_layout)
    row, column = gl.program_id(0) * 128, gl.program_id(1) * 128
    gfx1250.tdm.async_load(left, [row, 0], a_ring.index(0))
    gfx1250.tdm.async_load(right, [0, column], b_ring.index(0))
    acc = gl.zeros([128, 128], gl.float32, MMA)
    for step in range(gl.cdiv(k, 64)):
        gfx1250.tdm.async_load(left, [row, step * 64 + 64], a_ring.index((step + 1) % 2))
        gfx1250.tdm.async_load(right, [step * 64 + 64, column], b_ring.index((step + 1) % 2))
        gfx1250.tdm.async_wait(2)
        x = a_ring.index(step % 2).load(gl.DotOperandLayout(0, MMA, 8))
        acc = gfx1250.wmma(x, b_ring.index(step % 2).load(gl.DotOperandLayout(1, MMA, 8)), acc)
    gfx1250.tdm.async_wait(0)
    rows, columns = indices(128, 128, MMA)
    gfx1250.buffer_store(acc, c + row * n + column, rows * n + columns, (row + rows < m) & (column + columns < n))
