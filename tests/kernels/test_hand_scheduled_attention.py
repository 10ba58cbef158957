"""The hand-scheduled kernels of attention, through the public functions and against float64."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.kernels import flash_attn_backward, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from gluon.kernels.flash import hopper_backward, listing
from support.attention import assert_accurate, each_sequence, normal
from support.launches import recorded
from support.tiles import on, pretend_multiprocessors

VARIANTS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window_size": (150, 20)},
    "all": {"causal": True, "window_size": (200, 0), "softcap": 2.0, "alibi_slopes": True, "sinks": True},
}


@pytest.fixture
def ran(monkeypatch):
    """Checks which families ran. The chip is so small that persistent programs take several tiles."""

    def check(*families):
        assert [family for family, _ in launches] == [*families]
        assert not [compiled.warnings for _, compiled in launches if compiled.warnings]

    pretend_multiprocessors(monkeypatch, 2)
    with recorded() as launches:
        yield check


def options_of(variant, heads):
    per_head = {"alibi_slopes": np.geomspace(0.1, 0.003, heads), "sinks": np.linspace(-1, 3, heads)}
    return {name: per_head[name].astype("float32") if name in per_head else x for name, x in VARIANTS[variant].items()}


def operands(queries, keys, heads, kv_heads, size, value_size=None, dtype="float16", batch=1):
    """q, k, v and the gradient of the result."""
    value_size = value_size or size
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size), (queries, heads, value_size)
    return normal(queries + keys, dtype, *((batch, *shape) for shape in shapes))


def starts_of(lengths, first=0):
    return np.cumsum([first, *lengths]).astype("int32")


def check_both_passes(q, k, v, dout, reference=None, **options):
    results = flash_attn_func(q, k, v, return_softmax_lse=True, **options)
    results += flash_attn_backward(dout, q, k, v, *results, **options)
    assert_accurate(results, q, k, v, dout, **options | (reference or {}))


@pytest.mark.parametrize(
    "sizes, dtype, variant",
    [
        on("sm_90", (270, 270, 2, 1, 64), "float16", "causal", quick=True),
        on("sm_90", (380, 300, 2, 2, 40), "bfloat16", "plain"),  # three warpgroups
        on("sm_90", (300, 150, 2, 1, 80), "float16", "causal"),  # the first queries see nothing
        on("sm_90", (260, 500, 2, 1, 128), "bfloat16", "all"),
        on("sm_90", (140, 300, 2, 1, 192, 128), "bfloat16", "window"),
    ],
)
def test_both_passes(sizes, dtype, variant, ran):
    check_both_passes(*operands(*sizes, dtype=dtype), **options_of(variant, sizes[2]))
    ran("hopper", "hopper_backward")


@pytest.mark.parametrize(
    "size, variant", [on("sm_90", 128, "causal"), on("sm_90", 104, "all"), on("sm_90", 208, "plain")]
)
def test_packed_sequences_keep_to_themselves(size, variant, ran):
    """Every other sequence is NaN, and so are the tokens of none."""
    starts_q, starts_k = starts_of([5, 70, 200, 3, 0, 9, 128, 64, 30], 2), starts_of([7, 1, 270, 130, 9, 0, 128, 9, 0])
    q, k, v, dout = (x[0] for x in operands(520, 560, 2, 1, size))
    for arrays, starts in ((q, dout), starts_q), ((k, v), starts_k):
        for x in arrays:
            for part in np.split(x, starts)[::2]:
                part[:] = np.nan
    options, packing = options_of(variant, 2), (starts_q, starts_k, 200, 270)
    out, lse = flash_attn_varlen_func(q, k, v, *packing, return_softmax_lse=True, **options)
    dq, dk, dv, *_ = flash_attn_backward(dout, q, k, v, out, lse, *packing, **options)

    def by_q(x, axis=0):
        return np.split(x, starts_q, axis)[1:-1:2]

    def by_k(x):
        return np.split(x, starts_k)[1:-1:2]

    results = by_q(out), by_q(lse, 1), by_q(dq), by_k(dk), by_k(dv)
    assert_accurate(results, by_q(q), by_k(k), by_k(v), by_q(dout), **options)
    ran("hopper", "hopper_backward")


@pytest.mark.parametrize(
    "sizes, variant, parts",
    [
        on("sm_90", (200, 200, 6, 6, 56), "causal", None),
        on("sm_90", (330, 330, 5, 5, 80), "causal", None),
        on("sm_90", (1400, 100, 4, 1, 64), "plain", 2),
    ],
)
def test_the_backward_pass_shares_out_its_work(sizes, variant, parts, ran, monkeypatch):
    """Spare warps open the later heads' records, and the queries of a lone block of keys are split."""
    grids, choose = [], hopper_backward.choose_grid
    monkeypatch.setattr(hopper_backward, "choose_grid", lambda *args: grids.append(choose(*args)) or grids[-1])
    check_both_passes(*operands(*sizes), **VARIANTS[variant])
    ran("hopper", "hopper_backward")
    assert grids[0].parts == parts and (parts or grids[0].early < grids[0].families)


