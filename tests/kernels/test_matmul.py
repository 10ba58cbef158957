"""`matmul` on every kind of kernel. Operands are small whole numbers, so results are exact."""

import itertools
import math
import random

import numpy as np
import pytest

import gluon
import gluon.language as gl
from gluon.kernels import Int4Weights, matmul, pack_int4, quantize_int4
from gluon.kernels.gemm import hopper, hopper_rule, hopper_tiles
from gluon.kernels.gemm.hopper_tiles import Tiling
from support.matmuls import assert_exact, assert_is_product, launched, operands, powers_of_two, scaled, whole  # noqa: F401
from support.tiles import on, poison

FP8 = "float8_e4m3fn"
HOPPER, PORTABLE = ["hopper.matmul"], ["portable.matmul"]


@pytest.mark.parametrize(
    "sizes, dtype, orders, splits, kernels",
    [
        on("sm_90", (5, 600, 700), "bfloat16", "rc", 1, HOPPER, quick=True),
        on("sm_90", (20, 77, 600), "float16", "rr", 4, HOPPER, quick=True),
        on("sm_90", (33, 35, 37), "float16", "RC", None, PORTABLE, quick=True),
        on("sm_90", (130, 72, 700), "float16", "cr", 2, HOPPER),
        on("sm_90", (260, 257, 70), "float16", "RC", 1, ["portable.copy"] * 2 + HOPPER),
        on("sm_90", (3, 72, 300), FP8, "rc", 8, HOPPER),
        on("sm_80", (3, 70, 1100), "bfloat16", "rc", None, [*PORTABLE, "portable.merge"]),
        on("sm_100", (130, 136, 72), "float16", "cc", None, ["blackwell.matmul"]),
        on("gfx950", (70, 33, 80), "bfloat16", "cr", None, ["amd.matmul"]),
        on("gfx942", (20, 33, 80), FP8, "rr", None, PORTABLE),
    ],
)
def test_sizes_orders_and_splits(sizes, dtype, orders, splits, kernels, launched):  # noqa: F811
    a, b = operands(*sizes, dtype, orders)
    assert_is_product(matmul(a, b, splits=splits), a, b)
    assert launched == kernels


def force(monkeypatch, tiling):
    monkeypatch.setattr(hopper, "choose_tiling", lambda traits: hopper_tiles.fitted(tiling, traits))


@pytest.mark.parametrize(
    "tiling, orders",
    [
        on("sm_90", Tiling(64, 48, 64, cluster=2, splits=3, swapped=True), "rc", quick=True),
        on("sm_90", Tiling(64, 40, 64, cluster=2, across=2, swapped=True, once=True), "rr"),
        on("sm_90", Tiling(192, 80, 64, once=True), "cc"),
        on("sm_90", Tiling(256, 144, 64, splits=2, swapped=True), "rc"),
        on("sm_90", Tiling(128, 48, 64, across=4), "rc"),
    ],
)
def test_tiles_that_overlap_store_each_element_once(tiling, orders, monkeypatch, launched):  # noqa: F811
    """The sums are inexact here, and the emulator reports two stores of different bits to one place as a race."""
    force(monkeypatch, tiling)
    a, b = (x * np.float16(0.3) for x in operands(200, 280, 328, "float16", orders))
    bias = whole((1, 280))[0]
    c = matmul(a, b, bias=bias, out_dtype="float32")
    np.testing.assert_allclose(c, a.astype(float) @ b + bias, rtol=0, atol=1e-4)
    assert launched == HOPPER


def test_empty_operands_and_strange_views():
    a, b = operands(6, 10, 12, orders="rr")
    assert matmul(a[:0], b).shape == (0, 10) and matmul(a, b[:, :0]).shape == (6, 0)
    assert_exact(matmul(a[:, :0], b[:0], bias=b[0]), np.tile(b[0], (6, 1)))
    a, b = a[::-1, ::2], np.broadcast_to(b[0, ::-1], (6, 10))
    out = poison((10, 12), "float32")
    assert_is_product(matmul(a, b, out=out.T[::2]), a, b)
    np.testing.assert_array_equal(out[:, 1::2], poison((10, 6), "float32"))


@gluon.jit
def relu_and_residual(acc, rows, columns, residual, pitch, factor):
    return gl.maximum(acc, 0.0) * factor + gl.load(residual + rows * pitch + columns).to(gl.float32)


