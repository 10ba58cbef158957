"""The examples that memory bounds, against torch.

    python benchmarks/bandwidth.py

Needs a GPU and torch. torch has no paged attention, so decoding is timed against its attention over contiguous keys.
"""

from functools import partial

import torch
from harness import Row, duel, example, print_rows, require_gpu
from torch.nn.functional import scaled_dot_product_attention

vector_add, paged_decode = example("vector_add").vector_add, example("paged_decode").paged_decode


def add_row() -> Row:
    x, y = torch.randn(2, 1 << 28, device="cuda")
    torch.testing.assert_close(vector_add(x, y), x + y, rtol=0, atol=0)
    return duel("Vector add", "2²⁸ floats", partial(vector_add, x, y), "torch.add", partial(torch.add, x, y))


def decode_row(batch: int, length: int, heads: int = 32, kv_heads: int = 8, size: int = 128, page: int = 16) -> Row:
    pages = batch * length // page
    q = torch.randn(batch, heads, size, device="cuda", dtype=torch.bfloat16)
    caches = torch.randn(2, pages, page, kv_heads, size, device="cuda", dtype=torch.bfloat16)
    table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(batch, -1)
    k, v = (cache[table].flatten(1, 2).transpose(1, 2).contiguous() for cache in caches)
    ours = partial(paged_decode, q, *caches, table, table.new_full((batch,), length))
    theirs = partial(scaled_dot_product_attention, q[:, :, None], k, v, enable_gqa=True)
    torch.testing.assert_close(ours(), theirs()[:, :, 0], rtol=0, atol=2e-3)
    return duel("Paged decoding", f"{batch} sequences of {length}", ours, "torch's unpaged attention", theirs)


def rows() -> list[Row]:
    return [add_row(), decode_row(64, 4096), decode_row(4, 32768)]


if __name__ == "__main__":
    require_gpu()
    print_rows(rows())