def paged(caches, page):
    """Scatters caches of [batch, capacity, ...] over pages. Gives those, and their table."""
    batch, capacity = caches[0].shape[:2]
    table = np.random.default_rng(0).permutation(batch * capacity // page).astype("int32")
    return *(x.reshape(-1, page, *x.shape[2:])[np.argsort(table)] for x in caches), table.reshape(batch, -1)


@pytest.mark.parametrize(
    "family, queries, heads, size, page, splits, variant",
    [
        on("sm_90", "hopper", 1, 6, 64, None, 3, "plain", quick=True),
        on("sm_90", "hopper", 30, 7, 96, 48, 1, "all"),  # 210 rows of whole groups, and boxes of 16 keys
        on("sm_90", "hopper", 4, 4, 256, 128, 2, "all"),
        on("sm_90", "hopper", 130, 1, 128, 384, 0, "causal"),
        on("sm_80", "decode", 1, 4, 64, 8, 0, "plain", quick=True),
        on("sm_90", "decode", 1, 16, 128, 6, 0, "all"),
    ],
)
def test_caches(family, queries, heads, size, page, splits, variant, ran):
    """Rows that are not in use hold NaN."""
    ends, pads = np.array([384, 0, 5, 263], "int32"), None if page else np.array([100, 0, 2, 7], "int32")
    q, *caches, _ = operands(queries, 384, 2 * heads, 2, size, dtype="bfloat16", batch=4)
    spans = [slice(0 if page else pads[i], end) for i, end in enumerate(ends)]
    seen = [[x[span].copy() for x, span in zip(cache, spans)] for cache in caches]
    for cache in caches:
        for x, span in zip(cache, spans):
            x[: span.start] = x[span.stop :] = np.nan
    *caches, table = paged(caches, page) if page else (*caches, None)
    options = options_of(variant, 2 * heads)
    cache = {"cache_seqlens": ends, "cache_leftpad": pads, "block_table": table, "num_splits": splits}
    assert_accurate(
        flash_attn_with_kvcache(q, *caches, **cache, return_softmax_lse=True, **options), q, *seen, **options
    )
    ran(family)


@pytest.mark.parametrize(
    "dtype, size, variant", [on("sm_90", "float8_e4m3fn", 128, "causal"), on("sm_90", "float8_e5m2", 80, "all")]
)
def test_fp8(dtype, size, variant, ran):
    """The weights are rounded to e4m3, by at most 2 ** -4 of themselves, but the LSE sums them before that."""
    starts, options = starts_of([300, 0, 70, 131]), options_of(variant, 4)
    q, k, v, _ = (x[0] for x in operands(510, 510, 4, 2, size, dtype=dtype))
    k[501:] = v[501:] = np.nan
    scales = [np.array(each, "float32") for each in ([0.5, 2], [0.75, 0.25], [3, 1])]
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales))
    out, lse = flash_attn_varlen_func(q, k, v, starts, starts, 300, 300, return_softmax_lse=True, **descales, **options)
    q, k, v = (x.astype("float64") * by.repeat(x.shape[1] // 2)[:, None] for x, by in zip((q, k, v), scales))
    want, bound = (
        each_sequence(*(np.split(x, starts)[1:-1] for x in (q, k, values)), **options) for values in (v, abs(v))
    )
    error = abs(out[:501].astype("float64") - np.concatenate(want[0]))
    assert (error <= (2**-4 + 2**-8) * np.concatenate(bound[0])).all()
    assert np.linalg.norm(error) < 2**-5 * np.linalg.norm(np.concatenate(want[0]))
    np.testing.assert_allclose(lse[:, :501], np.concatenate(want[1], 1), atol=2e-3)
    ran("hopper")


@gluon.jit
def bent(score, batch, head, position, key, documents):
    bent = gl.tanh(score) * 3 + gl.load(documents + key) * head * 0.1
    return gl.where((key > position) & (position < 100), -1e20, bent)  # all of the first block that these visit


@gluon.jit
def same_document(batch, head, position, key, documents):
    return gl.load(documents + position) == gl.load(documents + key)


@pytest.mark.slow
@pytest.mark.target("sm_90")
def test_the_users_functions(ran, monkeypatch):
    """With such short lists, an entry stands for several blocks, and some of those lie past the end."""
    monkeypatch.setattr(listing, "MOST_ENTRIES", gl.constexpr(4))
    documents = np.repeat(np.array([0, 1, 2, 1], "int32"), [256, 130, 170, 20])
    reference = {
        "score_mod": lambda x, batch, head, position, key: np.where(
            (key > position) & (position < 100), -1e20, np.tanh(x) * 3 + documents[key] * head * 0.1
        ),
        "mask_mod": lambda batch, head, position, key: documents[position] == documents[key],
    }
    options = {"score_mod": bent, "mask_mod": same_document, "mod_args": (documents,)}
    check_both_passes(*operands(570, 576, 2, 1, 64), reference, **options)
    ran("hopper", "hopper_backward")


@pytest.mark.parametrize(
    "sizes, dtype, variant",
    [
        on("sm_100", (300, 300, 2, 1, 128), "bfloat16", "causal"),
        on("sm_100", (33, 260, 1, 1, 40), "float16", "plain"),
    ],
)
def test_blackwell(sizes, dtype, variant, ran):
    arrays = operands(*sizes, dtype=dtype, batch=2)[:3]
    results = flash_attn_func(*arrays, return_softmax_lse=True, **VARIANTS[variant])
    assert_accurate(results, *arrays, **VARIANTS[variant])
    ran("blackwell")
