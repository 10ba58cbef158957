"""The host's cost of the library's calls, as ratios to torch's: repeated ones, and those of a decoding loop.

    python benchmarks/host_time.py

Needs a Hopper GPU and torch. A loop's time is that of one call, over steps in each of which the length is new.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import torch
from harness import Row, host_duel, print_rows, require_gpu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from gluon import kernels

DEVICE = "cuda"
LAYERS = (32, 1)  # calls that share a length
SHORTEST, STEPS = 1024, 2700  # enough steps for a duel in which each call has its own


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def integers(*values: int) -> torch.Tensor:
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def matmul_cases() -> Iterator[tuple[str, Callable, Callable]]:
    x, w, bias, out = normal(16, 1024), normal(1024, 1024), normal(1024), normal(16, 1024)
    yield "matmul with a bias", partial(kernels.matmul, x, w.T, bias=bias), partial(linear, x, w, bias)
    yield "matmul with out", partial(kernels.matmul, x, w.T, out=out), partial(torch.matmul, x, w.T, out=out)
    args = normal(64, 256), normal(4, 256, 256).mT, integers(16, 16, 48, 64)
    yield "grouped_matmul", partial(kernels.grouped_matmul, *args), partial(torch._grouped_mm, *args)


def attention_cases() -> Iterator[tuple[str, Callable, Callable]]:
    """torch gets its views ready made."""
    q, k, v = (normal(2, 128, 8, 128) for _ in range(3))
    theirs = partial(scaled_dot_product_attention, *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    yield "flash_attn_func", partial(kernels.flash_attn_func, q, k, v, causal=True), theirs
    token = normal(2, 1, 8, 128)
    theirs = partial(scaled_dot_product_attention, *(x.transpose(1, 2) for x in (token, k, v)))
    ours = partial(kernels.flash_attn_with_kvcache, token, k, v, cache_seqlens=integers(128, 128))
    yield "flash_attn_with_kvcache", ours, theirs
    starts = integers(0, 100, 256)
    args = *(x.flatten(0, 1) for x in (q, k, v)), starts, starts, 156, 156
    theirs = partial(torch.ops.aten._flash_attention_forward, *args, 0.0, False, False)
    yield "flash_attn_varlen_func", partial(kernels.flash_attn_varlen_func, *args), lambda: theirs()[0]


def repeated_rows() -> Iterator[Row]:
    for what, ours, theirs in (*matmul_cases(), *attention_cases()):
        got, want = ours().clone(), theirs()
        torch.testing.assert_close(got, want if got.shape == want.shape else want.transpose(1, 2), atol=0.1, rtol=0.02)
        yield host_duel("Host time of repeated calls", what, ours, "torch", theirs)


def stepping(function: Callable, steps: list[tuple], layers: int) -> Callable[[], object]:
    calls = count()
    return lambda: function(*steps[next(calls) // layers])


def loop_rows() -> Iterator[Row]:
    """torch's default for attention is cuDNN, which takes milliseconds to plan for each length."""
    for layers in LAYERS:
        # The widths differ between the passes, since both contenders remember the shapes that they have seen.
        heads, width = (4, 256) if layers == 1 else (8, 512)
        q, k, v = (normal(1, heads, length, 128) for length in (1, SHORTEST + STEPS, SHORTEST + STEPS))
        x, w, lengths = normal(SHORTEST + STEPS, width), normal(width, width).T, range(SHORTEST, SHORTEST + STEPS)
        cases = {
            "attention": (scaled_dot_product_attention, [(q, k[:, :, :n], v[:, :, :n]) for n in lengths]),
            "matmul": (torch.matmul, [(x[:n], w) for n in lengths]),
        }
        for name, (theirs, steps) in cases.items():
            ours = getattr(kernels, name)
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                for args in steps[: STEPS // layers : 31]:  # which compiles the kernels of these lengths
                    torch.testing.assert_close(ours(*args), theirs(*args), atol=0.1, rtol=0.02)
                ours, theirs = (stepping(function, steps, layers) for function in (ours, theirs))
                yield host_duel("Host time in a loop", f"{name}, {layers} for each length", ours, "torch", theirs)


def rows() -> list[Row]:
    return [*repeated_rows(), *loop_rows()]


if __name__ == "__main__":
    require_gpu()
    print_rows(rows())