@pytest.mark.parametrize(
    "sizes, splits",
    [
        on("sm_90", (20, 72, 300), 2, quick=True),
        on("sm_90", (250, 200, 64), 1),
        on("sm_100", (130, 72, 64), 1),
        on("gfx942", (70, 40, 64), 1),
        on("sm_89", (20, 40, 300), 2),
    ],
)
def test_an_epilogue_sees_the_whole_sum_once(sizes, splits):
    (a, b), residual = operands(*sizes), whole(sizes[:2], seed=2).copy()
    bias, args = residual[0].astype("float32"), (residual, sizes[1], 0.5)
    c = matmul(a, b, bias=bias, epilogue=relu_and_residual, epilogue_args=args, splits=splits, out_dtype="float32")
    assert c.dtype == "float32"
    assert_exact(c, np.maximum(a.astype(float) @ b + bias, 0) * 0.5 + residual)


@pytest.mark.parametrize(
    "sizes, a_scale, b_scale",
    [
        on("sm_90", (20, 200, 300), (20, 3), (3, 2), quick=True),
        on("sm_90", (20, 200, 300), (20, 1), (1, 200)),
        on("sm_90", (200, 72, 300), (2, 3), (3, 72)),
        on("sm_100", (130, 72, 64), (), (1, 72)),
        on("sm_120", (20, 200, 300), (20, 3), (3, 2)),
    ],
)
def test_scaled_fp8(sizes, a_scale, b_scale):
    (a, b), scales = operands(*sizes, FP8), (np.asarray(powers_of_two(a_scale)), powers_of_two(b_scale[::-1]).T)
    c = matmul(a, b, a_scale=scales[0], b_scale=scales[1])
    assert c.dtype == "bfloat16"
    assert_exact(c, scaled(a, scales[0]) @ scaled(b, scales[1]))


@pytest.mark.slow
@pytest.mark.target("sm_90")
def test_block_scales_on_the_largest_tile_do_not_spill(launched, monkeypatch):  # noqa: F811
    force(monkeypatch, Tiling(128, 256, 128, 2, precise=True))
    (a, b), scales = operands(200, 300, 700, FP8), (powers_of_two((200, 6)), powers_of_two((6, 3)))
    assert_exact(matmul(a, b, a_scale=scales[0], b_scale=scales[1]), scaled(a, scales[0]) @ scaled(b, scales[1]))
    assert launched == HOPPER


