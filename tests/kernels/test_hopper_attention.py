"""What only Hopper's forward pass does: its softmax, its order of tiles, and its rule."""

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.kernels import flash_attn_func, flash_attn_with_kvcache
from gluon.kernels.flash import checks, hopper_tiling
from gluon.kernels.flash.divisors import divide, divisor
from gluon.kernels.flash.hopper_tiles import Grid, Walk, Work, plan_route
from support.attention import assert_accurate, normal
from support.launches import recorded
from support.tiles import on, pretend_multiprocessors


@pytest.fixture
def launches(monkeypatch):
    pretend_multiprocessors(monkeypatch, 1)
    with recorded() as found:
        yield found
    assert [(family, compiled.warnings) for family, compiled in found] == [("hopper", [])] * len(found)


def with_outliers(queries, size, dtype, scores):
    """Query i has one key whose score is about `scores[i]`. Blocks are visited from the last, which has none."""
    q, k, v = (x.astype("float32") for x in normal(0, dtype, (1, queries, 1, size), *[(1, 1100, 1, size)] * 2))
    q[..., :8] = k[..., :8] = 0
    for i, score in enumerate(np.resize(scores, queries)):
        key = 97 * (i % 8) + 5
        k[0, key], k[0, key, 0, i % 8], q[0, i, 0, i % 8] = 0, 16, score * size**0.5 / 16
    return [x.astype(dtype) for x in (q, k, v)]


@pytest.mark.parametrize(
    "queries, size, dtype",
    [on("sm_90", 70, 64, "bfloat16", quick=True), on("sm_90", 180, 72, "float16"), on("sm_90", 128, 256, "float16")],
)
def test_a_weight_that_stands_out_is_not_rounded(queries, size, dtype, launches):
    """Nothing stands out in the first warp. In the others a late key raises the maximum, in the fourth by far."""
    scores = np.concatenate([np.zeros(16), np.linspace(11, 12.5, 32), np.geomspace(5, 500, 16)])
    q, k, v = with_outliers(queries, size, dtype, scores)
    v[0, np.arange(1100) % 97 != 5] = 0
    out, lse = flash_attn_func(q, k, v, return_softmax_lse=True, softmax_scale=size**-0.5)
    assert_accurate((out, lse), q, k, v)
    products = q[0, :, 0].astype("float64") @ k[0, :, 0].astype("float64").T * size**-0.5
    weights = np.exp(products - products.max(1, keepdims=True))
    want = weights @ v[0, :, 0].astype("float64") / weights.sum(1, keepdims=True)
    assert (out[0, 16:48, 0] == want[16:48].astype(dtype)).mean() > 0.97  # with rounded weights, over a quarter differ


@pytest.mark.slow
@pytest.mark.target("sm_90")
def test_fp8_weights_neither_saturate_nor_round_where_they_stand_out(launches):
    q, k, v = with_outliers(128, 128, "float8_e4m3fn", np.geomspace(8, 200, 128))
    out, want = (flash_attn_func(*(x.astype(dtype) for x in (q, k, v))) for dtype in (q.dtype, "bfloat16"))
    error = out.astype("float64") - want.astype("float64")
    assert np.linalg.norm(error) < 0.005 * np.linalg.norm(want.astype("float64"))


@pytest.mark.parametrize(
    "queries, size, dtype, page",
    [on("sm_90", 1, 128, "float8_e4m3fn", 32, quick=True), on("sm_90", 70, 80, "float8_e5m2", None)],
)
def test_a_cache_in_fp8_is_as_exact_as_one_in_bf16(queries, size, dtype, page, launches):
    ends, table = np.array([150, 3], "int32"), np.arange(10, dtype="int32").reshape(2, 5) if page else None
    q, k, v = normal(0, dtype, (2, queries, 2, size), *[(2, 160, 1, size)] * 2)
    seen = [[x[:end].astype("bfloat16") for x, end in zip(cache, ends)] for cache in (k, v)]
    for i, end in enumerate(ends):
        k[i, end:] = v[i, end:] = np.nan
    caches = (x.reshape(-1, page or 160, 1, size) for x in (k, v))
    results = flash_attn_with_kvcache(q, *caches, cache_seqlens=ends, block_table=table, return_softmax_lse=True)
    assert_accurate(results[:1], q.astype("bfloat16"), *seen)


