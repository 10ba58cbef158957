"""Attention for one new token of each sequence, over a paged cache of keys and values.

    python examples/paged_decode.py

Decoding is bound by memory, so the aim is to keep many copies in flight. Each sequence is cut into spans, and a program
of one warp streams one span past all the query heads that share it. A second kernel merges the spans.
"""

import math

import numpy as np

import gluon
import gluon.language as gl
from gluon.language.nvidia.ampere import async_copy, mma_v2

GROUP, KEYS, STAGES = gl.constexpr(16), gl.constexpr(16), gl.constexpr(4)  # an MMA is 16 query heads tall
MMA = gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8])
LEFT, RIGHT = gl.DotOperandLayout(0, MMA, 2), gl.DotOperandLayout(1, MMA, 2)


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return rows[:, None], columns[None, :]


@gluon.aggregate
class Span:
    """Tokens of one sequence and one head of the cache, and the rings that they stream through."""

    caches: tuple
    rings: tuple
    pages: gl.tensor
    token_stride: gl.tensor
    end: gl.tensor
    page_size: gl.constexpr

    @gluon.jit
    def fetch(self, block):
        D: gl.constexpr = self.rings[0].shape[2]
        tokens, columns = indices(KEYS, D, gl.blocked_layout_for([KEYS, D], self.rings[0].dtype))
        tokens += block * KEYS
        page = gl.load(self.pages + tokens // self.page_size, tokens < self.end, 0)
        # A cache often holds more than 2**31 elements, so the offset is widened before it is multiplied.
        offsets = (page.to(gl.int64) * self.page_size + tokens % self.page_size) * self.token_stride + columns
        for cache, ring in zip(self.caches, self.rings):
            async_copy.async_load(ring.index(block % STAGES), cache + offsets, tokens < self.end)
        async_copy.commit_group()


@gluon.jit
def span_kernel(q, k, v, table, lengths, sums, lse, scale, group, pages, PAGE: gl.constexpr, D: gl.constexpr):
    head, part, sequence = gl.program_id(0), gl.program_id(1), gl.program_id(2).to(gl.int64)
    kv_heads, parts, dtype = gl.num_programs(0), gl.num_programs(1), q.dtype.element_ty
    length = gl.load(lengths + sequence)
    share = gl.cdiv(length, parts * KEYS)
    first, end = part * share, min((part + 1) * share * KEYS, length)
    layout = gl.NVMMASharedLayout.get_default_for([KEYS, D], dtype)
    k_ring, v_ring = [gl.allocate_shared_memory(dtype, [STAGES, KEYS, D], layout) for _ in gl.static_range(2)]
    span = Span((k + head * D, v + head * D), (k_ring, v_ring), table + sequence * pages, kv_heads * D, end, PAGE)
    for ahead in gl.static_range(STAGES - 1):
        span.fetch(first + ahead)

    first_head = (sequence * kv_heads + head) * group
    heads, columns = indices(GROUP, D, LEFT)
    queries = gl.load(q + (first_head + heads) * D + columns, heads < group, 0)
    peak = gl.full([GROUP], -1e30, gl.float32, gl.SliceLayout(1, MMA))
    total, out = gl.zeros_like(peak), gl.zeros([GROUP, D], gl.float32, MMA)
    for block in range(first, gl.cdiv(end, KEYS)):
        span.fetch(block + STAGES - 1)
        async_copy.wait_group(STAGES - 1)
        keys = k_ring.index(block % STAGES).permute([1, 0]).load(RIGHT)
        scores = mma_v2(queries, keys, gl.zeros([GROUP, KEYS], gl.float32, MMA)) * scale
        scores = gl.where(block * KEYS + indices(GROUP, KEYS, MMA)[1] < end, scores, -math.inf)
        higher = gl.maximum(peak, gl.max(scores, 1))
        weights, decay = gl.exp2(scores - higher[:, None]), gl.exp2(peak - higher)
        peak, total = higher, total * decay + gl.sum(weights, 1)
        values = v_ring.index(block % STAGES).load(RIGHT)
        out = mma_v2(gl.convert_layout(weights.to(dtype), LEFT), values, out * decay[:, None])
    async_copy.wait_group(0)

    total = gl.maximum(total, 1)  # changes only an empty span, which gives zeros of no weight
    heads, columns = indices(GROUP, D, MMA)
    rows = (first_head + heads) * parts + part
    gl.store(sums + rows * D + columns, out / total[:, None], heads < group)
    gl.store(lse + rows, (peak + gl.log2(total))[:, None], heads < group)


@gluon.jit
def merge_kernel(sums, lse, o, PARTS: gl.constexpr, D: gl.constexpr):
    head, layout = gl.program_id(0).to(gl.int64), gl.blocked_layout_for([PARTS, D], gl.float32)
    parts, columns = indices(PARTS, D, layout)
    logs = gl.load(lse + head * PARTS + parts)
    weights = gl.exp2(logs - gl.max(logs))
    result = gl.sum(gl.load(sums + (head * PARTS + parts) * D + columns) * weights, 0) / gl.sum(weights)
    gl.store(o + head * D + gl.arange(0, D, result.type.layout), result)


def check(*arrays):
    q, k, v, table, lengths = infos = [*map(gluon.array_info, arrays)]
    shapes = [info.shape for info in infos]
    if [*map(len, shapes)] != [3, 4, 4, 2, 1] or k.shape != v.shape or any(0 in shape for shape in shapes):
        raise ValueError(f"paged_decode takes the shapes in its documentation, not {shapes}")
    if not q.shape[0] == table.shape[0] == lengths.shape[0] or not q.shape[2] == k.shape[3] in (64, 128, 256):
        raise ValueError(f"the batches must match, and the head sizes be one of 64, 128 and 256, but got {shapes}")
    if q.shape[1] % k.shape[2] or q.shape[1] // k.shape[2] > 16:
        raise ValueError(f"each head of the cache serves 1 to 16 query heads, but {k.shape[2]} serve {q.shape[1]}")
    if not q.dtype == k.dtype == v.dtype in ("fp16", "bf16") or not table.dtype == lengths.dtype == "i32":
        raise TypeError(f"paged_decode takes fp16 or bf16, and int32 indices, not {[info.dtype for info in infos]}")
    for info in infos:
        if any(n > 1 and info.strides[axis] != math.prod(info.shape[axis + 1 :]) for axis, n in enumerate(info.shape)):
            raise ValueError(
                f"paged_decode takes contiguous arrays, not shape {info.shape} with strides {info.strides}"
            )


def paged_decode(q, k_cache, v_cache, page_table, lengths, scale=None):
    """Attention of `q`, which is [batch, heads, head size], over the first `lengths[i]` tokens of each sequence.

    The caches are [pages, page size, key heads, head size], and row i of `page_table` lists the pages of sequence i.
    """
    check(q, k_cache, v_cache, page_table, lengths)
    (batch, heads, size), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    pages, wanted = page_table.shape[1], gluon.cdiv(16 * gluon.device_of(q).multiprocessors, batch * kv_heads)
    parts = gluon.next_power_of_2(min(wanted, gluon.cdiv(pages * page_size, 128), 64))
    sums, lse = (gluon.empty_like(q, (batch, heads, parts, n), "float32") for n in (size, 1))
    o, scale = gluon.empty_like(q), (size**-0.5 if scale is None else scale) * math.log2(math.e)
    span_kernel[(kv_heads, parts, batch)](
        q,
        k_cache,
        v_cache,
        page_table,
        lengths,
        sums,
        lse,
        scale,
        heads // kv_heads,
        pages,
        page_size,
        size,
        num_warps=1,
    )
    merge_kernel[(batch * heads,)](sums, lse, o, parts, size)
    return o


def reference(q, k_cache, v_cache, page_table, lengths):
    """The same in NumPy's float64."""
    out = np.zeros(q.shape)
    for sequence in np.flatnonzero(lengths):
        tokens = (cache[page_table[sequence]].reshape(-1, *cache.shape[2:]) for cache in (k_cache, v_cache))
        k, v = (np.repeat(x[: lengths[sequence]].astype("float64"), q.shape[1] // x.shape[1], 1) for x in tokens)
        weights = np.exp(np.einsum("hd,thd->ht", q[sequence].astype("float64"), k) * q.shape[2] ** -0.5)
        out[sequence] = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v)
    return out


def main():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((3, 8, 128)).astype("float16")
    k, v = rng.standard_normal((2, 60, 16, 2, 128)).astype("float16")
    inputs = q, k, v, rng.permutation(60).reshape(3, 20).astype("int32"), np.array([320, 1, 77], "int32")
    np.testing.assert_allclose(paged_decode(*inputs), reference(*inputs), atol=2e-3)
    print(f"paged_decode agrees with NumPy on {gluon.device_of().name}")


if __name__ == "__main__":
    main()
