"""Ordinary Triton kernels that between them use most of its language. Only the oracle's process imports this.

Each takes 2^16 floats `x`, as many halves `h` and small integers `i`, a zeroed `out` of floats, and `n = 256`.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice


@triton.jit
def tile(base, M: tl.constexpr, N: tl.constexpr, stride=256):
    return base + tl.arange(0, M)[:, None] * stride + tl.arange(0, N)[None, :]


@triton.jit
def row(base, number=0):
    return base + number * 256 + tl.arange(0, 256)


@triton.jit
def math(x, h, i, out, n):
    v = tl.load(row(x))
    a = tl.abs(v) + 1
    results = (
        tl.exp2(v) + tl.log(a) + tl.log2(a) + tl.sin(v) + tl.cos(v) + tl.erf(v) + tl.sigmoid(v),
        tl.sqrt(a) + tl.sqrt_rn(a) + tl.div_rn(v, a) + tl.fdiv(v, a) + tl.fma(v, a, v) + v % a,
        tl.floor(v) + tl.ceil(v) + tl.clamp(v, -0.5, 0.5) + tl.minimum(v, 0.25, tl.PropagateNan.ALL) - v,
        libdevice.tanh(v) + libdevice.pow(a, v) + libdevice.isinf(v),
        tl.exp(v.to(tl.float64)).to(tl.float32),
    )
    for k in tl.static_range(len(results)):
        tl.store(row(out, k), results[k])


@triton.jit
def integers(x, h, i, out, n):
    v = tl.load(row(i))
    u, wide = v.to(tl.uint32), v.to(tl.int64) << 33
    tl.store(row(out), v // 3 + v % 5 + (v >> 1) + (~v & 12 | 1) + tl.abs(v) + tl.cdiv(v, n) + tl.maximum(v, 2))
    tl.store(row(out, 1), (tl.umulhi(u, u) >> 20) + u % 7 + tl.minimum(u, 9) + (u > 4).to(tl.uint32))
    tl.store(row(out, 2), (wide // 1000003 % 1000).to(tl.int16) + v.to(tl.int8) + tl.xor_sum(v, 0))


@triton.jit
def casts(x, h, i, out, n):
    v = tl.load(row(x))
    tl.store(row(out), v.to(tl.float8e4nv).to(tl.float32) + v.to(tl.float8e5).to(tl.float16) + v.to(tl.bfloat16))
    tl.store(row(out, 1), v.to(tl.float16, fp_downcast_rounding="rtz") + (v * 9).to(tl.int32))
    tl.store(row(out, 2), (v.to(tl.int32, bitcast=True) >> 23) + tl.load(row(i.to(tl.pointer_type(tl.int8)))))
    tl.store(row(out, 3), tl.load(row((x.to(tl.int64) + 64).to(tl.pointer_type(tl.float32)))))
    tl.store(row(out, 4).to(tl.pointer_type(tl.int1)), v > 0)


@triton.jit
def random_numbers(x, h, i, out, n):
    at = tl.arange(0, 256)
    tl.store(row(out), tl.where(tl.rand(n, at) > 0.3, tl.randn(n, at), tl.randint(n, at) % 8))


@triton.jit
def _moments(count, mean, other_count, other_mean):
    total = count + other_count
    return total, mean + (other_mean - mean) * other_count / total


@triton.jit
def reductions(x, h, i, out, n):
    v = tl.load(tile(x, 32, 64))
    top, where = tl.max(v, 1, return_indices=True)
    tl.store(out + tl.arange(0, 32), top + where + tl.argmin(v, 1))
    tl.store(out + 64 + tl.arange(0, 64), tl.reduce((tl.full(v.shape, 1, tl.float32), v), 0, _moments)[1])
    tl.store(tile(out + 256, 32, 64), v - tl.sum(v, 0, keep_dims=True) + tl.min(v))
    tl.store(out + 128, tl.sum(tl.load(row(i)) > 0))


@triton.jit
def _recur(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def scans(x, h, i, out, n):
    v = tl.load(tile(x, 16, 64))
    tl.store(tile(out, 16, 64), tl.cumsum(v, 0, reverse=True) + tl.cumprod(v * 0.1 + 1, 1))
    tl.store(tile(out + 64, 16, 64), tl.associative_scan((v * 0.2, v), 1, _recur)[1])


@triton.jit
def sorting(x, h, i, out, n):
    v = tl.load(tile(x, 4, 32))
    tl.store(tile(out, 4, 32), tl.sort(v, descending=True))
    tl.store(tile(out + 32, 4, 32), tl.flip(v, 1))
    tl.store(tile(out + 64, 4, 4), tl.topk(v, 4))


@triton.jit
def shapes(x, h, i, out, n):
    v = tl.load(tile(x, 32, 64))
    tl.store(tile(out, 64, 32), tl.trans(v))
    even, odd = tl.split(tl.reshape(v, [32, 32, 2]))
    tl.store(tile(out + 32, 32, 64), tl.interleave(odd, even))
    tl.store(tile(out + 96, 16, 128), tl.permute(tl.reshape(v, [4, 8, 64]), [2, 0, 1]).reshape(16, 128))
    tl.store(out + 255, tl.sum(tl.cat(tl.load(row(x)), tl.load(row(x, 1)), can_reorder=True)))
    tl.store(out + 254, tl.sum(tl.reshape(v, [2048], can_reorder=True)))


@triton.jit
def gathers(x, h, i, out, n):
    index = tl.load(tile(i, 16, 32)) & 15
    tl.store(tile(out, 16, 32), tl.gather(tl.load(tile(x, 16, 32)), index, 0))
    tl.store(tile(out + 32, 16, 32), tl.gather(tl.load(tile(x, 16, 64)), index, 1) + tl.load(x + index * n))
    values = tl.load(row(i)) & 15
    tl.store(out + 64 + tl.arange(0, 16), tl.histogram(values, 16) + tl.histogram(values, 16, mask=values > 3))


@triton.jit
def atomics(x, h, i, out, n):
    v = tl.load(row(x, tl.program_id(0)))
    tl.atomic_add(row(out), v, sem="relaxed")
    tl.atomic_max(row(out, 1), v, mask=v > -1)
    tl.atomic_min(row(out, 2), v, scope="sys")
    tl.atomic_add(out + 1024, tl.sum(v))


@triton.jit
def lock(x, h, i, out, n):
    flag = (out + 1024).to(tl.pointer_type(tl.int32))
    while tl.atomic_cas(flag, 0, 1) == 1:
        pass
    tl.store(row(out), tl.load(row(out), cache_modifier=".cg") + tl.load(row(x, tl.program_id(0))))
    tl.debug_barrier()
    tl.atomic_xchg(flag, 0)


@triton.jit(noinline=True)
def _apart(pointer, k):
    if k > 2:
        return tl.load(pointer), k
    return tl.load(pointer + k), k + 1


@triton.jit
def control(x, h, i, out, n):
    program = tl.program_id(0)
    tl.assume(n > 0)
    if n < 0 or program > 5:
        return
    total, k = tl.zeros([256], tl.float32), 0
    while k < 4:
        scalar, other = _apart(x, k)
        total += tl.load(row(x, k), eviction_policy="evict_last") * scalar + other
        k += 1
    for j in tl.range(n // 32, program, -2, disable_licm=True):
        total = total * 0.5 if j % 3 else total + tl.load(x + j, volatile=True)
    if program == 1:
        tl.store(row(out, 1), total, cache_modifier=".wt")
        return
    tl.device_assert(n > 0, "n is positive")
    tl.store(row(out), total)


@triton.jit
def _larger(a, b):
    if a > b:
        return a
    return b * 2


@triton.jit
def assembly(x, h, i, out, n):
    v = tl.load(row(x))
    tl.store(row(out), tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [v], tl.float32, True, 1))
    halves = tl.load(h + tl.arange(0, 512))
    packed = tl.inline_asm_elementwise("neg.f16x2 $0, $1;", "=r,r", [halves], tl.float16, True, 2)
    tl.store(out + 256 + tl.arange(0, 512), packed)
    cuda.gdc_wait()
    tl.store(row(out, 3), tl.map_elementwise(_larger, v, tl.load(row(x, 1))) + cuda.num_warps())
    cuda.gdc_launch_dependents()


@triton.jit
def block_pointers(x, h, i, out, n):
    a = tl.make_block_ptr(h, [50, n], [n, 1], [0, 0], [64, 32], [1, 0])
    b = tl.make_block_ptr(h, [n, 64], [1, n], [0, 0], [32, 64], [0, 1])
    total = tl.zeros([64, 64], tl.float32)
    for _ in range(0, n, 32):
        total += tl.dot(tl.load(a, boundary_check=[0], padding_option="zero"), tl.load(b))
        a, b = tl.advance(a, [0, 32]), tl.advance(b, [32, 0])
    tl.store(tl.make_block_ptr(out, [60, 60], [n, 1], [0, 0], [64, 64], [1, 0]), total, boundary_check=[0, 1])


@triton.jit
def product(
    a, b, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TO: tl.constexpr, HOW: tl.constexpr = None
):
    total = tl.zeros([M, N], out.dtype.element_ty if TO.is_floating() else tl.int32)
    for k in range(0, n, K):
        left, right = tl.load(tile(a + k, M, K)).to(TO), tl.load(tile(b + k * 256, K, N)).to(TO)
        total = tl.dot(left, right, total, input_precision=HOW, out_dtype=total.dtype)
    tl.store(tile(out, M, N), total)


@triton.jit
def dot_tf32(x, h, i, out, n):
    product(x, x, out, n, 64, 64, 32, tl.float32)


@triton.jit
def dot_three_tf32(x, h, i, out, n):
    product(x, x, out, n, 64, 32, 32, tl.float32, "tf32x3")


@triton.jit
def dot_ieee(x, h, i, out, n):
    product(x, x, out, n, 32, 32, 16, tl.float32, "ieee")


@triton.jit
def dot_bf16(x, h, i, out, n):
    product(x, h, out, n, 128, 64, 32, tl.bfloat16)


@triton.jit
def dot_int8(x, h, i, out, n):
    product(i.to(tl.pointer_type(tl.int8)), i, out, n, 64, 64, 64, tl.int8)


@triton.jit
def dot_fp8(x, h, i, out, n):
    product(x, h, out, n, 64, 64, 64, tl.float8e5)


@triton.jit
def dot_small(x, h, i, out, n):
    product(h, h, out, n, 16, 16, 16, tl.float16)


@triton.jit
def dot_thin(x, h, i, out, n):
    product(h, h, out, n, 2, 128, 64, tl.float16)


@triton.jit
def dot_f64(x, h, i, out, n):
    a = tl.load(tile(x, 32, 32)).to(tl.float64)
    tl.store(tile(out, 32, 32), tl.dot(a, a.T))


@triton.jit
def dot_half_sums(x, h, i, out, n):
    tl.store(tile(out, 64, 64), tl.dot(tl.load(tile(h, 32, 64)).T, tl.load(tile(h, 32, 64)), out_dtype=tl.float16))


@triton.jit
def dot_batched(x, h, i, out, n):
    at = tl.arange(0, 2)[:, None, None] * 32
    a = tl.load(tile(h, 32, 32)[None] + at)
    tl.store(tile(out, 32, 32)[None] + at, tl.dot(a, tl.trans(a, 0, 2, 1)))


@triton.jit
def dot_dequantized(x, h, i, out, n):
    total, packed = tl.zeros([64, 64], tl.float32), i.to(tl.pointer_type(tl.uint8))
    for k in range(0, n, 64):
        codes = tl.load(tile(packed + k // 2, 64, 32))
        weights = (tl.interleave(codes & 15, codes >> 4).to(tl.float16) - 8) * tl.load(h + k + tl.arange(0, 64))[None]
        total += tl.dot(weights, tl.load(tile(h + k * 256, 64, 64)))
    tl.store(tile(out, 64, 64), total)


@triton.jit
def dot_scaled(x, h, i, out, n):
    raw = i.to(tl.pointer_type(tl.uint8))
    scales = (tl.load(tile(raw, 128, 2)) & 3) + 126
    right = tl.load(tile(h, 64, 128)).to(tl.bfloat16)
    tl.store(tile(out, 128, 128), tl.dot_scaled(tl.load(tile(raw, 128, 32)), scales, "e2m1", right, None, "bf16"))


@triton.jit
def dot_gathered(x, h, i, out, n):
    total = tl.zeros([64, 64], tl.float32)
    for k in tl.range(0, n, 32, num_stages=4):
        rows = tl.load(i + k + tl.arange(0, 32)) & 63
        total = tl.dot(tl.load(tile(h + k, 64, 32)), tl.load(h + rows[:, None] * n + tl.arange(0, 64)[None]), total)
    tl.store(tile(out, 64, 64), total)


@triton.jit
def persistent(x, h, i, out, n):
    for number in tl.range(tl.program_id(0), n // 64, tl.num_programs(0), flatten=True):
        m, column = tl.swizzle2d(number // 2, number % 2, 2, 2, 2)
        product(h + m * 64 * 256, h + column * 64, out + m * 64 * 256 + column * 64, n, 64, 64, 64, tl.float16)


@triton.jit
def described_tiles(h, out, n, SPECIALIZE: tl.constexpr, FLATTEN: tl.constexpr):
    source = tl.make_tensor_descriptor(h, [n, n], [n, 1], [128, 64])
    target = tl.make_tensor_descriptor(out, [n, n], [n, 1], [128, 128])
    for number in tl.range(tl.program_id(0), 4, tl.num_programs(0), flatten=FLATTEN):
        m, column, total = number // 2 * 128, number % 2 * 128, tl.zeros([128, 128], tl.float32)
        for k in tl.range(0, n, 64, warp_specialize=SPECIALIZE):
            total = tl.dot(source.load([m, k]), source.load([column, k]).T, total)
        target.store([m, column], total)


@triton.jit
def persistent_descriptors(x, h, i, out, n):
    described_tiles(h, out, n, False, True)


@triton.jit
def specialized(x, h, i, out, n):
    source = tl.make_tensor_descriptor(h, [n, n], [n, 1], [128, 64])
    target = tl.make_tensor_descriptor(out, [n, n], [n, 1], [128, 128])
    m, total = tl.program_id(0) * 128, tl.zeros([128, 128], tl.float32)
    for k in tl.range(0, n, 64, warp_specialize=True):
        total = tl.dot(source.load([m, k]), source.load([0, k]).T, total)
    target.store([m, 0], total)


@triton.jit
def descriptors_in_a_loop(x, h, i, out, n):
    total = tl.zeros([64, 64], tl.float32)
    for k in tl.range(0, n, 64, num_stages=1):
        source = tl.make_tensor_descriptor(h + k, [n - k, 64], [n, 1], [64, 64])
        total = tl.dot(source.load([0, 0]), source.load([32, 0]), total)
    tl.store(tile(out, 64, 64), total)


@triton.jit
def descriptors_remade(x, h, i, out, n):
    total = tl.zeros([64, 64], tl.float32)
    source = tl.make_tensor_descriptor(h, [n, n], [n, 1], [64, 64])
    for k in range(0, n, 32):
        if k % 96 == 64:
            source = tl.make_tensor_descriptor(h + k, [n, 64], [n, 1], [64, 64])
        total = tl.dot(source.load([k, 0]), source.load([0, 0]), total)
    tl.store(tile(out, 64, 64), total)


@triton.jit
def descriptor_shapes(x, h, i, out, n):
    cube = tl.make_tensor_descriptor(x, [4, 60, n], [64 * n, n, 1], [1, 64, 32])
    line = tl.make_tensor_descriptor(x, [n], [1], [32], padding_option="nan")
    values = cube.load([tl.program_id(0), 0, 32]).reshape(64, 32) + line.load([64])[None]
    tl.make_tensor_descriptor(out, [n, n], [n, 1], [64, 32]).atomic_add([0, 0], values)


@triton.jit
def attention_gradients(x, h, i, out, n):
    k, v = tl.load(tile(h, 64, 64)), tl.load(tile(h + 64, 64, 64))
    dk, dv = tl.zeros([64, 64], tl.float32), tl.zeros([64, 64], tl.float32)
    for start in range(0, n, 32):
        q, do = tl.load(tile(h + start * 256 + 128, 32, 64)), tl.load(tile(h + start * 256 + 192, 32, 64))
        weights = tl.exp2(tl.dot(k, q.T) * 0.1 - tl.load(x + start + tl.arange(0, 32))[None] - 4)
        dv += tl.dot(weights.to(tl.float16), do)
        ds = (weights * tl.dot(v, do.T)).to(tl.float16)
        dk += tl.dot(ds, q)
        tl.atomic_add(tile(out + start * 256 + 128, 32, 64), tl.dot(ds.T, k), sem="relaxed")
    tl.store(tile(out, 64, 64), dk)
    tl.store(tile(out + 64, 64, 64), dv)


@triton.jit
def described_attention(x, h, i, out, n):
    source = tl.make_tensor_descriptor(h, [n, n], [n, 1], [64, 64])
    query = source.load([tl.program_id(0) * 64, 0])
    peak, total = tl.full([64], float("-inf"), tl.float32), tl.zeros([64, 64], tl.float32)
    for start in range(0, n, 64):
        scores = tl.dot(query, source.load([start, 64]).T)
        higher = tl.maximum(peak, tl.max(scores, 1))
        total *= tl.exp2(peak - higher)[:, None]
        total = tl.dot(tl.exp2(scores - higher[:, None]).to(tl.float16), source.load([start, 128]), total)
        peak = higher
    tl.store(tile(out + tl.program_id(0) * 64, 64, 64), total)


@triton.jit
def printing(x, h, i, out, n):
    tl.device_print("n", n)
    tl.device_print("i", tl.load(i + tl.arange(0, 2)), hex=True)
    tl.store(out, n)