@gluon.jit(do_not_specialize=["by"])
def divide_all(x, by):
    at = x + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(at, divide(gl.load(at), by)[0])


@pytest.mark.target("sm_90")
def test_division_by_multiplication_is_exact():
    for value in 1, 2, 3, 7, 132, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1:
        multiples = np.linspace(1, (2**31 - 1) // value, 63).astype("int64") * value
        numbers = np.concatenate([[0, 2**31 - 1], multiples, multiples - 1])
        divide_all[(1,)](x := numbers.astype("int32"), divisor(value))
        np.testing.assert_array_equal(x, numbers // value)


@gluon.jit(do_not_specialize=["grid"])
def take_tiles(takers, grid, T: gl.constexpr):
    walk = Walk(Work((), grid, T), 0, 0).start()
    while walk.more():
        place = walk.place()
        at = place.head * grid.order.per_head.value + place.row // T.rows
        gl.store(takers + at, gl.program_id(0))
        walk = walk.next()


@pytest.mark.target("sm_90")
@pytest.mark.parametrize("heads, per_head", [(14, 24), (9, 7), (40, 4), (33, 3)])
def test_causal_tiles_are_shared_evenly(heads, per_head):
    takers, programs = np.full((heads, per_head), -1, "int32"), 11
    grid = Grid(1, divisor(heads), divisor(1), None, plan_route(heads, per_head, 1, programs, True), 0)
    take_tiles[(programs,)](takers, grid, hopper_tiling.Tiling(2, 128, 64, 64, 2), num_warps=1)
    blocks = np.bincount(takers.ravel(), np.tile(np.arange(per_head) + 1, heads))
    assert blocks.max() <= blocks.mean() + 5


def problem_of(batch, queries, keys, heads, kv_heads, size, causal, dtype="bf16"):
    sides = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    arrays = (checks.dense((batch, *side, size), dtype) for side in sides)
    return checks.problem_of(
        *arrays, checks.Inputs(), checks.Options(checks.ROWS_FIRST, None, causal, -1, -1, 0, None, None)
    )


@pytest.mark.parametrize("dtype", ["bf16", "fp8e4nv"])
@pytest.mark.parametrize("queries, keys", [(1, 5000), (40, 5000), (5000, 77), (300, 300), (7000, 7000)])
def test_every_head_size_has_tiles_that_fit(queries, keys, dtype):
    for size in range(8, 257, 8):
        for causal in False, True:
            tiling, _ = hopper_tiling.choose(problem_of(2, queries, keys, 8, 2, size, causal, dtype), 132)
            assert size <= tiling.depth <= tiling.width < size + 64 and size <= tiling.columns <= tiling.value_width
            assert tiling.shared_memory <= hopper_tiling.SHARED_MEMORY


def test_few_queries_share_their_keys_among_the_multiprocessors():
    for batch, keys in (1, 32768), (3, 8192), (20, 8192):
        tiling, parts = hopper_tiling.choose(problem_of(batch, 1, keys, 32, 8, 128, False), 132)
        tiles = batch * 8 * parts
        assert (tiling.warpgroups, tiling.group) == (1, 4) and tiles >= 0.8 * 132 * gluon.cdiv(tiles, 132)


def test_many_rows_are_not_split_since_merging_would_cost_more():
    assert hopper_tiling.choose(problem_of(16, 64, 1500, 20, 20, 64, False), 132)[1] == 1


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("decodes, causal, most", [(True, False, 2), (False, True, 2), (False, False, 6)])
def test_all_lengths_fall_into_a_few_classes(size, decodes, causal, most):
    problems = (problem_of(4, 1 if decodes else n, n, 32, 8, size, causal) for n in range(65, 11000, 37))
    assert (
        len({(tiling, parts > 1) for tiling, parts in (hopper_tiling.choose(each, 132) for each in problems)}) <= most
    )