@pytest.mark.parametrize(
    "sizes, dtype, group, has_zeros",
    [
        on("sm_90", (5, 140, 768), "float16", 256, True, quick=True),
        on("sm_90", (40, 77, 2144), "bfloat16", 32, False),
        on("sm_80", (5, 77, 192), "bfloat16", 64, True),
        on("gfx942", (5, 77, 128), "float16", 128, False),
    ],
)
def test_int4_weights(sizes, dtype, group, has_zeros):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    codes, scales = rng.integers(0, 16, (k, n), "uint8"), powers_of_two((k // group, n)).astype(dtype)
    zeros = rng.integers(0, 16, scales.shape, "uint8") if has_zeros else None
    weights = (codes.astype(float) - (zeros.repeat(group, 0) if has_zeros else 8)) * scales.repeat(group, 0).astype(
        float
    )
    a = whole((m, k), dtype)
    assert_is_product(matmul(a, pack_int4(codes, scales, zeros)), a, weights)


@pytest.mark.slow
def test_quantized_weights_are_within_half_a_step():
    weights = np.random.default_rng(0).standard_normal((64, 20)).astype("float16")
    weights[:, 0] = 0
    packed = quantize_int4(weights, 32)
    found = matmul(np.eye(64, dtype="float16"), packed, out_dtype="float32")
    assert (abs(found - weights) <= 0.51 * packed.scales[:, :20].repeat(32, 0)).all()
    assert (packed.scales[:, :20] <= 2.01 / 15 * abs(weights).reshape(2, 32, 20).max(1)).all()


@pytest.mark.parametrize("kernel", [on("sm_90", "hopper", quick=True), on("sm_80", "portable"), on("gfx942", "amd")])
def test_a_class_of_token_counts_shares_one_kernel(kernel):
    function = __import__(f"gluon.kernels.gemm.{kernel}", fromlist=["*"]).matmul_kernel
    a, b = operands(16, 600, 128, "bfloat16")
    matmul(a[:5], b, splits=1)
    known = len(function._compiled)
    for tokens in 1, 16:
        assert_is_product(matmul(a[:tokens], b, splits=1), a[:tokens], b)
    assert len(function._compiled) == known


def traits(m, n, k, **changes):
    operands = 2, 2, (False, False), k % 64 == 0, True
    return hopper_tiles.Traits(m, n, k, *operands, False, (), 0, False, "", 1, None, 132)._replace(**changes)


def test_large_products_get_the_largest_tiles():
    for sizes in (2048,) * 3, (4096,) * 3, (8192, 8192, 1024), (4096, 14336, 4096):
        tiling = hopper_rule.choose_tiling(traits(*sizes))
        assert (*tiling[:3], tiling.splits, tiling.stages) == (128, 256, 64, 1, 4)


@pytest.mark.parametrize("n, k", [(1536, 8960), (4096, 4096), (28672, 8192)])
def test_the_rule_keeps_most_multiprocessors_busy(n, k):
    for m in 224, 352, 576, 1120:
        tiling = hopper_rule.choose_tiling(each := traits(m, n, k, by_columns=(False, True)))
        waves = gluon.cdiv(math.prod(hopper_rule.counts(tiling, each)), hopper_tiles.places(tiling, 132))
        assert m * n * tiling.splits >= 0.7 * waves * 132 * tiling.m * tiling.n


def test_the_rule_has_a_tiling_for_every_kind_of_product():
    rng = random.Random(0)
    kinds = [{}, {"itemsize": 1, "precise": True}, {"itemsize": 1, "spans": (128, 1)}, {"int4_group": 32}]
    for kind, splits, m in itertools.product(kinds, (None, 1, 2, 4, 8), (16, 208, 4096)):
        n, k, result = rng.choice((8, 1000, 1 << 23)), rng.choice((32, 9000)), rng.choice((2, 4))
        each = traits(m, n, k, **kind, splits=splits, result_itemsize=result, stores_by_tma=rng.random() < 0.5)
        tiling = hopper_rule.choose_tiling(each._replace(by_columns=(not kind and rng.random() < 0.5, True)))
        assert tiling.stages >= 2
        assert not tiling.once if n > 1 << 21 else splits in (None, tiling.splits)


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


A, B, A8, B8 = ones(4, 256), ones(256, 8), ones(4, 256, dtype=FP8), ones(256, 8, dtype=FP8)
C, ONE, WORDS = ones(4, 8), ones(1, dtype="float32"), ones(8, 32, dtype="int32")


@pytest.mark.parametrize(
    "a, b, options, error, words",
    [
        (A, A, {}, ValueError, r"shapes \[M, K\] and \[K, N\], not \(4, 256\) and \(4, 256\)"),
        (A[None], B, {}, ValueError, "shapes"),
        (A.tolist(), B, {}, TypeError, "a must be an array"),
        (A, B8, {}, TypeError, "fp16, bf16 or fp8, not fp16 and fp8e4nv"),
        (A, B, {"out_dtype": "int32"}, TypeError, "out_dtype"),
        (A, B, {"out_dtype": "wide"}, TypeError, "out_dtype"),
        (A, B, {"splits": 3}, ValueError, "splits"),
        (A, B, {"bias": ones(4)}, ValueError, r"bias must have the shape \(8,\)"),
        (A, B, {"epilogue": abs}, TypeError, "@gluon.jit"),
        (A, B, {"epilogue_args": (1,)}, TypeError, "epilogue_args"),
        (A, B, {"a_scale": ONE, "b_scale": ONE}, TypeError, "operand of fp8"),
        (A8, B8, {"a_scale": ONE}, ValueError, "go together"),
        (A8, B8, {"a_scale": ONE.repeat(4), "b_scale": ONE}, ValueError, "an axis for each"),
        (A8, B8, {"a_scale": ONE.repeat(12).reshape(4, 3), "b_scale": ONE}, ValueError, "3 factors.*1 or 2"),
        (A, B, {"out": ones(4, 9)}, ValueError, "out must be"),
        (A, B, {"out": C, "epilogue": relu_and_residual, "epilogue_args": (C, 8, 1.0)}, ValueError, "overlap"),
        (A, B, {"out": A[:, :8]}, ValueError, "overlap"),
        (A, B, {"out": np.broadcast_to(ones(8), (4, 8))}, ValueError, "writable"),
        (A, Int4Weights(WORDS, ones(3, 8)), {}, ValueError, "pack_int4"),
        (A8, Int4Weights(WORDS, ones(2, 8)), {}, TypeError, "int4 weights take"),
    ],
)
def test_refusals(a, b, options, error, words):
    with pytest.raises(error, match=words):
        matmul(a, b, **options)


def test_refusals_of_packing():
    with pytest.raises(ValueError, match="multiple of 32"):
        pack_int4(ones(48, 8, dtype="uint8"), ones(1, 8))
    with pytest.raises(TypeError, match="codes"):
        pack_int4(B, ones(2, 8))
    with pytest.raises(ValueError, match="group_size"):
        quantize_int4(B, 48)
