"""Attention's gradients under each option, at sizes that fill a GPU."""

from functools import partial

import pytest

import gluon
import gluon.language as gl
from gluon.kernels import flash_attn_func, flash_attn_varlen_func
from support.in_torch import (
    assert_close_as_torch,
    gpu,  # noqa: F401
    integers,
    normal,
    plain_attention,
    plain_packed,
    torch,
    with_gradients,
)


@gluon.jit
def bent(score, batch, head, position, key):
    return gl.where(key % 3 == 0, score * 0.5, score) + score * score * 0.0625


@gluon.jit
def striped(batch, head, position, key):
    return (position // 200 + key // 300) % 2 == 0


PLAIN = {
    bent: lambda score, position, key: torch.where(key % 3 == 0, score * 0.5, score) + score * score * 0.0625,
    striped: lambda position, key: (position // 200 + key // 300) % 2 == 0,
}
OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window_size": (300, 45)},
    "softcap": {"softcap": 3.0, "causal": True},
    "alibi": {"alibi_slopes": None},
    "sinks": {"sinks": None, "causal": True},
    "score_mod": {"score_mod": bent},
    "mask_mod": {"mask_mod": striped},
    "deterministic": {"deterministic": True, "causal": True},
}


def check(ours, plain, shapes, options, dtype=torch.bfloat16):
    inputs, options = [normal(*shape, dtype=dtype) for shape in shapes], dict(options)
    heads = shapes[0][-2]
    if options.pop("sinks", False) is None:
        inputs.append(normal(heads, dtype=dtype))
    if "alibi_slopes" in options:
        options["alibi_slopes"] = 0.5 ** torch.arange(2, heads + 2, device="cuda")
    plain = partial(plain, **{name: PLAIN.get(value, value) for name, value in options.items()})
    gradient = normal(*shapes[0][:-1], shapes[2][-1], dtype=dtype)
    found = with_gradients(lambda q, k, v, sinks=None: ours(q, k, v, sinks=sinks, **options), inputs, gradient)
    assert_close_as_torch(found, plain, inputs, gradient)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, size):
    shapes = (3, 1001, 8, size), (3, 1300, 2, size), (3, 1300, 2, size)
    check(flash_attn_func, plain_attention, shapes, OPTIONS[name])


@pytest.mark.parametrize("size, value_size", [(32, 32), (80, 80), (96, 96), (160, 160), (192, 128), (256, 256)])
def test_head_sizes(size, value_size):
    shapes = (2, 900, 6, size), (2, 777, 6, size), (2, 777, 6, value_size)
    check(flash_attn_func, plain_attention, shapes, OPTIONS["causal"], torch.float16)


@pytest.mark.parametrize("name, size", [("none", 64), ("causal", 128), ("window", 256), ("sinks", 64)])
def test_packed_sequences(name, size):
    q_starts, k_starts = (0, 1, 700, 700, 828, 2000, 2037), (0, 90, 789, 800, 928, 2300, 2300)
    packing = {"cu_seqlens_q": integers(*q_starts), "cu_seqlens_k": integers(*k_starts)}
    ours = partial(flash_attn_varlen_func, **packing, max_seqlen_q=1172, max_seqlen_k=1372)
    plain = partial(plain_packed, q_starts=q_starts, k_starts=k_starts)
    check(ours, plain, ((2037, 8, size), (2300, 4, size), (2300, 4, size)), OPTIONS[name])


def test_deterministic_gradients_repeat():
    *inputs, gradient = (normal(2, 3000, 8, 128) for _ in range(4))
    layer = partial(flash_attn_func, causal=True, deterministic=True)
    first, *others = (with_gradients(layer, inputs, gradient) for _ in range(4))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other))
