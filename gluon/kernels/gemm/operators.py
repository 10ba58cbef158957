"""The matmuls as torch's operators, with their gradients."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gluon.kernels import arrays
from gluon.kernels.gemm import checks, int4, routes
from gluon.kernels.gemm.checks import Options
from gluon.kernels.handles import function_of
from gluon.kernels.operators import operator
from gluon.kernels.replays import Replayed
from gluon_runtime.arrays import HOST, NUMPY, ArrayView, glance_at, library_of


def dense(options: tuple[Any, ...], *args: Any) -> Any:
    problem = checks.dense_problem(Options(*options), *args)
    routes.run(problem)
    return problem.c.array


def grouped(options: tuple[Any, ...], *args: Any) -> Any:
    problem = checks.grouped_problem(Options(*options), *args)
    routes.run(problem)
    return problem.c.array


replayed_dense, replayed_grouped = Replayed(dense), Replayed(grouped)


def sorted_out(args: Sequence[Any]) -> tuple[list[Any], list[Any], str]:
    """An epilogue's tensors, its numbers, and a letter for each argument that says which it is."""
    kinds = "".join(["t" if arrays.is_torch(arg) else "n" for arg in args])
    return *([arg for arg, kind in zip(args, kinds) if kind == wanted] for wanted in "tn"), kinds


@lru_cache(maxsize=4096)
def _reach(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> range:
    return ArrayView(0, dtype, shape, strides, HOST, NUMPY, None).span()


def _span(array: Any) -> tuple[int, int]:
    address, dtype, shape, strides = glance_at(array)
    reach = _reach(dtype, shape, strides)
    return address + reach.start, address + reach.stop


def prepare_to_write(out: Any, operands: Sequence[Any]) -> None:
    """This depends on addresses, so a replay cannot stand for it."""
    start, stop = _span(out)
    for operand in operands:
        if operand is not None and library_of(operand):
            first, end = _span(operand)
            if first < stop and start < end and first < end and start < stop:
                raise ValueError("out must not overlap an operand, a scale, the bias or an argument of the epilogue")
    if arrays.is_torch(out):  # so that autograd notices if it has saved the old contents
        sys.modules["torch"].autograd.graph.increment_version(out)


def copied(result: Any, out: Any) -> Any:
    """An operator cannot both write an argument and have a gradient, so torch gets a copy to see."""
    if result.shape != out.shape or result.dtype != out.dtype:
        raise ValueError(f"out must be {result.dtype} of {tuple(result.shape)}, not {out.dtype} of {tuple(out.shape)}")
    return out.copy_(result)


@operator(
    "matmul(Tensor a, Tensor b, Tensor? bias, Tensor? a_scale, Tensor? b_scale, Tensor? zeros, Tensor[] tensors, "
    "Scalar[] numbers, str kinds, str? out_dtype, bool precise, int? splits, bool is_int4, int? epilogue, "
    "bool gives_slopes) -> Tensor"
)
def matmul(*args: Any) -> Any:
    operands, (tensors, numbers, kinds), plain, (epilogue, gives_slopes) = args[:6], args[6:9], args[9:13], args[13:]
    sources, options = {"t": iter(tensors), "n": iter(numbers)}, (*plain, function_of(epilogue), gives_slopes)
    return replayed_dense(options, *operands, None, *(next(sources[kind]) for kind in kinds))


@matmul.fake
def _fake_matmul(*args: Any) -> Any:
    return checks.dense_problem(Options(*args[9:13]), *args[:6], None).c.array


def _remember_matmul(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:6], *inputs[6])
    ctx.rest = inputs[7:]


def _product(a: Any, b: Any) -> Any:
    return matmul(a, b, None, None, None, None, [], [], "", None, True, None, False, None, False)


def _check_differentiable(a: Any) -> None:
    if a.element_size() == 1:
        raise NotImplementedError("a product of fp8 has no gradient; detach its operands, or multiply in bf16")


@matmul.backward(_remember_matmul)
def _matmul_gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    a, b, bias, _, scales, zeros, *tensors = ctx.saved_tensors
    numbers, kinds, _, precise, splits, is_int4, epilogue, gives_slopes = ctx.rest
    wanted = ctx.needs_input_grad
    _check_differentiable(a)
    if gives_slopes or any(wanted[3:6]) or any(tensor.requires_grad for tensor in tensors):
        raise NotImplementedError(
            "matmul has first gradients for a, b and bias. Detach the scales and the epilogue's arguments, or apply "
            "them after the call"
        )
    if epilogue is not None:  # the product is made again, which saves keeping it
        again = tensors, numbers, kinds, "fp32", precise, splits, is_int4, epilogue, True
        gradient = gradient * matmul(a, b, bias, None, scales, zeros, *again)
    narrow = gradient.to(a.dtype)
    gradients = (
        _product(narrow, int4.as_torch_matrix(b, scales, zeros).to(a.dtype) if is_int4 else b.T) if wanted[0] else None,
        # In the order in which B is stored, or accumulating it would transpose.
        (_product(narrow.T, a).T if b.stride(0) == 1 else _product(a.T, narrow)) if wanted[1] else None,
        gradient.sum(0, dtype=arrays.torch_dtype("fp32")).to(bias.dtype) if wanted[2] else None,
    )
    return *gradients, None, None, None, [None] * len(tensors), None if numbers else [], *[None] * 7


@operator(
    "grouped_matmul(Tensor a, Tensor b, Tensor? ends, Tensor? a_scale, Tensor? b_scale, str? out_dtype, bool precise) "
    "-> Tensor"
)
def grouped_matmul(*args: Any) -> Any:
    return replayed_grouped(args[5:], *args[:5])


@grouped_matmul.fake
def _fake_grouped_matmul(*args: Any) -> Any:
    return checks.grouped_problem(Options(*args[5:]), *args[:5]).c.array


@grouped_matmul.backward(lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3]))
def _grouped_gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """The four forms are one another's gradients."""
    (a, b, ends), wanted = ctx.saved_tensors, ctx.needs_input_grad
    _check_differentiable(a)
    narrow = gradient.to(a.dtype)

    def product(left: Any, right: Any, like: Any) -> Any:
        if like.stride(-2) == 1 != like.stride(-1):
            return grouped_matmul(right.mT, left.mT, ends, None, None, None, True).mT
        return grouped_matmul(left, right, ends, None, None, None, True)

    return product(narrow, b.mT, a) if wanted[0] else None, product(a.mT, narrow, b) if wanted[1] else None, *[None] * 5
